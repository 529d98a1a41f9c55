"""Every scalar of every run under a folder, through TensorBoard's own record reader."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_FRAMING = 16  # bytes around each record: its length and two checksums


class Curve(NamedTuple):
    """The points of one scalar: each has a step, a value, and a time in seconds since 1970."""

    steps: list[int]
    values: list[float]
    wall_times: list[float]


def read_scalars(log_dir: str | Path) -> dict[str, dict[str, Curve]]:
    """`{run: {tag: curve}}`, in the order written, unsampled, less what a `purge_step` took back.

    A run is a folder that holds event files, named by its path below `log_dir`; `log_dir` itself is
    ".". A file that is cut short or damaged is read up to there, with a warning. Raises
    FileNotFoundError if there is no event file, and ValueError for a file that only has the name of
    one.
    """
    root = Path(log_dir).expanduser()
    if not root.exists():
        raise FileNotFoundError(f"{root} does not exist")
    if root.is_file():
        return {".": _curves([root])}
    runs: dict[str, list[Path]] = {}
    for file in sorted(root.rglob("*tfevents*")):
        if file.is_file() and not file.name.startswith("._"):  # macOS adds these to archives
            runs.setdefault(file.parent.relative_to(root).as_posix(), []).append(file)
    if not runs:
        raise FileNotFoundError(f"no file under {root} has 'tfevents' in its name")
    return {run: _curves(files) for run, files in runs.items()}


def _records(file: Path) -> Iterator[tuple[Any, int]]:
    # Imported late: whoever hunts a crash in this very import still needs the other half.
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event

    for record in RawEventFileLoader(str(file.absolute())).Load():
        yield Event.FromString(record), len(record) + _FRAMING


def _events(file: Path) -> Iterator[Any]:
    size, read = file.stat().st_size, 0
    for event, length in _records(file):
        read += length
        yield event
    if size and not read:
        raise ValueError(f"{file} is not a TensorBoard event file, or its start is damaged")
    if read < size:  # TensorBoard stops at a bad record without a word
        message = f"{file} is damaged or still being written: read {read:,} of {size:,} bytes"
        warnings.warn(message, stacklevel=4)


def _started(file: Path) -> float:
    return next((float(event.wall_time) for event, _ in _records(file)), 0.0)


def _curves(files: list[Path]) -> dict[str, Curve]:
    from tensorboard.util.tensor_util import make_ndarray

    points: dict[str, list[tuple[int, float, float]]] = {}
    for file in sorted(files, key=_started):  # names tell the time only to the second
        for event in _events(file):
            if event.session_log.status == event.session_log.START:
                points = {tag: [p for p in old if p[0] < event.step] for tag, old in points.items()}
            for value in event.summary.value:
                plugin = value.metadata.plugin_data.plugin_name  # may come with the first only
                is_scalar = plugin == "scalars" or (not plugin and value.tag in points)
                if value.HasField("simple_value"):
                    number = value.simple_value
                elif value.HasField("tensor") and is_scalar:
                    number = float(make_ndarray(value.tensor).item())
                else:
                    continue
                points.setdefault(value.tag, []).append((event.step, number, event.wall_time))
    return {tag: Curve(*map(list, zip(*kept, strict=True))) for tag, kept in points.items() if kept}
