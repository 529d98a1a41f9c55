import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from torchbook.recipes.training.grad_accumulation import accumulate

LENGTHS = torch.tensor([7, 1, 0, 0, 3, 7, 2, 5])


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Tanh(), nn.Linear(4, 5)).double()
    labels = torch.randint(5, (8, 7)).masked_fill(torch.arange(7) >= LENGTHS[:, None], -100)
    return model, torch.randint(9, (8, 7)), labels


def whole(weight=None):
    model, x, y = problem()
    loss = F.cross_entropy(model(x).mT, y, weight)
    return loss.item(), torch.autograd.grad(loss, list(model.parameters()))


def in_parts(model, x, y, sizes, weight=None, **options):
    def losses(part):
        return F.cross_entropy(model(part[0]).mT, part[1], weight, reduction="none")

    def count(part):
        kept = part[1][part[1] != -100]
        return len(kept) if weight is None else weight[kept].sum()

    parts = zip(x.split(sizes), y.split(sizes), strict=True) if sizes else []
    return accumulate(model, parts, losses=losses, count=count, **options)


def assert_gradients(gradients, wanted):
    torch.testing.assert_close(list(gradients), list(wanted), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("sizes", [[8], [1] * 8, [2, 2, 4], [5, 3], [2, 0, 6]])
@pytest.mark.parametrize("weight", [None, torch.tensor([0.1, 3, 1, 0, 7]).double()])
def test_equals_the_whole_batch(sizes, weight):
    model, x, y = problem()
    loss, gradients = whole(weight)
    assert in_parts(model, x, y, sizes, weight) == pytest.approx(loss, rel=1e-12)
    assert_gradients((one.grad for one in model.parameters()), gradients)


def test_the_mean_of_means_would_not_pass():
    model, x, y = problem()
    for part, labels in zip(x.chunk(2), y.chunk(2), strict=True):
        (F.cross_entropy(model(part).mT, labels) / 2).backward()
    with pytest.raises(AssertionError):
        assert_gradients((one.grad for one in model.parameters()), whole()[1])


def test_a_scaler_scales_the_gradients_and_not_the_returned_loss():
    (model, x, y), (loss, gradients) = problem(), whole()
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    assert in_parts(model, x, y, [3, 5], scaler=scaler) == pytest.approx(loss)
    assert_gradients((one.grad / 8 for one in model.parameters()), gradients)


def test_half_precision_losses_are_summed_without_overflow():
    model = nn.Linear(1, 1)
    nn.init.constant_(model.bias, 100)
    parts = [torch.zeros(1000, 1)]
    assert accumulate(model, parts, losses=lambda x: model(x).half(), count=len) == 100


def test_batchnorm_is_warned_of_only_where_it_matters(recwarn):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(8, 2)
    accumulate(model, [x], losses=model, count=len)
    accumulate(model.eval(), x.chunk(2), losses=model, count=len)
    assert not recwarn
    with pytest.warns(UserWarning, match="BatchNorm .* see '1'"):
        accumulate(model.train(), x.chunk(2), losses=model, count=len)


def test_bad_input_is_refused():
    model, x, y = problem()
    with pytest.raises(ValueError, match=r"no micro-batch$"):
        in_parts(model, x, y, [])
    with pytest.raises(ValueError, match="add up to 0"):
        in_parts(model, x[2:4], y[2:4], [1, 1])
    with pytest.raises(ValueError, match="may be a mean"):
        accumulate(model, [x], losses=lambda part: model(part).mean(), count=len)


def on_each_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    where = {"init_method": f"file://{folder}/meeting", "rank": rank, "world_size": 2}
    dist.init_process_group("gloo", timeout=timedelta(seconds=120), **where)
    (model, x, y), (loss, gradients), exchanges = problem(), whole(), []
    x, y = (one.split([3, 5])[rank] for one in (x, y))

    def counted(group, bucket):
        exchanges.append(bucket.index())
        return allreduce_hook(group, bucket)

    model.register_buffer("shared", torch.zeros(1))  # DDP broadcasts it in a forward pass
    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped.register_comm_hook(None, counted)
    for sizes in [([3], [1, 2, 2]), ([2, 1], [5])]:
        model.zero_grad()
        assert in_parts(wrapped, x, y, sizes[rank]) == pytest.approx(loss, rel=1e-12)
        assert_gradients((one.grad for one in model.parameters()), gradients)
    assert exchanges == [0, 0]
    with pytest.raises(ValueError, match="on one of the ranks"):
        in_parts(wrapped, x, y, ([3], [])[rank])

    sharded = fully_shard(problem()[0], mesh=init_device_mesh("cpu", (2,)))
    assert in_parts(sharded, x, y, ([2, 1], [1, 4])[rank]) == pytest.approx(loss, rel=1e-12)
    assert_gradients((one.grad.full_tensor() for one in sharded.parameters()), gradients)
    with pytest.raises(ValueError, match="same number"):
        in_parts(sharded, x, y, ([3], [1, 4])[rank])
    single = fully_shard(nn.Linear(1, 2), mesh=init_device_mesh("cpu", (2,)))
    accumulate(single, [torch.full((1 + 2 * rank, 1), 4.0 * rank)], losses=single, count=len)
    assert single.weight.grad.full_tensor().tolist() == [[3], [3]]
    dist.barrier()
    (folder / f"done-{rank}").touch()
    dist.destroy_process_group()


def test_two_ranks_with_unequal_shares_equal_one_process(tmp_path):
    torch.multiprocessing.spawn(on_each_rank, (tmp_path,), nprocs=2)
    assert len(list(tmp_path.glob("done-*"))) == 2


def test_each_part_can_be_handed_to_another_backward():
    (model, x, y), (loss, gradients) = problem(), whole()

    def doubled(compute_loss, part):
        (2 * compute_loss(part)).backward()

    assert in_parts(model, x, y, [3, 5], backward=doubled) == pytest.approx(loss)
    assert_gradients((one.grad / 2 for one in model.parameters()), gradients)
    with pytest.raises(ValueError, match="its own scaling"):
        in_parts(model, x, y, [8], backward=doubled, scaler=torch.amp.GradScaler("cpu"))


def test_losses_without_a_gradient_are_refused():
    with pytest.raises(ValueError, match="with a gradient"):
        accumulate(nn.Identity(), [torch.ones(2)], losses=torch.square, count=len)
