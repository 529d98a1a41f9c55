"""Timing is tested on a clock that the test winds itself."""

import numpy as np
import onnx
import pytest

from torchbook.recipes.deploy import ort_threads
from torchbook.recipes.deploy.ort_threads import (
    Settings,
    Timing,
    available_cpus,
    open_session,
    slowest_nodes,
    time_in_turn,
    time_settings,
)

FEED = {"x": np.ones((300, 300), np.float32)}


@pytest.fixture
def file(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 18]>
    g (float[300, 300] x) => (float[300, 300] y) { [heavy] a = MatMul(x, x) [light] y = Abs(a) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_a_slow_start_and_a_rising_load_do_not_bend_the_ratio(monkeypatch):
    clock, calls = [0.0], []
    monkeypatch.setattr(ort_threads.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(ort_threads.time, "process_time", lambda: 2 * clock[0])

    def work(seconds):
        clock[0] += seconds * (1 + len(calls) / 100) * (50 if seconds not in calls else 1)
        calls.append(seconds)

    timings = time_in_turn({"slow": lambda: work(0.06), "quick": lambda: work(0.02)}, rounds=30)
    low, middle, high = timings["quick"].speedup_over(timings["slow"])
    assert 2.9 < low < middle < high < 3.1
    assert len(timings["slow"].rounds) == 30 and max(timings["slow"].rounds) < 0.1
    assert timings["slow"].cpu == pytest.approx(2 * timings["slow"].median, rel=0.02)


def test_a_quick_call_is_repeated_and_timed_singly(monkeypatch):
    calls = []
    monkeypatch.setattr(ort_threads.time, "perf_counter", lambda: len(calls) / 1024)
    timing = time_in_turn({0: lambda: calls.append(0)}, rounds=2)[0]
    assert (timing.rounds, len(calls)) == ((1 / 1024, 1 / 1024), 2 + 2 * 11)


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_a_quota_limits_the_cores(monkeypatch, tmp_path, files, count):
    monkeypatch.setattr(ort_threads.psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(ort_threads.os, "sched_getaffinity", lambda _: range(16), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert available_cpus(tmp_path) == count


@pytest.mark.parametrize("spinning", [False, True])
def test_a_session_has_its_settings(file, spinning):
    options = open_session(file, Settings(3, spinning)).get_session_options()
    assert options.intra_op_num_threads == 3
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "01"[spinning]


def test_every_setting_is_timed_with_the_rest_of_the_loop(file):
    between = []
    timings = time_settings(file, FEED, between=lambda: between.append(0), most_threads=3, rounds=2)
    names = ["1 thread", "2 threads", "2 threads, spinning", "3 threads", "3 threads, spinning"]
    assert list(map(str, timings)) == names
    assert len(between) >= 5 * 4


def test_the_profile_names_every_node_the_slowest_first(file):
    found = slowest_nodes(file, FEED)
    assert {one[:2] for one in found} == {("heavy", "MatMul"), ("light", "Abs")}
    assert found[0][2] >= found[1][2] and found[0][2] + found[1][2] == pytest.approx(1)


def test_one_run_is_enough_for_a_profile(file):
    assert len(slowest_nodes(file, FEED, runs=1)) == 2


def test_bad_arguments_are_named(file):
    with pytest.raises(ValueError, match="at least 1 run"):
        slowest_nodes(file, FEED, runs=0)
    with pytest.raises(ValueError, match="at least 1 thread"):
        open_session(file, Settings(0))
    with pytest.raises(ValueError, match="at least 2 rounds"):
        time_in_turn({}, rounds=1)


def test_the_speedup_is_the_quartiles_of_every_rounds_ratio():
    ours, theirs = (1, 2, 4, 1, 2), (3, 2, 8, 9, 14)
    expected = np.quantile(np.divide(theirs, ours), [0.25, 0.5, 0.75])
    assert Timing(ours, 0).speedup_over(Timing(theirs, 0)) == pytest.approx(expected)


def test_no_call_always_has_the_first_turn(monkeypatch):
    calls = []
    monkeypatch.setattr(ort_threads.time, "perf_counter", lambda: len(calls))
    time_in_turn({"a": lambda: calls.append("a"), "b": lambda: calls.append("b")}, rounds=2)
    assert calls[-4:] == ["a", "b", "b", "a"]


def test_a_quota_without_its_period_is_ignored(tmp_path):
    without = available_cpus(tmp_path)
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu" / "cpu.cfs_quota_us").write_text("50000\n")
    assert available_cpus(tmp_path) == without
