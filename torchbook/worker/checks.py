"""The end of `export` and `quantize`: write the check of `--check DIR`, and publish."""

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchbook.errors import UsageError
from torchbook.worker.records import final_event
from torchbook.worker.supervisor import Event, Job, Tell

_STAGED = "check"
_START = Path.cwd()
"""The folder that the job's paths start from. The user's code may leave it."""


def check_options(arguments: argparse.Namespace) -> Job:
    """What a job needs to know about the check."""
    folder, output = arguments.check, arguments.output.resolve()
    if arguments.check_samples and not folder:
        raise UsageError("--check-samples needs --check DIR.")
    if folder and output.suffix.lower() == ".onnx" and folder.resolve().is_relative_to(output):
        raise UsageError(f"--check takes a folder, and {arguments.output} is the model's file.")
    return {"check": folder and str(folder), "check_samples": arguments.check_samples}


def require_room_for_check(job: Job) -> None:
    """A folder that cannot take the check should not wait for the long work."""
    if job.get("check"):
        from torchbook.recipes.deploy.hand_over import require_free

        require_free(job["check"])


def with_check(report: Any, job: Job, tell: Tell, write: Callable[..., Any]) -> Any:
    """`report`, once `write` has made the check. It is a refusal if the file fails that."""
    if not (job.get("check") and report.files):
        return report
    from torchbook.recipes.deploy.compare_models import Finding
    from torchbook.recipes.deploy.hand_over import Mismatch

    tell(None, "writing the check")
    options = {"samples": job["check_samples"], "progress": lambda _: tell(None, "")}
    try:
        check = write(Path(job["scratch"], _STAGED), **options)
    except Mismatch as error:
        fix = "Do not ship this model as it is. Add an example like that probe, and try again."
        finding = Finding.at(None, "export-mismatch", str(error).rstrip("."), fix, "hand_over")
        return replace(report, verdict="refused", files=[], findings=[finding, *report.findings])
    except ValueError as error:
        raise UsageError(f"nothing was written, as --check failed: {error}.") from error
    return replace(report, notes=[str(replace(check, folder=Path(job["check"]))), *report.notes])


def published(report: Any, job: Job, publish: Callable[..., list[Path]]) -> Event:
    """The last event, once the report's files and their check have left the scratch folder."""
    if report.files:
        os.chdir(_START)
        require_room_for_check(job)  # the folder may have changed in the meantime
        report = replace(report, files=publish(report.files, job["output"]))
        if job.get("check"):
            from torchbook.recipes.deploy.hand_over import publish_check

            publish_check(Path(job["scratch"], _STAGED), job["check"])
    return final_event(report)
