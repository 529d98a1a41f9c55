"""Run the probe that the command line names, and report to the parent process.

This file is run by its path, since the examined Python need not be able to import the doctor.
"""

import contextlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path

_PACKAGE = "_doctor_probes"


def run(probe: str) -> None:
    here = Path(__file__).resolve().parent
    sys.path[:] = [folder for folder in sys.path if folder and folder != str(here)]
    spec = importlib.util.spec_from_file_location(_PACKAGE, here / "__init__.py")
    assert spec and spec.loader, "a .py file has a loader"
    package = sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    channel = importlib.import_module(f"{_PACKAGE}.channel")
    module = importlib.import_module(f"{_PACKAGE}.{package.PROBES[probe]}")
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash must leave no core file
    sys.meta_path.insert(0, channel.ImportWatch())
    module.examine()
    channel.send("done", "")
    os._exit(0)  # a library's own shutdown may hang


if __name__ == "__main__":
    run(sys.argv.pop())
