"""Checks of small models: right files pass, wrong ones fail, and nothing private is stored."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

from torchbook.recipes.deploy.hand_over import (
    Mismatch,
    choosing,
    require_free,
    write_check,
    write_quantized_check,
)
from torchbook.recipes.deploy.hand_over import folder as packing
from torchbook.recipes.deploy.hand_over.choosing import fitted
from torchbook.recipes.deploy.hand_over.guards import Guards
from torchbook.recipes.deploy.hand_over.synthetic import synthetic
from torchbook.recipes.deploy.onnx_inspect import summarize
from torchbook.recipes.deploy.replay import check, read_check

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


class Net(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.Sequential(*layers)

    def forward(self, *inputs):
        return self.function(self.layers, *inputs)


def mlp(classes=5):
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, classes))


def exported(model, example, file, axes=None):
    names = [f"input_{n}" for n in range(len(example))]
    options = {"input_names": names, "dynamic_axes": dict.fromkeys(names, axes or {})}
    torch.onnx.export(model, example, file, dynamo=False, **options)
    return file


def edited(file, name, change):
    model = onnx.load(file)
    weight = next(one for one in model.graph.initializer if name in one.name)
    values = numpy_helper.to_array(weight)
    weight.CopyFrom(numpy_helper.from_array(change(values).astype(values.dtype), weight.name))
    onnx.save(model, file.with_name("edited.onnx"))
    return file.with_name("edited.onnx")


def stored(folder, name="input_0"):
    return [probe["calls"][0]["inputs"][name]["tile"] for probe in read_check(folder)[1]]


@pytest.fixture(autouse=True)
def seed_and_few_probes(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(choosing, "MOST", 5)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "check"


@pytest.fixture
def small(tmp_path):
    model, x = mlp(), torch.randn(4, 8)
    return model, x, exported(model, (x,), tmp_path / "m.onnx", {0: "batch"})


def test_the_file_passes_and_a_slight_edit_fails(small, folder):
    written = write_check(*small, folder)
    assert check(folder, small[2]).passed and "none of your samples" in str(written)
    assert len({len(x) for x in stored(folder)}) > 2, "the free axis is varied"
    assert not check(folder, edited(small[2], "2.weight", lambda w: w * 1.001)).passed
    (facts,) = json.loads((folder / "check.json").read_text())["files"]
    assert facts["takes"] == {"input_0": "float32 [batch, 8]"} and facts["opsets"]["ai.onnx"] > 8


def test_the_expected_values_come_from_the_model(small, folder):
    with pytest.raises(Mismatch, match="fails its own check"):
        write_check(mlp(), *small[1:], folder)
    assert [file.name for file in folder.parent.iterdir()] == ["m.onnx"]


def test_samples_are_stored_only_on_request(small, folder):
    model, _, file = small
    x = torch.randn(40, 8)
    write_check(model, x, file, folder)
    for tile in (one for one in stored(folder) if one.shape == x.shape):
        assert abs(np.corrcoef(tile.ravel(), x.flatten())[0, 1]) < 0.3
        assert not np.isin(tile, x).any()
    assert write_check(model, x, file, folder, samples=True).holds_samples
    assert any(np.array_equal(tile, x) for tile in stored(folder))


def test_made_up_inputs_keep_the_structure_and_lose_the_values():
    root = torch.randn(2, 4, 4)
    example = {
        "tokens": torch.tensor([[11, 12, 13, 14, 15, 16]] * 2),
        "mask": torch.tensor([[1] * 6, [1] * 3 + [0] * 3]),
        "lengths": torch.tensor([6, 3]),
        "covariance": root @ root.mT,
        "shares": torch.rand(2, 5).softmax(-1),
        "order": torch.randperm(7),
        "customer": torch.tensor([48151623, 42424242, 73737373]),
    }
    made = synthetic(example, {"tokens": 1000}, 0)
    assert all((made[n].shape, made[n].dtype) == (t.shape, t.dtype) for n, t in example.items())
    assert 16 < made["tokens"].max() < 1000 and made["lengths"][0] == 6
    assert made["mask"][0].all() and (made["mask"].diff() <= 0).all()
    assert torch.linalg.eigvalsh(made["covariance"]).min() > 0
    assert torch.allclose(made["shares"].sum(-1), torch.ones(2))
    assert sorted(made["order"].tolist()) == list(range(7))
    assert not torch.isin(made["customer"], example["customer"]).any()


def test_a_model_that_takes_no_made_up_input_needs_samples(tmp_path, folder):
    def picky(layers, x):
        assert torch.jit.is_tracing() or (x[:, 0] == 0.123).all()
        return layers(x)

    model, x = Net(picky, mlp()), torch.randn(4, 8).index_fill(1, torch.tensor(0), 0.123)
    file = exported(model, (x,), tmp_path / "m.onnx")
    with pytest.raises(ValueError, match="--check-samples"):
        write_check(model, x, file, folder)
    assert write_check(model, x, file, folder, samples=True).probes[0] == "sample 1"


def test_a_large_image_is_stored_as_a_tile(tmp_path, folder):
    model, x = nn.Conv2d(1, 1, 8, 8), torch.rand(1, 1, 800, 1333)
    file = exported(model, (x,), tmp_path / "m.onnx")
    assert write_check(model, x, file, folder).size < 3e6
    assert check(folder, file).passed and stored(folder)[0].size < x.numel() / 5


def test_one_edited_class_among_150000_is_caught(tmp_path, folder):
    model, x = nn.Linear(2, 150_000), torch.randn(4, 2)
    file = exported(model, (x,), tmp_path / "m.onnx")
    assert write_check(model, x, file, folder).size < 10e6
    (wanted,) = read_check(folder)[1][0]["calls"][0]["expected"].values()
    assert len(set(wanted["steps"].cumsum() % 150_000)) == len(wanted["values"]) == 150_000
    one_class = edited(file, "bias", lambda bias: bias + 0.01 * (np.arange(150_000) == 77_777))
    assert not check(folder, one_class).passed


def test_probes_are_left_out_to_keep_the_size(small, folder, monkeypatch):
    monkeypatch.setattr(packing, "LARGEST_BYTES", 5000)
    assert "were left out" in str(write_check(*small, folder))
    assert (folder / "probes.npz").stat().st_size < 5000
    monkeypatch.setattr(packing, "LARGEST_BYTES", 100)
    with pytest.raises(ValueError, match="no probe fits"):
        write_check(*small, folder)


def test_ties_that_go_another_way_pass(tmp_path, folder):
    def best(layers, x):
        return layers(x), x.round().topk(3).indices

    def best_from_the_end(layers, x):
        return layers(x), 7 - x.round().flip(-1).topk(3).indices

    model, x = Net(best, mlp()), torch.randn(4, 8)
    assert not torch.equal(best(model.layers, x)[1], best_from_the_end(model.layers, x)[1])
    file = exported(Net(best_from_the_end, *model.layers), (x,), tmp_path / "m.onnx")
    assert not write_check(model, x, file, folder).notes, "the indices without a tie are tested"
    assert check(folder, file).passed


@pytest.mark.parametrize("function", [lambda y: y * 0, lambda y: (y.abs() >= 0).long()])
def test_a_check_that_could_not_fail_is_refused(tmp_path, folder, function):
    model, x = Net(lambda layers, x: function(layers(x)), mlp()), torch.randn(4, 8)
    with pytest.raises(ValueError, match="could show a fault"):
        write_check(model, x, exported(model, (x,), tmp_path / "m.onnx"), folder)
    assert not folder.exists()


def test_an_output_that_nothing_tests_is_named(tmp_path, folder):
    model, x = Net(lambda layers, x: (layers(x), x * 0), mlp()), torch.randn(4, 8)
    file = exported(model, (x,), tmp_path / "m.onnx")
    write_check(model, x, file, folder)
    assert f"No probe tests {onnx.load(file).graph.output[1].name}:" in str(check(folder, file))


def test_a_loop_shows_what_single_calls_do_not(tmp_path, folder):
    def counting(limit):
        return lambda layers, x, calls: (layers(x) * (calls < limit), calls + 1)

    model, example = Net(counting(99), mlp()), (torch.randn(1, 8), torch.tensor(0))
    file = exported(model, example, tmp_path / "m.onnx")
    late = exported(Net(counting(9), *model.layers), example, tmp_path / "late.onnx")
    write_check(
        model, example, file, folder, state={onnx.load(file).graph.output[1].name: "input_1"}
    )
    assert check(folder, file).passed
    assert "12 calls from a state of zeros: in call 10" in str(check(folder, late))


def test_weights_in_a_second_file(small, folder):
    model, x, file = small
    options = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(onnx.load(file), file, **options)
    write_check(model, x, file, folder)
    with file.with_name("m.data").open("ab") as weights:
        weights.write(b"more")
    assert "differs in its bytes" in str(check(folder, file))
    file.with_name("m.data").unlink()
    with pytest.raises(ValueError, match=r"handed over with m\.data, which is not beside it"):
        check(folder, file)


@pytest.mark.parametrize("name", packing.NAMES)
def test_only_an_unedited_check_is_replaced(small, folder, name):
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    write_check(*small, folder)
    require_free(folder)
    changed = (folder / name).read_bytes().replace(b"probes", b"proves", 1)
    (folder / name).write_bytes(changed)
    with pytest.raises(FileExistsError, match="has been edited"):
        write_check(*small, folder)
    assert (folder / name).read_bytes() == changed and (folder / "notes.txt").read_text() == "mine"
    with pytest.raises(FileExistsError, match="is a file"):
        require_free(folder / "notes.txt" / "check")


def test_a_quantised_file_has_the_room_that_quantising_takes(small, folder):
    from onnxruntime.quantization import quantize_dynamic

    _, x, source = small
    quantize_dynamic(source, file := source.with_name("int8.onnx"), reduce_range=True)
    write_quantized_check(source, x, file, folder)
    assert check(folder, file).passed and check(folder, source).passed
    assert not check(folder, edited(file, "_scale", lambda scale: scale * 1.1)).passed
    assert not any(np.isin(tile, x).any() for tile in stored(folder))


def test_one_refused_input_is_kept_for_each_guard_under_its_whole_condition():
    conditions, tried = ["n > 1", "n > 10"], []

    def run(names, feed):
        tried.append(size := len(feed["x"]))
        if size in failing:
            raise RuntimeError(f"the node {failing[size]} failed")
        return []

    failing = {1: "n > 1", 2: "of another kind", 5: "n > 10"}
    guards = Guards([SimpleNamespace(run=run, get_outputs=list)], conditions)
    probes = guards.probes((f"size {n}", {"x": torch.ones(n)}) for n in range(1, 9))
    assert [probe["guard"] for probe in probes] == conditions and tried == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("kept", "dropped"), [(True, False), (False, True), (0.0, -1e4)])
def test_a_made_up_mask_keeps_its_two_values_and_is_padded_at_the_end(kept, dropped):
    mask = torch.tensor([[kept] * 7 + [dropped]] * 8)
    is_kept = (drawn := synthetic({"mask": mask}, {}, 0)["mask"]) == kept
    assert {*drawn.flatten().tolist()} == {kept, dropped} and is_kept[0].all()
    assert torch.equal(is_kept, is_kept.sort(descending=True).values)


def test_each_made_up_row_of_a_permutation_is_a_shuffled_one():
    order = torch.arange(9).roll(1).repeat(3, 1)
    drawn = synthetic({"order": order}, {}, 0)["order"]
    assert drawn.sort().values.tolist() == [list(range(9))] * 3 and len(drawn.unique(dim=0)) == 3


def test_made_up_floats_keep_the_examples_level_spread_and_order():
    x = torch.randn(60, 50) + 5
    drawn = synthetic({"x": x.sort().values}, {}, 0)["x"]
    assert (drawn.mean(), drawn.std()) == pytest.approx((5, 1), abs=0.1)
    assert torch.equal(drawn, drawn.sort().values)


def test_a_constant_count_is_varied_within_its_upper_half():
    assert synthetic({"n": torch.full((200,), 8)}, {}, 0)["n"].unique().tolist() == [5, 6, 7, 8]


@pytest.mark.parametrize(
    ("rows", "kept"), [(2, [0, 1, 0]), (4, [0, 1, 2, 3]), (9, [0, 1, 2, 3, 4])]
)
def test_an_example_is_repeated_or_cut_to_the_range_of_an_axis(tmp_path, rows, kept):
    x = torch.randn(rows, 8)
    summary = summarize(exported(mlp(), (x,), tmp_path / "m.onnx", {0: "n"}))
    assert torch.equal(fitted({"x": x}, summary, {"n": (3, 5)})["input_0"], x[kept])
