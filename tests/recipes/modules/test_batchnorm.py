import copy
import pickle

import pytest
import torch
from torch import nn

from torchbook.recipes.modules.batchnorm import (
    freeze_batchnorm,
    measure_drift,
    reestimate,
    unfreeze_batchnorm,
)

GPU = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)


class Net(nn.Module):
    """Its layers are declared in another order than they run in, and one never runs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.last, self.unused = nn.BatchNorm1d(5, affine=False), nn.BatchNorm1d(1)
        self.body = nn.Sequential(
            nn.Conv2d(2, 3, 3),
            nn.BatchNorm2d(3),
            nn.ReLU(),
            nn.Dropout(),
            nn.Flatten(),
            nn.Linear(12, 5),
        )
        self.double()

    def forward(self, x):
        return self.last(input=self.body(x))


def data():
    """Sorted by size, so that no batch looks like the whole."""
    noise = torch.randn(24, 2, 4, 4, generator=torch.Generator().manual_seed(1))
    return (noise + torch.arange(24).view(-1, 1, 1, 1)).double()


def step(model):
    model.train()(data()).square().mul(torch.arange(24)[:, None]).sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()


def changed(model, act):
    before = copy.deepcopy(model.state_dict())
    act(model)
    return {name for name, one in model.state_dict().items() if not torch.equal(one, before[name])}


@pytest.mark.parametrize(
    "copied", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_frozen_layers_survive_train_and_copying_until_they_are_unfrozen(copied):
    step(model := Net())
    assert freeze_batchnorm(model) == ["last", "unused", "body.1"] and not model.last.training
    model = copied(model)
    assert changed(model, step) == {"body.0.weight", "body.0.bias", "body.5.weight", "body.5.bias"}
    assert model.body[3].training
    unfreeze_batchnorm(model)
    assert changed(model, step) >= {"body.1.weight", "body.1.running_var", "last.running_mean"}
    assert not model.eval().last.training


def test_the_scales_can_be_left_to_learn():
    freeze_batchnorm(model := Net(), weights=False)
    moved = changed(model, step)
    assert "body.1.weight" in moved and not any("running" in name for name in moved)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("sizes", [[24], [1] * 24, [3, 0, 20, 1]])
def test_eval_then_equals_training_mode_on_the_whole_data(sizes, device):
    model, whole, x = Net().to(device), Net().to(device), data().to(device)
    whole.body[3].eval()
    assert reestimate(model, iter(x.split(sizes))) == ["body.1", "last"]
    assert all(module.training for module in model.modules()) and model.last.momentum == 0.1
    torch.testing.assert_close(model.eval()(x), whole(x), rtol=1e-10, atol=1e-10)


def test_torchs_update_bn_would_not_pass():
    model, whole = Net(), Net()
    whole.body[3].eval()
    torch.optim.swa_utils.update_bn(data().split(4), model)
    assert not torch.allclose(model.eval()(data()), whole(data()), atol=0.1)


def test_every_form_of_batch_and_a_frozen_model_give_the_same():
    x, models = data(), [Net() for _ in range(4)]
    freeze_batchnorm(models[3])
    reestimate(models[0], [x])
    reestimate(models[1], [[x, "labels"]])
    reestimate(models[2], [{"x": x}])
    reestimate(models[3], [2 * x], run=lambda batch: models[3](batch / 2))
    for model in models[1:]:
        torch.testing.assert_close(model.state_dict(), models[0].state_dict(), rtol=0, atol=0)


def test_drift_reads_a_planted_shift_and_scale():
    model, x = nn.Sequential(nn.BatchNorm2d(2, eps=1e-12)).double(), data()
    reestimate(model, [x])
    deviation, mean = torch.std_mean(x, (0, 2, 3), correction=0, keepdim=True)
    planted = (x - mean) * 3 + mean - 2 * deviation
    assert not changed(model, lambda model: measure_drift(model, [planted]))
    (drift,) = measure_drift(model, planted.split(5))
    assert (drift.layer, drift.shift, drift.spread) == ("0", pytest.approx(2), pytest.approx(3))


def test_bad_input_is_refused_and_changes_nothing():
    model = Net()
    with pytest.raises(ValueError, match="no BatchNorm"):
        freeze_batchnorm(nn.BatchNorm1d(2, track_running_stats=False))
    with pytest.raises(ValueError, match="no batch reached"):
        reestimate(model, [])
    with pytest.raises(ValueError, match="last saw fewer than two"):
        reestimate(model, [data()[:1]])
    model.body[5].bias.data[0] = torch.inf
    with pytest.raises(ValueError, match="infinity reached last"):
        reestimate(model, [data()])
    assert not model.body[1].running_mean.any() and not model.last._forward_pre_hooks
