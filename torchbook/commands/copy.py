"""`torchbook copy`."""

import argparse
import difflib
import itertools
import shutil
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from torchbook.content.recipe_bundle import (
    SOURCE_SUFFIXES,
    BundledFile,
    bundle,
    find_recipe,
    requirements,
)
from torchbook.content.stamps import digest, stamp, unstamp
from torchbook.errors import TorchbookError, UsageError
from torchbook.files import RECIPES, write_atomically

LARGE = 2000
"""From so many lines on, an import serves most projects better than a copy."""


class State(Enum):
    MISSING = "not copied yet"
    CURRENT = "up to date"
    OUTDATED = "newer upstream, no local edits"
    EDITED = "edited locally, upstream unchanged"
    DIVERGED = "edited locally, and newer upstream"
    FOREIGN = "not a Torchbook copy (it has no stamp)"
    MOVED = "a copy of another file"


@dataclass(frozen=True)
class Change:
    path: Path
    upstream: BundledFile | None
    """None for a file that an earlier version of the recipe had."""
    local: str
    state: State

    @property
    def loses_work(self) -> bool:
        return self.state in (State.EDITED, State.DIVERGED, State.FOREIGN, State.MOVED)


def _compare(path: Path, upstream: BundledFile | None) -> Change:
    if not path.exists():
        return Change(path, upstream, "", State.MISSING)
    local, copied = unstamp(path.read_bytes())
    if upstream and local == upstream.text:
        state = State.CURRENT
    elif copied is None:
        state = State.FOREIGN
    elif copied.digest == digest(local):
        state = State.OUTDATED
    elif upstream and copied.digest == digest(upstream.text):
        state = State.EDITED
    else:
        state = State.DIVERGED
    return Change(path, upstream, local, state)


def _plan(name: str, files: list[BundledFile], destination: Path) -> list[Change]:
    changes = [_compare(destination / file.target, file) for file in files]
    planned = {change.path for change in changes}
    # Of NAME.py and NAME/__init__.py, one would hide the other.
    rivals = [destination / f"{name}.py", destination / name / "__init__.py"]
    inside = [p for p in sorted((destination / name).rglob("*")) if p.suffix in SOURCE_SUFFIXES]
    for path in dict.fromkeys(rivals + inside):
        if path in planned or not path.is_file():
            continue
        if "build" in path.relative_to(destination).parts[1:2]:
            continue
        change, copied = _compare(path, None), unstamp(path.read_bytes())[1]
        # A stamp also comes along when a user duplicates a file, or copies another recipe here.
        if copied and destination / copied.target in (rivals if path in rivals else [path]):
            changes.append(change)
        elif path in rivals:
            changes.append(replace(change, state=State.MOVED) if copied else change)
    return changes


def _show_diff(changes: list[Change]) -> None:
    for change in changes:
        gone = "" if change.upstream else "; no longer part of the recipe"
        print(f"{change.path}: {change.state.value}{gone}")
        if change.upstream is None or change.state in (State.MISSING, State.CURRENT):
            continue
        sides = [(change.local, f"yours: {change.path}")]
        sides.append((change.upstream.text, f"upstream: {change.upstream.origin}"))
        # Whichever side moved is the one that shows as added.
        (old, old_name), (new, new_name) = sides[::-1] if change.state is State.EDITED else sides
        lines = difflib.unified_diff(
            old.splitlines(), new.splitlines(), old_name, new_name, lineterm=""
        )
        print("\n".join(lines).encode(errors="replace").decode())


def _back_up(path: Path) -> Path:
    names = (f"{path.name}.bak{n if n > 1 else ''}" for n in itertools.count(1))
    backup = next(b for name in names if not (b := path.with_name(name)).exists())
    shutil.copy2(path, backup)
    return backup


def _apply(change: Change) -> str:
    if change.state is State.CURRENT:
        return f"Up to date: {change.path}"
    kept = f" (yours is now {_back_up(change.path).name})" if change.loses_work else ""
    if change.upstream is None:
        change.path.unlink()
        return f"Removed {change.path}{kept}"
    text = stamp(change.upstream.text, change.upstream.origin, change.upstream.target)
    write_atomically(change.path, text)
    return f"{'Wrote' if change.state is State.MISSING else 'Replaced'} {change.path}{kept}"


def _say_how_large(recipe: Path, files: list[BundledFile]) -> None:
    lines = sum(len(file.text.splitlines()) for file in files)
    print(f"\nThe copy is {len(files)} file{'s' * (len(files) > 1)} and {lines:,} lines.")
    if lines >= LARGE:
        module = f"torchbook.recipes.{recipe.parent.name}.{recipe.stem}"
        print(f"That is much to maintain. With Torchbook installed, import {module} instead.")


def _say_what_to_install(name: str, files: list[BundledFile], destination: Path) -> None:
    needs = requirements(files)
    print(f"With {destination} on the path: import {name}")
    if needs.packages:
        print("Install: pip install", *needs.packages)
    if "onnxruntime" in needs.packages + needs.optional_packages:
        print("For CUDA, take onnxruntime-gpu in place of onnxruntime, never both.")
    if needs.optional_packages:
        print("Only for the functions that use them:", *needs.optional_packages)
    for need in needs.system:
        print(f"Also needs: {need}")


def main(arguments: argparse.Namespace) -> int:
    recipe, destination = find_recipe(arguments.recipe), arguments.destination
    if not destination.is_dir() and (destination.exists() or destination.suffix == ".py"):
        raise UsageError(f"DEST must be a folder, and {destination} names a file.")
    if destination.resolve().is_relative_to(RECIPES):
        raise UsageError(f"{destination} holds the book's own recipes; choose another folder.")
    files = bundle(recipe, arguments.with_tests)
    changes = _plan(recipe.stem, files, destination)
    if arguments.diff:
        _show_diff(changes)
        return 0
    conflicts = [change for change in changes if change.loses_work]
    if conflicts and not arguments.force:
        reasons = "; ".join(f"{change.path} is {change.state.value}" for change in conflicts)
        raise TorchbookError(
            f"{reasons}.\nNothing was written. Compare with --diff, or replace with --force."
        )
    for change in changes:
        print(_apply(change))
    _say_how_large(recipe, files)
    _say_what_to_install(recipe.stem, files, destination)
    return 0
