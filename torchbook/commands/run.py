"""`torchbook run`."""

import argparse
import contextlib
import hashlib
import itertools
import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchbook.content.catalogue import find_page, source_of
from torchbook.content.records import KEY, records_of
from torchbook.errors import TorchbookError, UsageError
from torchbook.files import write_atomically
from torchbook.running.run_parameters import read_parameter_file, typed_parameters

_HTML_STAMP = "\n<!-- torchbook run, sha256 {} -->\n"


def _sources_digest(notebook: Mapping[str, Any]) -> str:
    sources = json.dumps([source_of(cell) for cell in notebook["cells"]])
    return hashlib.sha256(sources.encode()).hexdigest()


def _stamped(html: str) -> str:
    return html + _HTML_STAMP.format(hashlib.sha256(html.encode()).hexdigest())


def _replaceable(path: Path) -> bool:
    """Whether nothing would be lost: no file, an empty one, or an earlier run's, unedited."""
    if not path.exists():
        return True
    try:
        text = path.read_bytes().decode()
        if not text:
            return True
        if path.suffix == ".html":
            return text == _stamped(text[: -len(_stamped(""))])
        notebook = json.loads(text)
        return bool(notebook["metadata"][KEY]["run_sha256"] == _sources_digest(notebook))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _choose_output(topic: str, wanted: Path | None, html: bool) -> Path:
    def obstacles(path: Path) -> list[Path]:
        files = [path, path.with_suffix(".html")] if html else [path]
        return [file for file in files if not _replaceable(file)]

    if wanted is None:
        names = (f"{topic}-{n}" if n > 1 else topic for n in itertools.count(1))
        wanted = next(path for n in names if not obstacles(path := Path(f"{n}.out.ipynb")))
    elif wanted.suffix != ".ipynb":
        raise UsageError(f"-o takes a file name that ends in .ipynb, not {str(wanted)!r}.")
    elif blocked := obstacles(wanted):
        raise UsageError(
            f"{blocked[0]} exists and is not the unedited output of a run. "
            "Choose another name with -o, or remove it."
        )
    # An unwritable place should fail now, not after the run.
    wanted.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=wanted.parent).close()
    return wanted


def _report_progress(cell: int, total: int, section: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not cost the run
        print(f"[{cell:{len(str(total))}}/{total}] {section}", file=sys.stderr, flush=True)


def main(arguments: argparse.Namespace) -> int:
    page = find_page(arguments.topic)
    from_file = read_parameter_file(arguments.file) if arguments.file else {}
    given = {**from_file, **dict(arguments.parameters)}
    parameters = typed_parameters(given.items(), page.defaults)
    output = _choose_output(page.topic, arguments.output, arguments.html)

    # Imported late, so that a usage error answers at once.
    import nbformat

    from torchbook.running.execution import execute
    from torchbook.running.html_export import to_html

    notebook, failure = execute(page.path, parameters, _report_progress)
    notebook.metadata[KEY]["run_sha256"] = _sources_digest(notebook)
    write_atomically(output, nbformat.writes(notebook) + "\n")
    written = [output]
    if arguments.html:
        written.append(output.with_suffix(".html"))
        write_atomically(written[-1], _stamped(to_html(notebook, page.topic)))
    print(*written, sep="\n")
    for record in records_of(notebook, "not_run"):
        print(f"Not run: {record['what']} ({record['why']})", file=sys.stderr)
    if failure:
        kind = UsageError if failure.kind in ("ParameterError", "InputError") else TorchbookError
        raise kind(f"{page.topic} stopped in {failure}\nThe run so far is in {output}.")
    return 0
