"""The worker's part of `torchbook export`."""

from pathlib import Path
from typing import Any

from torchbook.errors import UsageError
from torchbook.inputs.model_spec import call_spec, dynamic_axes, is_pretrained, load_pretrained
from torchbook.worker.checks import published, require_room_for_check, with_check
from torchbook.worker.supervisor import Event, Job, Tell


def _checked(
    report: Any, model: Any, examples: list[Any], generates: bool, job: Job, tell: Tell
) -> Any:
    def write(folder: Path, **options: Any) -> Any:
        from torchbook.recipes.deploy.hand_over import write_check, write_decoder_check
        from torchbook.recipes.deploy.onnx_inspect import summarize

        files = [file for file in report.files if file.suffix.lower() == ".onnx"]
        options["conditions"] = report.conditions
        # With axes of the user's own choice, even a decoder is exported without a cache.
        takes = (value.name for value in summarize(files[-1]).inputs)
        if generates and any(name.startswith("past_key_values.") for name in takes):
            return write_decoder_check(model, examples[0], files, folder, **options)
        options |= {"more_examples": examples[1:], "ranges": job["ranges"], "state": job["state"]}
        return write_check(model, examples[0], files[0], folder, **options)

    return with_check(report, job, tell, write)


def _export(job: Job, tell: Tell) -> Event:
    from torchbook.recipes.deploy.compare_models import page_out
    from torchbook.recipes.deploy.onnx_export import destination_of, publish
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
    require_room_for_check(job)
    if is_pretrained(job["model"]):
        pretrained = load_pretrained(
            job["model"], job["dtype"], lambda message: tell(None, message)
        )
        if job.get("check") and "vision_encoder.onnx" in pretrained.files:
            raise UsageError("a check cannot yet put an image into a prompt; drop --check.")
        report = export_pretrained(
            pretrained, output, staging=staging, fused=job["fuse"], **options
        )
        report = _checked(
            report, pretrained.model, pretrained.examples, pretrained.generates, job, tell
        )
    else:
        model, (example, *more) = call_spec(job["model"])
        page_out(model)
        report = verified_export(
            model, example, staging / output.name, more_examples=more, **options
        )
        report = _checked(report, model, [example, *more], False, job, tell)
    return published(report, job, publish_folder if job["is_folder"] else publish)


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
