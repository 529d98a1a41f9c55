"""The script that travels with a file, on checks that are written out by hand."""

import hashlib
import inspect
import io
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from torchbook.recipes.deploy import replay
from torchbook.recipes.deploy.replay import (
    CPU,
    check,
    digest_of,
    import_runtime,
    judge_probe,
    read_check,
    run_probe,
    start_session,
)

CUDA = "CUDAExecutionProvider"
WITHOUT_TORCH = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "torchbook", "scipy", *sys.argv[1].split()]))
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def save(file, body="y = Add(x, x)", takes="float[n, 2] x", returns="float[n, 2] y"):
    text = f'<ir_version: 8, opset_import: ["": 17]> g ({takes}) => ({returns}) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), file)
    return file


def wanted(values, bound=1e-3, rms=1):
    values = np.asarray(values, np.float32)
    steps, bounds = np.arange(values.size).clip(max=1), np.full(values.size, bound)
    flat = {"steps": steps, "values": values.ravel(), "bounds": bounds}
    return {"shape": values.shape, "finite": True, "rms": rms, **flat}


def write(folder, file, guard="", **options):
    """Two calls, of which the second doubles the first one's output. The input is a tile."""
    x, arrays = np.array([[1, 2]], np.float32), {}
    inputs = {"tile": x, "shape": [3, 2]}, {"call": 0, "output": "y"}
    calls = [
        {"file": 0, "inputs": {"x": one}, "expected": {"y": wanted(x.repeat(3, 0) * n, **options)}}
        for one, n in zip(inputs, (2, 4), strict=True)
    ]

    def stored(array):
        arrays[key := str(len(arrays))] = array
        return {"$": key}

    text = json.dumps([{"name": "a loop", "guard": guard, "calls": calls}], default=stored)
    np.savez(data := io.BytesIO(), probes=np.frombuffer(text.encode(), np.uint8), **arrays)
    folder.mkdir(exist_ok=True)
    (folder / "probes.npz").write_bytes(data.getvalue())
    own = {"name": file.name, "sha256": digest_of(file), "weights_files": {}}
    facts = {"format": 1, "files": [own | {"takes": {"x": ""}, "returns": {"y": ""}}]}
    facts |= {"reference": "the model", "notes": ["Mind this."]}
    facts["sha256"] = {"probes.npz": hashlib.sha256(data.getvalue()).hexdigest()}
    (folder / "check.json").write_text(json.dumps(facts))
    shutil.copyfile(inspect.getfile(replay), folder / "check.py")
    return folder


@pytest.fixture
def file(tmp_path):
    return save(tmp_path / "模型.onnx")


@pytest.fixture
def folder(tmp_path, file):
    return write(tmp_path / "check", file)


def script(folder, *words, without=""):
    words = [sys.executable, "-I", "-c", WITHOUT_TORCH, without, folder / "check.py", *words]
    done = subprocess.run(words, capture_output=True, encoding="utf-8", errors="replace")
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout


def test_the_script_passes_a_right_file_without_torch_or_onnx(folder, file):
    status, text = script(folder, file)
    assert status == 0 and text.startswith("Passed:") and "byte for byte" in text
    assert "Note: Mind this." in text


def test_the_script_ends_every_mishap_with_a_sentence_and_1(folder, file):
    assert script(folder, folder / "none.onnx") == (
        1,
        f"Failed: there is no file {folder / 'none.onnx'}.\n",
    )
    assert script(folder) == (1, "")
    status, text = script(folder, file, without="onnxruntime")
    assert status == 1 and "pip install onnxruntime" in text


def test_a_folder_or_an_equivalent_file_passes(folder, file, tmp_path):
    assert check(folder, tmp_path, "cpu").passed
    verdict = check(folder, save(tmp_path / "b.onnx", "y = Sum(x, x)"))
    assert verdict.passed and "differs in its bytes" in str(verdict)
    assert "no probe reads" in str(verdict)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"body": "y = Mul(x, x)"},
            "in call 1, y is off in 3 of 6 values; at (0, 0) it is 1, not 2",
        ),
        ({"body": "s = Add(x, x) c = Constant<value_float=4.0>() y = Min(s, c)"}, "in call 2"),
        ({"body": "n = Neg(x) y = Sqrt(n)"}, "NaN"),
        ({"body": "y = Concat<axis=0>(x, x)", "returns": "float[m, 2] y"}, "float32 (6, 2)"),
        ({"takes": "float[1, 2] x"}, "the runtime fails"),
    ],
)
def test_a_wrong_file_fails(folder, tmp_path, changes, words):
    verdict = check(folder, save(tmp_path / "b.onnx", **changes))
    assert not verdict.passed and words in str(verdict) and verdict.shares[0] > 1


def test_another_type_of_output_fails(folder, tmp_path):
    facts, (probe,) = read_check(folder)
    session = start_session(
        save(tmp_path / "b.onnx", "y = Cast<to=11>(x)", returns="double[n, 2] y")
    )
    share, why = judge_probe([session], probe | {"calls": probe["calls"][:1]})
    assert facts["format"] == 1 and share == np.inf and "is float64" in why


def test_errors_that_are_each_allowed_may_be_too_many(folder, file, tmp_path):
    off = save(tmp_path / "b.onnx", "c = Constant<value_float=0.1>() y = Sum(x, x, c)")
    assert check(write(folder, file, bound=0.4), off).passed
    assert "on average" in str(check(write(folder, file, bound=0.4, rms=0.2), off))


def test_an_input_that_must_be_refused(folder, file, tmp_path):
    write(folder, file, guard="n is 1")
    assert "accepts it, though it should check that n is 1" in str(check(folder, file))
    assert check(folder, save(tmp_path / "b.onnx", takes="float[1, 2] x")).passed


def test_other_files_are_named_as_such(folder, file, tmp_path):
    with pytest.raises(ValueError, match="should take x and return y"):
        check(folder, save(tmp_path / "b.onnx", "y = Add(z, z)", "float[n, 2] z"))
    file.write_bytes(file.read_bytes()[:40])
    with pytest.raises(ValueError, match="does not load"):
        check(folder, file)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("check.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "has format 2"),
        ("check.json", lambda data: data[:20], "cannot be read"),
        ("check.json", lambda data: b"[]", "cannot be read"),
        ("probes.npz", lambda data: data[:-1], "probes.npz is damaged"),
    ],
)
def test_a_damaged_check_or_another_format_is_refused(folder, file, name, change, words):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=words):
        check(folder, file)


def test_a_provider_that_is_missing_or_does_not_start(folder, file, monkeypatch):
    with pytest.raises(ValueError, match="has no Abacus, only"):
        check(folder, file, "Abacus")
    monkeypatch.setattr(import_runtime(), "get_available_providers", lambda: ["Abacus", CPU])
    monkeypatch.setattr(replay, "start_session", lambda file, *_, **__: start_session(file))
    with pytest.raises(ValueError, match="Abacus did not start, and the runtime fell back"):
        check(folder, file, "Abacus")


@pytest.fixture
def on_cuda(folder, monkeypatch):
    """A stand-in for the provider. It adds `errors[use_tf32]`, and its profile has the `nodes`."""
    gpu = SimpleNamespace(errors={None: 0}, nodes={"Add": CUDA})

    def end_profiling():
        events = [{"name": n, "args": {"provider": p, "op_name": n}} for n, p in gpu.nodes.items()]
        (folder / "profile.json").write_text(json.dumps([{"name": "run", "args": {}}, *events]))
        return folder / "profile.json"

    def stand_in(file, providers, **_):
        real, error = start_session(file), gpu.errors[providers[0][1].get("use_tf32")]
        return SimpleNamespace(
            get_inputs=real.get_inputs,
            get_outputs=real.get_outputs,
            get_providers=lambda: [CUDA],
            end_profiling=end_profiling,
            run=lambda names, feed: [real.run(names, feed)[0] + error],
        )

    monkeypatch.setattr(import_runtime(), "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(replay, "start_session", stand_in)
    return gpu


def test_a_provider_that_only_copies_has_fallen_back(folder, file, on_cuda):
    assert f"{CUDA} ran 1 of 1 nodes" in str(check(folder, file, "cuda"))
    on_cuda.nodes = {"MemcpyFromHost": CUDA, "Add": CPU}
    verdict = check(folder, file, "cuda")
    assert not verdict.passed and f"{CUDA} started but ran no node" in str(verdict)


@pytest.mark.parametrize(("error", "words"), [(0, "it passes"), (1, "it fails too")])
def test_tf32_is_blamed_only_if_the_file_passes_without_it(folder, file, on_cuda, error, words):
    on_cuda.errors = {None: 0.01, "0": error}
    verdict = check(folder, file, "cuda")
    assert not verdict.passed and f"use_tf32=0) {words}" in str(verdict)
    assert check(folder, file, "cuda", options={"use_tf32": "0"}).passed == (not error)


@pytest.mark.parametrize(("exact_error", "passes"), [(0, False), (5e-4, True)])
def test_saturation_is_named_only_if_exact_products_help(
    folder, file, monkeypatch, exact_error, passes
):
    facts = json.loads((folder / "check.json").read_text())
    (folder / "check.json").write_text(json.dumps(facts | {"quantised": True}))

    def stand_in(file, providers, config, **_):
        error = exact_error if config.get("session.x64quantprecision") else 5e-4
        body = f"c = Constant<value_float={error / 3:.6f}>() y = Sum(x, x, c)"
        return start_session(save(file.with_name("b.onnx"), body))

    monkeypatch.setattr(replay, "start_session", stand_in)
    verdict = check(folder, file)
    assert verdict.passed == passes != ("this CPU saturates" in str(verdict))
    assert check(folder, file, options={"session.x64quantprecision": "1"}).passed


def test_a_session_takes_settings_and_entries(file):
    session = start_session(file.read_bytes(), config={"an.entry": 1}, intra_op_num_threads=1)
    options = session.get_session_options()
    assert (options.intra_op_num_threads, options.get_session_config_entry("an.entry")) == (1, "1")


def amend(folder, change):
    facts = json.loads((folder / "check.json").read_text())
    change(facts)
    (folder / "check.json").write_text(json.dumps(facts))


@pytest.mark.parametrize(("setting", "calls"), [("1", ["off"]), ("0", [])])
def test_telemetry_is_turned_off_unless_it_is_wanted(monkeypatch, setting, calls):
    seen = []
    monkeypatch.setattr(import_runtime(), "disable_telemetry_events", lambda: seen.append("off"))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", setting)
    import_runtime()
    assert seen == calls


def test_a_tile_is_repeated_along_every_axis():
    echo = SimpleNamespace(
        get_outputs=lambda: [SimpleNamespace(name="y")], run=lambda _, feed: [feed["x"]]
    )
    tile = np.arange(4).reshape(2, 2)
    call = {"file": 0, "inputs": {"x": {"tile": tile, "shape": [3, 5]}}}
    (made,) = run_probe([echo], {"calls": [call]})
    assert np.array_equal(made["y"], np.tile(tile, (2, 3))[:3, :5])


@pytest.mark.parametrize(("x", "share"), [(np.zeros((0, 2)), 0), ([[0, 0.25]], 0.5)])
def test_the_share_is_that_of_the_worst_value_and_0_for_none(file, x, share):
    x = np.float32(x)
    call = {"file": 0, "inputs": {"x": {"tile": x}}, "expected": {"y": wanted(0 * x, bound=1)}}
    assert judge_probe([start_session(file)], {"guard": "", "calls": [call]})[0] == share


def test_a_weights_file_counts_towards_the_same_bytes(folder, file):
    (weights := file.with_name("weights.data")).write_bytes(b"weights")
    digests = {weights.name: hashlib.sha256(b"weights").hexdigest()}
    amend(folder, lambda facts: facts["files"][0].update(weights_files=digests))
    text = str(check(folder, file))
    assert "byte for byte" in text and "Mind this." in text
    weights.unlink()
    assert "differs in its bytes" in str(check(folder, file))
    file.write_bytes(b"no model")
    with pytest.raises(ValueError, match=r"with weights\.data, which is not beside it"):
        check(folder, file)


def test_a_provider_must_run_a_node_of_each_file(folder, file, on_cuda, monkeypatch):
    second, stand_in = save(file.with_name("second.onnx")), replay.start_session
    amend(folder, lambda facts: facts["files"].append(facts["files"][0] | {"name": second.name}))
    (folder / "cpu.json").write_text('[{"name": "a", "args": {"provider": "", "op_name": "Add"}}]')

    def with_the_second_on_the_cpu(file, *args, **kwargs):
        session = stand_in(file, *args, **kwargs)
        if file == second:
            session.end_profiling = lambda: folder / "cpu.json"
        return session

    assert str(check(folder, file, "cuda")).startswith("Passed")
    monkeypatch.setattr(replay, "start_session", with_the_second_on_the_cpu)
    assert not check(folder, file, "cuda").passed


def test_the_script_hands_on_every_option(folder, file, on_cuda, monkeypatch):
    on_cuda.errors = {None: 1, "0": 0}
    monkeypatch.setattr(replay, "__file__", str(folder / "check.py"))
    words = ["check.py", str(file), "--provider", "cuda", "--option", "device_id=0"]
    for more, status in [([], 1), (["--option", "use_tf32=0"], 0)]:
        monkeypatch.setattr(sys, "argv", words + more)
        assert replay.main() == status
