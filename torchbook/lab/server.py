"""JupyterLab, set up so that reading the book changes no file."""

import os
import secrets
import sys
from pathlib import Path
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from jupyter_server.services.contents.largefilemanager import AsyncLargeFileManager
from jupyter_server.services.kernels.kernelmanager import ServerKernelManager
from jupyterlab.labapp import LabApp

from torchbook.inputs.places import VARIABLE
from torchbook.lab import kernel
from torchbook.lab.stored import KERNEL, as_stored, is_the_books


class Pages(AsyncLargeFileManager):
    """Lab marks a notebook as modified unless it describes the kernel, down to Python's version.

    No stored page can do that for every reader, so the description is added on the way to the
    browser, and taken off on the way back.
    """

    async def get(self, *arguments: Any, **options: Any) -> Any:
        model = await super().get(*arguments, **options)  # type: ignore[no-untyped-call]
        if model["type"] == "notebook" and is_the_books(model["content"] or {}):
            assert self.parent, "the server made this manager"
            spec = self.parent.kernel_spec_manager.get_kernel_spec(KERNEL["name"])
            model["content"]["metadata"].update(
                kernelspec=KERNEL | {"display_name": spec.display_name},
                language_info=IPythonKernel.language_info,
            )
        return model

    async def save(self, model: dict[str, Any], path: str = "") -> Any:
        if model.get("type") == "notebook" and "content" in model:
            model = model | {"content": as_stored(model["content"])}
        return await super().save(model, path)  # type: ignore[no-untyped-call]


class Kernel(ServerKernelManager):
    def format_kernel_cmd(self, extra_arguments: list[str] | None = None) -> list[str]:
        command = super().format_kernel_cmd(extra_arguments)
        is_ours = command[0] == sys.executable and "ipykernel_launcher" in command
        return [*command, f"--ext={kernel.__name__}"] if is_ours else command


def _put_first(variable: str, *folders: Path) -> None:
    listed = [*map(str, folders), os.environ.get(variable, "")]
    os.environ[variable] = os.pathsep.join(filter(None, listed))


def serve(root: Path, index: str, port: int, open_browser: bool) -> None:
    # Stated here so that they win over the user's Jupyter configuration. The server runs in this
    # process, so the token is on no command line.
    options = [
        "--ServerApp.ip=127.0.0.1",
        f"--ServerApp.port={port}",
        f"--IdentityProvider.token={secrets.token_hex(24)}",
        f"--ServerApp.root_dir={root}",
        f"--ServerApp.contents_manager_class={__name__}.{Pages.__name__}",
        f"--MappingKernelManager.kernel_manager_class={__name__}.{Kernel.__name__}",
        f"--LabApp.default_url=/lab/tree/{index}",
        f"--LabApp.open_browser={open_browser}",
        "--ServerApp.allow_root=True",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    # Kernels and terminals then find this environment's programs without its being activated.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    # labconfig/ holds defaults, which the reader's own settings override. Lab then lays out every
    # cell, or a link would land by guessed heights. In the index, Ctrl+F is left to the browser,
    # because Lab's own Find cannot scroll to a match in a rendered table.
    _put_first("JUPYTER_CONFIG_PATH", Path(__file__).parent)
    _put_first(VARIABLE, root, Path.cwd())
    server = LabApp.initialize_server(argv=options)
    server.identity_provider.token_generated = True  # or Jupyter hides it in the link it prints
    server.start()
