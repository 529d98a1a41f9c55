"""The worker's part of `torchbook quantize`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchbook.errors import UsageError
from torchbook.worker.budgets import Original, budget_of
from torchbook.worker.checks import published, require_room_for_check, with_check
from torchbook.worker.records import final_event
from torchbook.worker.supervisor import Event, Job, Tell


def _keeping_first(examples: Iterable[Any], first: list[Any]) -> Iterator[Any]:
    """The data is read only once, and the check needs one batch of it."""
    for example in examples:
        if not first:
            first.append(example)
        yield example


def _check_output(job: Job, is_pair: bool) -> None:
    """What is wrong with it should not wait for the export and the search."""
    from torchbook.recipes.deploy.onnx_export import destination_of

    destination_of(output := Path(job["output"]))
    if not is_pair and output.suffix.lower() != ".onnx":
        raise UsageError(f"-o takes a file name that ends in .onnx, not {str(output)!r}.")
    if is_pair and (output.suffix.lower() == ".onnx" or output.is_file() or any(output.glob("*"))):
        raise UsageError("an encoder-decoder has two files, so -o takes a new or an empty folder.")
    if is_pair and job["check"]:
        raise UsageError("--check is not written for a quantised encoder-decoder.")
    require_room_for_check(job)


def run(job: Job, tell: Tell) -> Event:
    tell(None, "importing torch")
    from torchbook.recipes.deploy.quantize import Report, deliver, quantize, source_lines

    budget, original = budget_of(job["budget"]), Original.load(job["model"], job, tell)
    _check_output(job, original.is_pair)
    if refusal := original.export():
        return final_event(Report("refused", findings=refusal))
    if Path(job["output"]).exists() and Path(job["output"]).samefile(original.first_file):
        raise UsageError(f"{job['output']} is the float file itself; name another output.")
    loaded, first = original.loaded, list[Any]()
    has_lines = loaded and not original.is_pair
    report = quantize(
        original.source,
        _keeping_first(original.examples(), first),
        Path(job["scratch"], "staged", "folder" if original.is_pair else Path(job["output"]).name),
        budget=budget,
        locate=source_lines(loaded.model, loaded.examples[0]) if has_lines else None,
        **original.options(),
        **job["options"],
    )

    def write(folder: Path, **options: Any) -> Any:
        from torchbook.recipes.deploy.hand_over import write_quantized_check

        files = original.first_file, first[0], report.files[0], folder
        return write_quantized_check(*files, conditions=original.conditions, **options)

    checks = [f"The file checks that {one}." for one in original.conditions]
    report = replace(report, notes=report.notes + original.notes + checks)
    return published(with_check(report, job, tell, write), job, deliver)
