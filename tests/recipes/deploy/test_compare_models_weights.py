"""Weights that differ where ordinary probes do not look."""

import copy

import onnx
import pytest
import torch
from torch import nn

from torchbook.recipes.deploy.compare_models import Probe, compare_models, differing_weights

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = torch.tensor([[5, 17, 230, 9], [4000, 3, 3, 77]])


class Tagger(nn.Module):
    def __init__(self, index=lambda tokens: tokens):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(50_000, 8), nn.Embedding(512, 8)
        self.head, self.spare, self.index = nn.Linear(8, 3), nn.Linear(8, 3), index

    def forward(self, tokens):
        places = self.places(torch.arange(tokens.shape[1]))
        return self.head(self.words(self.index(tokens)) + places)


def changed(model, name, rows, by=0.5):
    other = copy.deepcopy(model)
    other.get_parameter(name).data[rows] += by
    return other


def exported(model, file, example=TOKENS):
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "length"}}}
    torch.onnx.export(model.eval(), (example,), file, dynamo=False, **axes)
    return file


def renamed(file):
    model = onnx.load(file)
    names = {one.name: f"w{n}" for n, one in enumerate(model.graph.initializer)}
    for one in model.graph.initializer:
        one.name = names[one.name]
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    onnx.save(model, file)
    return file


@pytest.mark.parametrize("kinds", ["model model", "model file", "file model", "file file"])
def test_one_row_of_a_large_table_is_found(kinds, tmp_path):
    row = int(torch.randint(50_000, (), generator=torch.Generator().manual_seed(len(kinds))))
    models = Tagger(), changed(Tagger(), "words.weight", row), Tagger()
    first, wrong, right = (
        renamed(exported(model, tmp_path / f"{n}.onnx"))
        if kinds.split()[n > 0] == "file"
        else model
        for n, model in enumerate(models)
    )
    (finding,) = compare_models(first, wrong, examples=[TOKENS]).findings
    assert f"differs in 1 of its 50,000 rows, most in row {row}." in finding.cause
    assert compare_models(first, right, examples=[TOKENS]).verdict == "same"


def test_a_late_position_is_reached_by_a_longer_input(tmp_path):
    file = exported(changed(Tagger(), "places.weight", 411), tmp_path / "m.onnx")
    (finding,) = compare_models(Tagger(), file, examples=[TOKENS]).findings
    assert "places.weight differs" in finding.cause and "length 412" in finding.cause


def test_rounding_in_every_row_does_not_hide_the_one_that_is_wrong():
    other = changed(Tagger(), "words.weight", 31_337)
    other.words.weight.data *= 1 + 2**-22
    assert compare_models(Tagger(), other, examples=[TOKENS]).verdict == "different"
    other.words.weight.data[31_337] -= 0.5
    assert compare_models(Tagger(), other, examples=[TOKENS]).verdict == "same"


def test_a_row_that_no_probe_can_reach_is_refused_and_an_example_settles_it():
    model = Tagger(lambda tokens: tokens * 7919 % 50_000)
    other = changed(model, "words.weight", 12_001 * 7919 % 50_000)
    with pytest.raises(ValueError, match=r"words\.weight differs in 1 .* no probe depends"):
        compare_models(model, other, examples=[TOKENS])
    examples = [TOKENS, torch.full_like(TOKENS, 12_001)]
    assert compare_models(model, other, examples=examples).verdict == "different"


def test_a_weight_that_the_model_cannot_read_changes_no_verdict():
    other = changed(Tagger(), "spare.weight", slice(None))
    assert compare_models(Tagger(), other, examples=[TOKENS]).verdict == "same"


class RareExpert(Tagger):
    def forward(self, tokens):
        hidden = self.words(tokens)
        return (self.spare if hidden.sum().sin() > 0.999999 else self.head)(hidden)


def test_an_expert_that_no_probe_wakes_is_no_proof():
    other = changed(RareExpert(), "spare.weight", slice(None))
    with pytest.raises(ValueError, match=r"spare\.weight differs in 3 of its 3 rows"):
        compare_models(RareExpert(), other, examples=[TOKENS])


@pytest.mark.parametrize("last_scale", [0.0, 1.5])
def test_folded_weights_differ_and_compute_the_same(tmp_path, last_scale):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6)).eval(), torch.rand(2, 3, 8, 8)
    nn.init.constant_(model[1].weight, last_scale)
    nn.init.normal_(model[1].bias)
    folded = nn.Sequential(nn.utils.fuse_conv_bn_eval(*model))
    assert list(differing_weights(model.state_dict(), folded.state_dict()))
    for other in (folded, exported(folded, tmp_path / "m.onnx", x)):
        assert compare_models(model, other, examples=[x]).verdict == "same"


def test_a_tied_weight_is_paired_with_each_of_its_copies():
    table = torch.randn(40, 8, generator=torch.Generator().manual_seed(0))
    wrong = table.index_add(0, torch.tensor([7, 30]), torch.tensor([[1.0], [2.0]]).expand(2, 8))
    (found,) = differing_weights({"tied": table}, {"a": table, "b": wrong.T, "c": -table})
    assert (found.names, found.rows) == (("tied", "b"), [30, 7])


def test_other_rounding_is_not_taken_for_reading_a_row():
    y = torch.tensor([1.0, 1e-7])

    class Subject:
        def __init__(self, moved):
            self.with_weight = lambda name, value: lambda inputs: {"y": y + moved}

        def __call__(self, inputs):
            return {"y": y}

    tables = (one.state_dict() for one in (Tagger(), changed(Tagger(), "words.weight", 9)))
    (difference,) = differing_weights(*tables)
    shown = [difference.shows(Subject(moved), [Probe.given({})]) for moved in (1e-6, 1e-2)]
    assert shown == [False, True]


class Reshaping(Tagger):
    def forward(self, tokens):
        hidden = self.head(self.words(tokens))
        return hidden.reshape(hidden.shape[0], hidden.shape[1], -1).tanh()


def test_a_step_is_not_taken_for_right_because_its_shape_is(tmp_path):
    models = Reshaping(), changed(Reshaping(), "words.weight", 5)
    files = [exported(model, tmp_path / f"{n}.onnx") for n, model in enumerate(models)]
    assert compare_models(*files, examples=[TOKENS]).findings[0].module == "words"
