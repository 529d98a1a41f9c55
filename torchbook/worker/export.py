"""The worker's part of `torchbook export`."""

from pathlib import Path

from torchbook.inputs.model_spec import call_spec, dynamic_axes, is_pretrained, load_pretrained
from torchbook.worker.records import staged_event
from torchbook.worker.supervisor import Event, Job, Tell


def run(job: Job, tell: Tell) -> Event:
    tell(None, "importing torch")
    from torchbook.recipes.deploy.pretrained_models import export_pretrained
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
    if is_pretrained(job["model"]):
        pretrained = load_pretrained(
            job["model"], job["dtype"], lambda message: tell(None, message)
        )
        if pretrained.generates and words == ["auto"]:
            del options["dynamic"]
        report = export_pretrained(
            pretrained, output, staging=staging, fused=job["fuse"], **options
        )
    else:
        model, (example, *more) = call_spec(job["model"])
        report = verified_export(
            model, example, staging / output.name, more_examples=more, **options
        )
    return staged_event(report, Path(job["folder"]))
