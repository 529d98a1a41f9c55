"""Run each cause's broken and fixed program, and check what `why` makes of their output.

The programs of a silent bug raise nothing, and run under `audit` instead.

python -m tools.run_causes [ID | TOPIC]... [--libraries] [--json] [--show]

Causes that need a library of the extra `libraries` run only if named, or with --libraries.

Each program runs in a fork of this process, since importing torch costs more than any of them.
"""

import argparse
import atexit
import contextlib
import gc
import importlib
import json
import os
import resource
import signal
import sys
import tempfile
import time
import tomllib
import traceback
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from torchbook.page.gate import lack
from torchbook.recipes.deploy.other_runtimes.worker import import_openvino
from torchbook.recipes.training import audit
from torchbook.why import explain
from torchbook.why.store import Cause, causes

# Once anything has looked for pip, as a cause's needs do, setuptools can no longer be imported.
_PRELOADED = """
    setuptools numpy onnx onnxruntime onnxscript torch torch._dynamo torchvision
    torch._inductor.compile_fx onnxscript.function_libs.torch_lib.ops
    torchbook.recipes.training.audit.observers
"""
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # the same errors on a machine that has a GPU
    "OMP_NUM_THREADS": "1",  # a fork of a process with OpenMP threads may hang
    "GLOO_SOCKET_IFNAME": "lo",
    "ORT_DISABLE_TELEMETRY": "1",
    "PIP_CONFIG_FILE": os.devnull,
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",  # it would send usage data
}
_OWN_FOLDERS = ("HF_HOME", "YOLO_CONFIG_DIR")
_PRELOADED_WITH = {
    "transformers": ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2"],
    "trl": ["trl.trainer.sft_trainer"],
    "diffusers": ["diffusers.pipelines.ddpm.pipeline_ddpm"],
}
"""These import their modules on first use, which would be once in each fork."""
_SECONDS = 120


class Run(NamedTuple):
    status: int
    output: str
    findings: Sequence[str] = ()
    lines: Sequence[int] = ()


def _be_the_program(script: Path, log: Path, *, audited: bool) -> NoReturn:
    status = 1
    try:
        os.setsid()
        os.chdir(script.parent)
        signal.alarm(_SECONDS)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        os.dup2(1, 2)
        if audited:
            atexit._clear()  # they are this tool's, and the audit would run them
            status = audit.main(["--report", str(log.with_name("report")), script.name])
        else:
            sys.argv, sys.path[0] = [str(script)], str(script.parent)
            main = sys.modules["__main__"] = types.ModuleType("__main__")
            main.__file__ = str(script)
            exec(compile(script.read_bytes(), script, "exec"), vars(main))
            status = 0
    except BaseException as error:
        own_frames = error.__traceback__ and error.__traceback__.tb_next
        traceback.print_exception(type(error), error, own_frames)
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def run(source: str, *, audited: bool = False) -> Run:
    """Run a program as `python main.py` would, in an empty folder."""
    with tempfile.TemporaryDirectory() as scratch:
        script, log = Path(scratch, "project", "main.py"), Path(scratch, "log")
        script.parent.mkdir()
        script.write_text(source, "utf-8")
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            _be_the_program(script, log, audited=audited)
        try:
            os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # so that its id is still ours
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)  # the workers that it left behind
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        report = log.with_name("report")
        findings = json.loads(report.read_bytes())["findings"] if report.exists() else []
        ids, lines = ([one[key] for one in findings] for key in ("id", "line"))
        return Run(status, log.read_text("utf-8", "replace"), ids, lines)


def faults_of_audit(cause: Cause, broken: Run, fixed: Run) -> Iterator[str]:
    for name, outcome, expected in [("broken", broken, [cause.id]), ("fixed", fixed, [])]:
        if (outcome.status, list(outcome.findings)) != (len(expected), expected):
            said = f"{name} exits with {outcome.status} and has the findings {outcome.findings}"
            yield f"{said}:\n{outcome.output[-3000:]}"
        elif "A fault in the audit" in outcome.output:
            yield f"{name} makes the audit fail:\n{outcome.output[-3000:]}"


def faults(cause: Cause, broken: Run, fixed: Run) -> Iterator[str]:
    found = [answer.id for answer in explain(broken.output)]
    if found[:1] != [cause.id]:
        yield f"broken leads to {found}:\n{broken.output[-1500:]}"
    elif not broken.status and not cause.weak:
        yield "broken exits with 0, and the cause is not a warning"
    found = [answer.id for answer in explain(fixed.output)]
    if fixed.status or found:
        yield f"fixed exits with {fixed.status} and leads to {found}:\n{fixed.output[-1500:]}"


def _packages(cause: Cause) -> list[str]:
    return [need.removeprefix("python:") for need in cause.needs if need.startswith("python:")]


def needs_a_library(cause: Cause) -> bool:
    """Whether it needs a package that `make test` does not install."""
    project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text("utf-8"))
    extra = project["project"]["optional-dependencies"]["libraries"]
    return any(one.partition(">=")[0] in _packages(cause) for one in extra)


def _check(cause: Cause) -> dict[str, object]:
    assert cause.broken and cause.fixed
    if why := next(filter(None, map(lack, cause.needs)), None):
        return {"not_run": why, "faults": []}
    if cause.evidence != "audited":
        for package in set(_packages(cause)) - {"pip"}:
            for module in _PRELOADED_WITH.get(package, [package]):
                importlib.import_module(module)
        gc.freeze()  # or each fork would copy the pages that the collector visits
    start = time.monotonic()
    audited = cause.evidence == "audited"
    broken, fixed = run(cause.broken, audited=audited), run(cause.fixed, audited=audited)
    return {
        "faults": list((faults_of_audit if audited else faults)(cause, broken, fixed)),
        "output": broken.output,
        "seconds": round(time.monotonic() - start, 2),
    }


def preload() -> None:
    """Make this process one that `run` can fork, with the slow imports behind it."""
    os.environ |= _ENVIRONMENT
    with contextlib.suppress(ImportError):
        import_openvino()  # a program's plain import would send telemetry
    for module in _PRELOADED.split():
        importlib.import_module(module)
    gc.freeze()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", metavar="ID|TOPIC", nargs="*", help="default: every cause")
    parser.add_argument(
        "--libraries", action="store_true", help="those that `make test` leaves out"
    )
    parser.add_argument("--json", action="store_true", help="print every result as JSON")
    parser.add_argument("--show", action="store_true", help="print what each broken program says")
    arguments = parser.parse_args()
    names, executed = set(arguments.names), [one for one in causes().values() if one.program]
    if unknown := names - {name for one in executed for name in (one.id, one.topic)}:
        parser.error(f"no cause with a program has the id or page {', '.join(sorted(unknown))}")
    if names:
        chosen = [one for one in executed if names & {one.id, one.topic}]
    else:
        chosen = [one for one in executed if needs_a_library(one) == arguments.libraries]
    scratch = tempfile.TemporaryDirectory()
    os.environ |= dict.fromkeys(_OWN_FOLDERS, scratch.name) | {"HF_HUB_OFFLINE": "1"}
    preload()
    with scratch:  # those that need no library come first, so that none is imported for them
        results = {
            one.id: _check(one) for one in sorted(chosen, key=lambda one: bool(_packages(one)))
        }
    failed = [
        id
        for id, result in results.items()
        if result["faults"] or (arguments.libraries and "not_run" in result)
    ]
    if arguments.json:
        print(json.dumps(results))
    else:
        for id, result in results.items():
            for key in ["not_run", "faults", *["output"] * arguments.show]:
                if said := result.get(key):
                    print(
                        f"== {id}, {key}", *(said if isinstance(said, list) else [said]), sep="\n"
                    )
        print(f"{len(results)} causes, {len(failed)} with faults")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
