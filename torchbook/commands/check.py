"""`torchbook check`."""

import argparse
import contextlib
import importlib.util
import json
import re
import sys
import tempfile
from collections import Counter
from typing import TYPE_CHECKING, Any

from torchbook.content.catalogue import Page, find_page, pages
from torchbook.content.records import records_of

if TYPE_CHECKING:
    from torchbook.running.execution import Failure


def _missing_package(failure: "Failure") -> str | None:
    """A module that is gone from a package which is installed is a change, not a lack."""
    if "operator torchvision::nms does not exist" in failure.message:
        return "needs a torchvision that was built for this torch: run torchbook doctor"
    if failure.kind not in ("ModuleNotFoundError", "ImportError"):
        return None
    if named := re.match(r"No module named '(\w+)", failure.message):
        return None if importlib.util.find_spec(named[1]) else f"needs the package {named[1]}"
    return failure.message if "pip install" in failure.message else None


def check(page: Page, label: str = "") -> dict[str, Any]:
    from torchbook.running.execution import execute

    last = None

    def progress(cell: int, total: int, section: str) -> None:
        nonlocal last
        if section != last:
            print(f"{label}{page.topic} {cell}/{total}: {section}", file=sys.stderr, flush=True)
        last = section

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        notebook, failure = execute(page.path, {}, progress)
    skipped = [{"what": r["what"], "why": r["why"]} for r in records_of(notebook, "not_run")]
    result: dict[str, Any] = {"topic": page.topic, "status": "holds", "claim": None, "why": None}
    if failure and failure.kind == "KeyboardInterrupt":
        raise KeyboardInterrupt
    if failure and (lack := _missing_package(failure)):
        result |= {"status": "not run", "why": lack}
    elif failure:
        is_claim = failure.kind == "AssertionError"
        claim = failure.message if is_claim else f'"{failure.section}" runs without an error'
        result |= {"status": "changed", "claim": claim, "why": str(failure)}
    return result | {"not_run": skipped}


def _describe(result: dict[str, Any]) -> str:
    head = f"{result['topic']}: {result['status']}"
    if result["why"]:
        head += f" ({result['why'].strip().splitlines()[0][:300]})"
    parts = [f"  not run: {part['what']} ({part['why']})" for part in result["not_run"]]
    return "\n".join([head, *parts])


def main(arguments: argparse.Namespace) -> int:
    chosen = list(dict.fromkeys(map(find_page, arguments.topics))) or pages()
    results = []
    for number, page in enumerate(chosen, 1):
        results.append(check(page, f"[{number}/{len(chosen)}] "))
        print(_describe(results[-1]), file=sys.stderr if arguments.json else sys.stdout, flush=True)
    counts = Counter(result["status"] for result in results)
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        print(
            f"\n{counts['holds']} hold, {counts['changed']} changed, {counts['not run']} not run."
        )
    return 1 if counts["changed"] else 0
