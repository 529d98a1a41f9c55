import itertools
import math
import random

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchbook.recipes.deploy.same_padding import SameConv2d, same_padding, with_auto_pad

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def by_search(size, kernel, stride, dilation):
    """The fewest zeros that leave room for ceil(size / stride) windows."""
    last_read = (math.ceil(size / stride) - 1) * stride + (kernel - 1) * dilation
    total = next(zeros for zeros in itertools.count() if last_read < size + zeros)
    return math.floor(total / 2), math.ceil(total / 2)


class Reference(nn.Conv2d):
    def forward(self, x):
        axes = zip(x.shape[-2:], self.kernel_size, self.stride, self.dilation, strict=True)
        (top, bottom), (left, right) = (by_search(*axis) for axis in axes)
        return super().forward(F.pad(x, (left, right, top, bottom)))


class Branches(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def test_the_padding_is_the_least_that_fits():
    for case in itertools.product(range(1, 20), range(1, 7), range(1, 6), range(1, 4)):
        assert same_padding(*case) == by_search(*case), case


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(10))
def test_stride_one_is_pytorchs_own_same(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kernel, dilation, size = ([rng.randint(1, top) for _ in "hw"] for top in (5, 3, 12))
    layer, x = SameConv2d(2, 3, kernel, dilation=dilation), torch.randn(2, *size)
    expected = F.conv2d(x, layer.weight, layer.bias, padding="same", dilation=dilation)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:Constant folding")
@pytest.mark.parametrize("dynamo", [True, False])
def test_one_file_matches_the_original_at_every_size(dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.manual_seed(0)
    layers = [
        Reference(4, 4, 5, stride=2, groups=4, bias=False),
        Reference(4, 2, (4, 3), stride=(3, 2)),
        Reference(4, 2, 3, stride=2, dilation=2),
        Reference(4, 2, 1, stride=4),
    ]
    model, file = Branches(layers).eval(), tmp_path / "model.onnx"
    axes = {0: "batch", 2: "height", 3: "width"}
    options = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}}
    converted, example = with_auto_pad(model, Reference), (torch.randn(2, 4, 12, 16),)
    torch.onnx.export(converted, example, file, dynamo=dynamo, input_names=["x"], **options)
    onnx.checker.check_model(file, full_check=True)
    attributes = [a.s for node in onnx.load(file).graph.node for a in node.attribute]
    assert attributes.count(b"SAME_UPPER") == (2 if dynamo else 0)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    for height, width in itertools.product(range(1, 14), repeat=2):
        x = torch.randn(1 + height % 3, 4, height, width)
        outputs = [torch.from_numpy(y) for y in session.run(None, {"x": x.numpy()})]
        torch.testing.assert_close(outputs, model(x))


def test_the_copy_keeps_the_checkpoint_and_leaves_the_original_alone():
    model = nn.Sequential(Reference(1, 2, 3, stride=2), nn.Conv2d(2, 2, 3, padding=1))
    converted, x = with_auto_pad(model, Reference), torch.randn(1, 1, 8, 9)
    assert [type(layer) for layer in model] == [Reference, nn.Conv2d]
    assert [type(layer) for layer in converted] == [SameConv2d, nn.Conv2d]
    torch.testing.assert_close(converted.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(converted(x), model(x))


def test_bad_input_names_its_cause():
    with pytest.raises(ValueError, match="no layer of type Reference"):
        with_auto_pad(nn.Conv2d(1, 1, 1), Reference)
    with pytest.raises(TypeError, match="MaxPool2d is not"):
        with_auto_pad(nn.MaxPool2d(2), nn.MaxPool2d)
    with pytest.raises(ValueError, match="adds its own zeros"):
        SameConv2d(1, 1, 3, padding=1)(torch.ones(1, 1, 4, 4))
    with pytest.raises(ValueError, match="must be 1 or more"):
        same_padding(8, 3, 0)


def test_the_last_layer_of_a_model_is_converted_too():
    assert type(with_auto_pad(nn.Sequential(Reference(1, 1, 3)), Reference)[0]) is SameConv2d


def test_the_file_declares_the_true_sizes_and_pads_by_hand_if_one_axis_skips_inputs():
    layers = [SameConv2d(1, 2, 3, stride=2, bias=False), SameConv2d(1, 2, (3, 1), stride=(2, 3))]
    model, x = Branches(layers).eval(), torch.ones(1, 1, 6, 7)
    graph = torch.onnx.export(model, (x,), dynamo=True, optimize=False).model.graph
    assert [tuple(one.shape) for one in graph.outputs] == [y.shape for y in model(x)]
    convolutions = [node for node in graph if node.op_type == "Conv"]
    modes = [node.attributes["auto_pad"].value for node in convolutions]
    assert modes == ["SAME_UPPER", "NOTSET"]
