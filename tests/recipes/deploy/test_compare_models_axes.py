"""`find_axes` against models whose free axes are known by construction."""

import pytest
import torch
from torch import nn

from torchbook.recipes.deploy.compare_models import find_axes


class Calls(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x, y=None):
        return self.function(x, y, *self.layers)


def test_a_table_of_positions_gives_a_limit_and_a_mask_follows_its_tokens():
    def encode(x, mask, words, places):
        return words(x) + places(torch.arange(x.shape[1])) * mask[:, :1, None]

    model = Calls(encode, nn.Embedding(9, 4), nn.Embedding(77, 4))
    found = find_axes(model, (torch.randint(9, (2, 6)), torch.ones(2, 6, dtype=torch.long)))
    axes = "0=batch,1=sequence"
    assert found.flags() == [f"--dynamic x:{axes}", f"--dynamic y:{axes}", "--range sequence=1:77"]
    assert [example[0].shape for example in found.extremes] == [(1, 77)]


@pytest.mark.parametrize(("positions", "extremes"), [(512, [(1, 512)]), (3000, [])])
def test_a_limit_is_found_beyond_the_lengths_that_are_cheap_to_run(positions, extremes):
    def encode(x, _, words, places):
        hidden = words(x) + places(torch.arange(x.shape[1]))
        for _ in range(300):  # 2.4 MB for each token, on a device that computes nothing
            torch.empty(x.shape[1], 2000, device="meta")
        return hidden

    model = Calls(encode, nn.Embedding(9, 4), nn.Embedding(positions, 4))
    found = find_axes(model, (torch.randint(9, (2, 6)),))
    assert found.ranges == {"sequence": (1, positions)}
    assert [example[0].shape for example in found.extremes] == extremes


@pytest.mark.parametrize("patch", [4, 14])
def test_multiples_of_a_patch(patch):
    model = Calls(lambda x, y, fold: fold(x), nn.PixelUnshuffle(patch))
    found = find_axes(
        Calls(lambda x, y, a, b: b(a(x)), nn.Conv2d(3, 1, 1), model), torch.rand(2, 3, 56, 56)
    )
    assert found.dynamic == {"x": {0: "batch", 2: "height", 3: "width"}}
    assert found.notes == [
        f"The model takes {n} in multiples of {patch}." for n in ("height", "width")
    ]


def test_a_few_spare_pixels_before_a_linear_layer_are_no_free_axis():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(128, 3))
    assert find_axes(model, torch.rand(1, 1, 32, 32)).dynamic == {"input": {0: "batch"}}


def test_axes_that_are_equal_by_chance_are_not_tied_and_those_that_must_agree_are():
    model = Calls(lambda x, y, layer: torch.bmm(layer(x), layer(y).mT), nn.Linear(5, 5))
    found = find_axes(model, (torch.rand(5, 5, 5), torch.rand(5, 5, 5))).dynamic
    assert found == {"x": {0: "batch", 1: "length"}, "y": {0: "batch", 1: "y_length"}}


def test_a_batch_of_one_is_tied_although_it_would_broadcast():
    model = Calls(lambda x, y, layer: layer(x) + layer(y), nn.Linear(3, 3))
    found = find_axes(model, (torch.rand(1, 3), torch.rand(1, 3)))
    assert found.dynamic == {"x": {0: "batch"}, "y": {0: "batch"}}


def test_the_smallest_size_is_found():
    found = find_axes(nn.Conv1d(2, 2, 11), torch.rand(3, 2, 40))
    assert found.notes == ["The model needs a length of at least 11."]
    assert not found.ranges


def test_a_model_that_fails_on_its_example_is_not_taken_to_have_fixed_axes():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        find_axes(nn.Linear(3, 3), torch.rand(2, 4))
