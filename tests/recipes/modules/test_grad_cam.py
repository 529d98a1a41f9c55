import copy
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchbook.recipes.modules.grad_cam import grad_cam


def classifier(seed=0):
    torch.manual_seed(seed)
    layers = OrderedDict(
        stem=nn.Conv2d(3, 6, 3, 2, 1),
        norm=nn.BatchNorm2d(6),
        first=nn.ReLU(inplace=True),
        conv=nn.Conv2d(6, 8, 3, 2, 1),
        last=nn.ReLU(inplace=True),
        pool=nn.AdaptiveAvgPool2d(1),
        flat=nn.Flatten(),
        fc=nn.Linear(8, 5),
    )
    return nn.Sequential(layers).eval()


def images():
    return torch.randn(3, 3, 20, 28)


def hooks(model):
    return sum(len(module._forward_hooks) for module in model.modules())


def stretched(maps):
    maps = maps - maps.amin((1, 2), keepdim=True)
    return maps / maps.amax((1, 2), keepdim=True)


@pytest.mark.parametrize("seed", range(5))
def test_equals_cam_under_a_pooled_linear_head(seed):
    model, x = classifier(seed), images()
    result, top = grad_cam(model, x), model(x).argmax(1)
    cam = torch.einsum("nc,nchw->nhw", model.fc.weight[top], model[:5](x)) / (5 * 7)
    assert result.layer == "last" and torch.equal(result.classes, top)
    torch.testing.assert_close(result.coarse, cam)
    assert result.heat.shape == (3, 20, 28) and not result.heat.requires_grad
    assert result.heat.amax((1, 2)).tolist() == [float(one.max() > 0) for one in cam]


@pytest.mark.parametrize("per_position", [False, True])
@pytest.mark.parametrize("layer", ["layer4", "layer2.1"])
def test_agrees_with_the_grad_cam_package(layer, per_position):
    peer = pytest.importorskip("pytorch_grad_cam")
    torchvision = pytest.importorskip("torchvision")
    torch.manual_seed(0)
    model, x = torchvision.models.resnet18(num_classes=4).eval(), torch.randn(2, 3, 96, 128)
    classes = model(x).topk(2).indices.diagonal().tolist()
    result = grad_cam(model, x, target=classes, layer=layer, per_position=per_position)
    method = peer.HiResCAM if per_position else peer.GradCAM
    with method(model, [model.get_submodule(layer)]) as cam:
        expected = cam(x, [lambda logits, c=c: logits[c] for c in classes])
    # The package also subtracts each map's minimum.
    torch.testing.assert_close(
        stretched(result.heat), torch.from_numpy(expected), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("per_position", [False, True])
def test_a_layer_before_an_in_place_relu(per_position):
    model, x = classifier(), images()
    maps = model[:4](x).detach().requires_grad_()
    model[5:](F.relu(maps))[:, 2].sum().backward()
    weights = maps.grad if per_position else maps.grad.mean((2, 3), keepdim=True)
    result = grad_cam(model, x, target=2, layer=model.conv, per_position=per_position)
    assert result.layer == "conv"
    torch.testing.assert_close(result.coarse, (weights * maps).sum(1))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("frozen", [False, True])
def test_any_grad_mode_and_frozen_weights(mode, frozen):
    model, x = classifier(), images()
    expected = grad_cam(model, x, target=1, layer="stem").coarse
    model.requires_grad_(not frozen)
    with mode():
        result = grad_cam(model, x.clone(), target=torch.tensor([1, 1, 1]), layer="stem")
    torch.testing.assert_close(result.coarse, expected)


def test_the_model_and_the_images_are_left_as_they_were():
    model, x = nn.Sequential(nn.ReLU(inplace=True), classifier()), images()
    expected = grad_cam(model, x.clone()).coarse
    model.train()[1].stem.eval()
    before, original = copy.deepcopy(model), x.clone()
    torch.testing.assert_close(grad_cam(model, x).coarse, expected)
    for layer in (None, "1.conv"):
        with pytest.raises(RuntimeError, match="channels"):
            grad_cam(model, x[:, :2], layer=layer)
    assert hooks(model) == 0 and torch.equal(x, original)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before.state_dict())


def test_a_score_that_nothing_raises_gives_zeros():
    model = classifier()
    nn.init.constant_(model.fc.weight, -1)
    result = grad_cam(model, images())
    assert result.coarse.max() < 0 and not result.heat.any()


def test_per_position_tells_twins_apart():
    detector = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.MaxPool2d(4))
    nn.init.ones_(detector[0].weight)
    scene = torch.zeros(1, 1, 4, 8)
    scene[0, 0, 1, 2] = scene[0, 0, 1, 6] = 1
    for per_position, lit in [(False, [[1, 2], [1, 6]]), (True, [[1, 6]])]:
        result = grad_cam(
            detector, scene, target=lambda scores: scores[0, 0, 0, 1], per_position=per_position
        )
        assert result.heat[0].nonzero().tolist() == lit and result.classes is None


def test_one_detection_of_a_torchvision_detector():
    detection = pytest.importorskip("torchvision.models.detection")
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(inplace=True))
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    model = detection.FasterRCNN(backbone, 3, 64, 96, rpn_anchor_generator=anchors).eval()
    x = torch.rand(1, 3, 64, 96)
    left, top, right, bottom = model(x)[0]["boxes"][0].tolist()
    result = grad_cam(
        model, x, target=lambda found: found[0]["scores"][0], layer="backbone", per_position=True
    )
    rows, columns = (result.coarse[0].nonzero() * 8 + 4).T
    assert 0 < len(rows) < 8 * 12 / 2
    assert top < rows.float().mean() < bottom and left < columns.float().mean() < right


def test_tokens_are_reshaped():
    class Tokens(nn.Module):
        def forward(self, maps):
            return maps.flatten(2).mT

    model, x = classifier(), images()
    head = nn.Sequential(nn.AdaptiveAvgPool2d((1, 8)), model.flat, model.fc)
    tokens = nn.Sequential(model[:5], Tokens(), head)
    with pytest.raises(ValueError, match=r"\(3, 35, 8\).*reshape="):
        grad_cam(tokens, x, layer="1")
    result = grad_cam(tokens, x, layer="1", reshape=lambda t: t.mT.unflatten(2, (5, 7)))
    torch.testing.assert_close(result.coarse, grad_cam(model, x).coarse)


def test_the_default_layer_is_a_map_that_is_made_once():
    model = classifier()
    model.last = model.first
    assert grad_cam(model, images()).layer == "conv"
    with pytest.raises(ValueError, match="ran 2 times"):
        grad_cam(model, images(), layer="last")
    squeezed = nn.Sequential(classifier()[:6], nn.Conv2d(8, 5, 1), nn.Flatten())
    assert grad_cam(squeezed, images()).layer == "0.last"
    with pytest.raises(ValueError, match="no convolution"):
        grad_cam(nn.Sequential(nn.ReLU(), nn.Flatten()), images())


def test_compiled_and_reduced_precision():
    model, x = classifier(), images()
    expected = grad_cam(model, x, target=0).coarse
    compiled = torch.compile(model, backend="eager")
    torch.testing.assert_close(grad_cam(compiled, x, target=0, layer="last").coarse, expected)
    rounded = grad_cam(model.bfloat16(), x.bfloat16(), target=0).coarse
    torch.testing.assert_close(rounded, expected, atol=0.03 * expected.abs().max(), rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 5}, "from 0 to 4"),
        ({"target": -1}, "from 0 to 4"),
        ({"target": [1, 2]}, "each of 3 images"),
        ({"target": 1.5}, "class index"),
        ({"target": lambda logits: logits.detach()}, "no gradient"),
        ({"target": lambda logits: logits[0, 0].item()}, "no gradient"),
        ({"target": lambda logits: logits[:0]}, "no score"),
        ({"target": lambda logits: logits / 0}, "NaN or infinity"),
        ({"layer": "layer4"}, "no layer 'layer4'.*stem, norm"),
        ({"layer": nn.ReLU()}, "no layer that is this ReLU"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        grad_cam(classifier(), images(), **options)


def test_bad_images_and_outputs_are_named():
    with pytest.raises(ValueError, match=r"\(N, C, H, W\)"):
        grad_cam(classifier(), images()[0])
    with pytest.raises(ValueError, match=r"returns \(3, 8, 5, 7\).*target= function"):
        grad_cam(classifier()[:5], images())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    model, x = classifier().double(), images().double()
    expected = grad_cam(model, x, target=[0, 1, 2]).coarse
    actual = grad_cam(model.cuda(), x.cuda(), target=[0, 1, 2]).coarse
    torch.testing.assert_close(actual, expected.cuda())


def test_the_last_module_can_be_named():
    model, x = nn.Sequential(nn.ReLU(), nn.Conv2d(3, 2, 1)), images()
    explained = grad_cam(model, x, target=lambda maps: maps.sum((1, 2, 3)), layer="1")
    torch.testing.assert_close(explained.coarse, model(x).sum(1))


def test_an_unknown_layer_is_answered_with_every_child():
    with pytest.raises(ValueError, match=r"stem, norm, first, conv, last, pool, flat, fc$"):
        grad_cam(classifier(), images(), layer="head")


def test_the_last_layer_of_all_and_a_map_of_one_column_can_be_chosen():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, (3, 26)))
    result = grad_cam(model, images(), target=lambda output: output.sum((1, 2, 3)))
    assert result.layer == "1" and result.coarse.shape == (3, 16, 1)


def test_a_layer_that_returns_a_tuple_is_refused():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2, return_indices=True))
    with pytest.raises(ValueError, match="'1' returns tuple"):
        grad_cam(model, images(), layer="1")


def test_a_map_that_is_one_pixel_wide_is_still_a_map():
    assert grad_cam(classifier(), torch.randn(1, 3, 20, 4)).layer == "last"


def test_a_layer_that_has_pooled_one_axis_is_not_on_the_grid():
    model = classifier()
    model.pool = nn.Sequential(nn.AdaptiveAvgPool2d((1, None)), nn.AdaptiveAvgPool2d(1))
    assert grad_cam(model, images()).layer == "last"
