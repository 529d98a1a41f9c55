"""The worker's part of `torchbook export`."""

from dataclasses import replace
from pathlib import Path

from torchbook.errors import UsageError
from torchbook.inputs.model_spec import call_spec, dynamic_axes, is_pretrained, load_pretrained
from torchbook.worker.records import final_event, staged_event
from torchbook.worker.supervisor import Event, Job, Tell


def _export(job: Job, tell: Tell) -> Event:
    from torchbook.recipes.deploy.onnx_export import destination_of
    from torchbook.recipes.deploy.pretrained_models import export_pretrained, publish_folder
    from torchbook.recipes.deploy.verified_export import verified_export

    options = {
        name: job[name] for name in ("ranges", "state", "exporters", "time_limit") if job[name]
    }
    options["progress"] = tell
    if words := job["dynamic"]:
        options["dynamic"] = (
            "auto" if words == ["auto"] else dynamic_axes(word for word in words if word != "none")
        )
    output, staging = Path(job["output"]), Path(job["scratch"], "staged")
    destination_of(output)  # a link that may not be followed should not wait for the export
    if is_pretrained(job["model"]):
        pretrained = load_pretrained(
            job["model"], job["dtype"], lambda message: tell(None, message)
        )
        report = export_pretrained(
            pretrained, output, staging=staging, fused=job["fuse"], **options
        )
        if report.files and output == Path(job["folder"]):
            return final_event(replace(report, files=publish_folder(report.files, output)))
    else:
        model, (example, *more) = call_spec(job["model"])
        report = verified_export(
            model, example, staging / output.name, more_examples=more, **options
        )
    return staged_event(report, Path(job["folder"]))


def run(job: Job, tell: Tell) -> Event:
    tell(None, "importing torch")
    from torchbook.recipes.deploy.onnx_export import NO_ROOM

    try:
        return _export(job, tell)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise UsageError(
            f"{job['output']} cannot be written: {error.strerror}. While it works, an export needs "
            "room on that disk for several copies of the weights."
        ) from error
