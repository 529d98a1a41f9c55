import copy
import dataclasses
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchbook.recipes.training.activation_checkpointing import checkpoint_blocks

GPU = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)


class Block(nn.Module):
    """Has dropout, statistics that it writes, and a spectral norm that reads what it writes."""

    def __init__(self):
        super().__init__()
        linear = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.body = nn.Sequential(linear, nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh())

    def forward(self, x, debug=1.0, block=0.0):
        return x + self.body(x) * debug + block


def network():
    torch.manual_seed(0)
    frozen, shared = nn.Linear(8, 8).requires_grad_(False), Block()
    return nn.Sequential(frozen, Block(), shared, shared, nn.Linear(8, 1))


def trained(model, device="cpu"):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.1)
    for x in torch.randn(3, 5, 8, device=device):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
        optimizer.step()
    return model.state_dict()


def saved_bytes(model, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda _: None):
        model(x)
    return sum(sizes)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("copied", [lambda model: model, copy.deepcopy])
def test_training_is_the_same_bit_for_bit(device, copied):
    model = network()
    assert checkpoint_blocks(model, Block) == ["1", "2"]
    wanted = trained(network(), device)
    torch.testing.assert_close(trained(copied(model), device), wanted, rtol=0, atol=0)


def test_blocks_with_buffers_are_right_inside_a_compiled_model():
    checkpoint_blocks(model := network(), Block)
    trained(torch.compile(model, backend="eager"))
    torch.testing.assert_close(model.state_dict(), trained(network()), rtol=0, atol=0)


def test_torchs_checkpoint_alone_would_not_pass():
    model = network()
    forward = model[1].forward
    model[1].forward = lambda x: checkpoint(forward, x, use_reentrant=False)
    found, wanted = trained(model), trained(network())
    assert not torch.equal(found["1.body.1.running_mean"], wanted["1.body.1.running_mean"])


def test_less_is_kept_and_each_block_runs_twice():
    model, x, calls = network(), torch.randn(500, 8), []
    before = saved_bytes(model, x)
    for _ in range(2):  # a second call must not nest
        assert checkpoint_blocks(model, [model[1], model[1].body, model[2]]) == ["1", "2"]
    assert saved_bytes(model, x) < before / 3
    model[1].body.register_forward_pre_hook(lambda *_: calls.append(1))
    model(x).sum().backward()
    assert len(calls) == 2
    with torch.no_grad():
        model(x)
    assert len(calls) == 3


def test_keywords_reach_the_block():
    plain, x = Block().eval(), torch.randn(3, 8)
    block = copy.deepcopy(plain)
    assert checkpoint_blocks(block, Block) == [""]
    assert torch.equal(block(x=x, block=2.0, debug=3.0), plain(x, 3.0, 2.0))


def test_torchs_transformer_pickled_and_compiled():
    torch.manual_seed(0)
    plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), 2)
    model, x = copy.deepcopy(plain), torch.randn(2, 4, 8)
    padding = torch.arange(4) >= torch.tensor([[4], [2]])
    assert checkpoint_blocks(model, nn.TransformerEncoderLayer) == ["layers.0", "layers.1"]

    def gradients(one):
        loss = one(x, src_key_padding_mask=padding)[..., 0].sum()
        return torch.autograd.grad(loss, list(one.parameters()))

    torch.testing.assert_close(gradients(pickle.loads(pickle.dumps(model))), gradients(plain))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(gradients(compiled), gradients(plain))


def test_bad_choices_are_refused():
    model = nn.ModuleDict({"layers": nn.ModuleList([nn.ReLU()])})
    with pytest.raises(ValueError, match="the model has ModuleDict, ModuleList, ReLU"):
        checkpoint_blocks(model, nn.Conv2d)
    with pytest.raises(ValueError, match="not modules of the model"):
        checkpoint_blocks(model, [nn.ReLU()])
    with pytest.raises(ValueError, match="layers is a ModuleList, which is never called"):
        checkpoint_blocks(model, nn.ModuleList)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    cache: list
    beside: object = None


class Stateful(nn.Linear):
    """Changes its argument, a cache inside that, and itself."""

    calls = 0

    def forward(self, batch):
        self.calls += 1
        batch.cache.append(super().forward(batch.x))
        batch.x = nn.functional.dropout(sum(batch.cache) * self.calls).tanh()
        return batch


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_the_repeat_finds_arguments_and_attributes_as_the_first_pass_did(device):
    plain = nn.Sequential(Stateful(8, 8), Stateful(8, 8)).to(device)
    checkpoint_blocks(model := copy.deepcopy(plain), Stateful)

    def step(one):
        torch.manual_seed(0)
        batch = one(Batch(torch.randn(5, 8, device=device, requires_grad=True), []))
        for _ in range(2):
            batch.x.sum().backward(retain_graph=True)
        return [weight.grad for weight in one.parameters()], batch.x, batch.cache, one[0].calls

    torch.testing.assert_close(step(model), step(plain), rtol=0, atol=0)


def test_a_gpu_that_only_a_dataclass_names_draws_the_same_again(monkeypatch):
    """A CPU generator stands in for the GPU's."""
    gpu, generator, draws = torch.device("cuda", 1), torch.Generator(), []
    generators = {gpu: generator}
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda on: generators[on].get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda s, on: generators[on].set_state(s))

    class OnGpu(torch.Tensor):
        device = gpu

    class Noisy(nn.Module):
        def forward(self, batch):
            draws.append(torch.rand(3, generator=generator))
            return batch.x * draws[-1]

    checkpoint_blocks(block := Noisy(), Noisy)
    batch = Batch(torch.ones(3, requires_grad=True), [], torch.ones(1).as_subclass(OnGpu))
    loss = block(batch).sum() + torch.rand((), generator=generator)
    before = generator.get_state()
    loss.backward()
    assert len(draws) == 2 and torch.equal(batch.x.grad, draws[0])
    assert torch.equal(generator.get_state(), before)


@dataclasses.dataclass(slots=True)
class Slotted:
    calls: list


class Counting(nn.Module):
    """Scales by how often it was called, which it keeps in every place that it can."""

    def __init__(self):
        super().__init__()
        self.count = nn.Buffer(torch.zeros(()))
        self.steps = 0
        self.kept = Slotted([])

    def forward(self, x):
        self.count += 1
        self.steps += 1
        self.kept.calls.append(None)
        return (x * float(self.count) * self.steps * len(self.kept.calls)).sin()


def test_the_state_of_a_blocks_last_layer_is_put_back_for_the_repeat():
    def outcome(model):
        x = torch.ones(2, requires_grad=True)
        model(model(x)).sum().backward()
        return x.grad.tolist(), model[0].count.item(), model[0].steps, model[0].kept

    plain, model = nn.Sequential(Counting()), nn.Sequential(Counting())
    checkpoint_blocks(model, Counting)
    assert outcome(model) == outcome(plain)
