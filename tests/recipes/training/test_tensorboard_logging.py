import math
import os
import random

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard import SummaryWriter

from torchbook.recipes.training.tensorboard_logging import (
    crashing_imports,
    read_scalars,
    run_isolated,
)

posix = pytest.mark.skipif(os.name != "posix", reason="needs Linux or macOS")


def write(folder, steps, **options):
    """Logs step / 2 as `loss`, and returns the new file."""
    before = set(folder.glob("*"))
    with SummaryWriter(folder, **options) as writer:
        for step in steps:
            writer.add_scalar("loss", step / 2, step)
    return (set(folder.glob("*")) - before).pop()


@pytest.mark.parametrize("seed", range(6))
def test_resumed_runs_match_tensorboards_accumulator(seed, tmp_path):
    rng = random.Random(seed)
    for session in range(4):
        start, before = rng.randrange(15) if session else 0, set(tmp_path.iterdir())
        with SummaryWriter(tmp_path, purge_step=rng.choice([None, start])) as writer:
            for step in range(start, start + rng.randrange(2, 20)):
                writer.add_scalar("ab"[step % 2], rng.random(), step)
        (file,) = set(tmp_path.iterdir()) - before
        file.rename(tmp_path / f"events.out.tfevents.{session}")  # the accumulator goes by name
    reference = EventAccumulator(str(tmp_path), {"scalars": 0}).Reload()
    for tag in "ab":
        expected = [(point.step, point.value, point.wall_time) for point in reference.Scalars(tag)]
        assert list(zip(*read_scalars(tmp_path)["."][tag], strict=True)) == expected


def test_files_go_by_time_and_not_by_name(tmp_path):
    write(tmp_path, range(5)).rename(tmp_path / "events.out.tfevents.1.host.9")
    write(tmp_path, [3], purge_step=3).rename(tmp_path / "events.out.tfevents.1.host.10")
    assert read_scalars(tmp_path)["."]["loss"].steps == [0, 1, 2, 3]


def test_nested_runs_odd_names_and_a_single_file(tmp_path):
    root = tmp_path / "my 日志 [1]"
    file = write(root, [1])
    write(root / "a b" / "种子", [2, 4])
    (root / f"._{file.name}").write_bytes(b"\0\5\26\7 Mac OS X")
    (root / "events.out.tfevents.empty").touch()
    values = {run: tags["loss"].values for run, tags in read_scalars(root).items()}
    assert values == {".": [0.5], "a b/种子": [1, 2]}
    assert read_scalars(file)["."]["loss"].steps == [1]


def test_both_styles_of_scalar_and_nothing_else(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("zero", 0.0, 2**40)
        writer.add_scalar("nan", math.nan, 0)
        writer.add_scalar("new", 0.1, 0, new_style=True, double_precision=True)
        writer.add_text("text", "words", 0)
        writer.add_histogram("histogram", torch.arange(5.0), 0)
        writer.add_pr_curve("curve", torch.ones(2), torch.ones(2), 0)
    tags = read_scalars(tmp_path)["."]
    assert set(tags) == {"zero", "nan", "new"}
    assert tags["zero"][:2] == ([2**40], [0.0]) and tags["new"].values == [0.1]
    assert math.isnan(tags["nan"].values[0])


@pytest.mark.parametrize("harm", [lambda data: data[:-3], lambda data: data[:-6] + b"damage"])
def test_a_damaged_file_is_read_up_to_there_with_a_warning(harm, tmp_path):
    file = write(tmp_path, range(4))
    file.write_bytes(harm(file.read_bytes()))
    with pytest.warns(UserWarning, match="damaged or still being written"):
        assert read_scalars(tmp_path)["."]["loss"].steps == [0, 1, 2]


def test_what_is_no_log_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        read_scalars(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="'tfevents' in its name"):
        read_scalars(tmp_path)
    (tmp_path / "events.out.tfevents.1").write_text("step,loss\n" * 20)
    with pytest.raises(ValueError, match="not a TensorBoard event file"):
        read_scalars(tmp_path)


@posix
def test_a_crash_comes_back_with_its_python_line(tmp_path):
    (tmp_path / "mine.py").write_text("import ctypes\nprint('before')\nctypes.string_at(1)")
    crash = run_isolated("import mine", cwd=tmp_path)
    assert crash.signal == "SIGSEGV"
    assert crash.log.startswith("before") and 'mine.py", line 3' in crash.log
    failure = run_isolated("raise SystemExit(3)")
    assert (failure.status, failure.signal) == (3, None)


@posix
@pytest.mark.parametrize("guilty", [[], [0], [6], [0, 1], [1, 5], [0, 3, 6]])
def test_bisection_finds_exactly_the_planted_lines(guilty):
    lines = [f"m{number} = {number}" for number in range(7)]
    then = f"import os\nif all(f'm{{n}}' in globals() for n in {guilty}): os.abort()"
    assert crashing_imports(lines, then=then) == [lines[number] for number in guilty]


@posix
def test_another_signal_is_another_crash():
    then = "import os; os.abort() if 'a' in globals() else os.kill(os.getpid(), 11)"
    assert crashing_imports(["b = 1", "a = 1"], then=then) == ["a = 1"]


@posix
def test_no_crash_a_python_error_and_a_hang_are_told_apart():
    assert crashing_imports(["import json"]) is None
    with pytest.raises(ValueError, match="No module named 'no_such_module'"):
        crashing_imports(["import no_such_module"])
    with pytest.raises(TimeoutError, match=r"stopped after 0\.3 s"):
        crashing_imports(["import time; time.sleep(600)"], timeout=0.3)
    with pytest.raises(TypeError, match="list of statements"):
        crashing_imports("import json")


def test_a_scalar_whose_kind_comes_only_with_its_first_value(tmp_path):
    later = Summary(value=[Summary.Value(tag="loss", tensor=make_tensor_proto(0.5))])
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", 1.0, 0, new_style=True)
        writer.file_writer.add_summary(later, 1)
    assert read_scalars(tmp_path)["."]["loss"].values == [1, 0.5]
