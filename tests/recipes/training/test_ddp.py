import copy
import ctypes
import os
import pickle
import random
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DistributedSampler, TensorDataset

from torchbook.recipes.training.ddp import (
    CheckpointError,
    DataError,
    RankError,
    Settings,
    evaluate,
    launch,
    read_table,
    train,
    train_on_table,
)
from torchbook.recipes.training.ddp.training import _device


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(count, 6, generator=generator, dtype=torch.float64)
    return TensorDataset(features, features[:, :3].argmax(1))


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, 3)).double()


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("".join(f"{','.join(map(str, x.tolist()))},{y}\n" for x, y in samples(90)))
    return path


@pytest.fixture
def settings(tmp_path):
    return Settings(checkpoint=tmp_path / "run.pt", epochs=3, batch_size=4, save_every=4)


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def one_process(model, data, settings, ranks):
    """The same steps without torch.distributed: each on the ranks' batches put together."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr)
    for epoch in range(settings.epochs):
        shards = [DistributedSampler(data, ranks, r, seed=settings.seed) for r in range(ranks)]
        for shard in shards:
            shard.set_epoch(epoch)
        order = torch.tensor([list(shard) for shard in shards])
        for batch in order.split(settings.batch_size * settings.accumulate, dim=1):
            x, y = data[batch.flatten()]
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model


@pytest.mark.parametrize("seed", range(4))
def test_ranks_learn_what_one_process_learns(seed, settings):
    rng, ranks = random.Random(seed), 1 + seed % 3
    settings = replace(settings, batch_size=rng.randint(2, 5), accumulate=1 + seed, seed=seed)
    data, held_out = samples(rng.randint(20, 40)), samples(rng.randint(5, 11), seed=1)
    expected = one_process(network(), data, settings, ranks)
    x, y = held_out[:]
    for result in launch(train, network(), data, held_out, settings, ranks=ranks):
        torch.testing.assert_close(result.weights, dict(expected.state_dict()))
        last = result.history[-1]
        assert (last.number, last.samples) == (3, len(y))
        assert last.loss == pytest.approx(F.cross_entropy(expected(x), y).item())
        assert last.accuracy == (expected(x).argmax(1) == y).sum().item() / len(y)


def test_evaluation_with_fewer_samples_than_ranks():
    x, y = samples(2)[:]
    for loss, _, count in launch(evaluate, network(), samples(2), 8, ranks=3):
        assert count == 2
        assert loss == pytest.approx(F.cross_entropy(network()(x), y).item())


def train_until(last_step, settings):
    def kill(step):
        if step == last_step and dist.get_rank() == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    model = network(nn.BatchNorm1d(16), nn.Dropout(0.3))
    return train(model, samples(72), samples(10, seed=1), settings, on_step=kill)


@pytest.mark.parametrize(("ranks", "killed_at", "saved_at"), [(2, 9, 9), (3, 11, 8)])
def test_a_killed_run_resumes_to_the_same_bits(ranks, killed_at, saved_at, settings, tmp_path):
    other = replace(settings, checkpoint=tmp_path / "unbroken.pt")
    unbroken = launch(train_until, None, other, ranks=ranks)[0]
    with pytest.raises(RankError, match="rank 0 was killed by SIGKILL"):
        launch(train_until, killed_at, settings, ranks=ranks)
    resumed = launch(train_until, None, settings, ranks=ranks)[0]
    assert resumed.first_step == saved_at
    assert same(resumed.weights, unbroken.weights)
    assert resumed.history == unbroken.history
    batches = settings.epochs * 72 // (settings.batch_size * ranks)
    assert unbroken.weights["1.num_batches_tracked"] == batches, "the warm-up pass is not counted"
    ours, theirs = (torch.load(one.checkpoint, weights_only=True) for one in (settings, other))
    assert same(ours["model"], unbroken.weights)
    # A gradient's last bit shows in the moments long before it reaches the weights.
    moments = [saved["optimizer"]["state"] for saved in (ours, theirs)]
    torch.testing.assert_close(*moments, rtol=0, atol=0)


def on_own_disk(table, settings, disks):
    return train_on_table(table, replace(settings, checkpoint=disks[dist.get_rank()] / "run.pt"))


def test_nodes_need_no_shared_disk_and_may_swap(table, settings, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    unbroken = launch(train_on_table, table, settings)[0]
    launch(on_own_disk, table, replace(settings, epochs=1), [a, b])
    assert not b.exists()
    assert launch(on_own_disk, table, replace(settings, epochs=2), [b, a])[0].first_step == 9
    for resumed in launch(on_own_disk, table, settings, [a, b]):
        assert resumed.first_step == 18, "the newer of the two files"
        assert same(resumed.weights, unbroken.weights)


def killed_while_saving(table, settings):
    def half_written(descriptor):
        os.ftruncate(descriptor, 100)
        os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = half_written
    train_on_table(table, settings)


def test_a_kill_while_saving_keeps_the_last_checkpoint(table, settings):
    launch(train_on_table, table, replace(settings, epochs=1), ranks=1)
    before = settings.checkpoint.read_bytes()
    with pytest.raises(RankError, match="SIGKILL"):
        launch(killed_while_saving, table, settings, ranks=1)
    assert settings.checkpoint.read_bytes() == before
    assert launch(train_on_table, table, settings, ranks=1)[0].first_step == 18
    assert sorted(path.name for path in table.parent.iterdir()) == ["run.pt", "table.csv"]


def refusals(table, attempts):
    messages = []
    for attempt in attempts:
        with pytest.raises(CheckpointError) as caught:
            train_on_table(table, attempt)
        messages.append(str(caught.value))
    return messages


def test_a_bad_checkpoint_is_named_and_left_alone(table, settings, tmp_path):
    launch(train_on_table, table, replace(settings, epochs=1))
    good, state = settings.checkpoint.read_bytes(), torch.load(settings.checkpoint)
    flipped = bytearray(good)
    flipped[good.index(state["model"]["layers.0.weight"].numpy().tobytes())] ^= 1
    cases = [
        (b"", "damaged"),
        (good[: len(good) // 2], "damaged"),
        (bytes(flipped), "damaged"),
        (state | {"code": Path("needs unpickling")}, "damaged or not a checkpoint"),
        (state["model"], "not a checkpoint of this script"),
        (state | {"format": 2}, "has format 2"),
        (state | {"step": None}, "no usable step"),
        (state | {"run": state["run"] | {"ranks": 8}}, "ranks 8 (not 2)"),
        (state | {"run": state["run"] | {"data": "other"}}, "data other"),
        (state | {"model": network().state_dict()}, "does not fit the model"),
    ]
    paths = [tmp_path / f"{number}.pt" for number in range(len(cases))]
    for path, (content, _) in zip(paths, cases, strict=True):
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    before = [path.read_bytes() for path in paths]
    for messages in launch(refusals, table, [replace(settings, checkpoint=p) for p in paths]):
        for message, path, (_, expected) in zip(messages, paths, cases, strict=True):
            assert expected in message and str(path) in message
    assert [path.read_bytes() for path in paths] == before


def train_while_another_run_does(table, settings):
    """The other run starts inside a step of this one, and names the file through a link."""
    other = replace(settings, checkpoint=table.with_name("link.pt"))
    messages = []

    def intrude(step):
        messages.extend(refusals(table, [other] if step in (1, 5) else []))

    return train_on_table(table, settings, on_step=intrude).last_step, messages


def test_a_second_run_on_one_checkpoint_is_refused_on_every_rank(table, settings):
    table.with_name("link.pt").symlink_to(settings.checkpoint)
    for steps, messages in launch(train_while_another_run_does, table, replace(settings, epochs=1)):
        assert steps == 9 and len(messages) == 2
        assert all("another run is using" in message for message in messages)


def train_with_no_backend_named(settings):
    dist.destroy_process_group()
    meeting = f"file://{settings.checkpoint.parent}/meeting"
    dist.init_process_group(init_method=meeting, rank=0, world_size=1)
    result = train(model := network(), samples(8), samples(4), settings)
    return result.weights, model[0].weight.device.type


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_group_with_no_backend_named_trains_on_the_gpu(settings):
    ((weights, device),) = launch(train_with_no_backend_named, settings, ranks=1)
    assert device == "cuda"
    expected = one_process(network(), samples(8), settings, 1)
    torch.testing.assert_close(weights, dict(expected.state_dict()))


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("gloo", "cpu"),
        ("nccl", "cuda:3"),
        ("cpu:gloo,cuda:nccl", "cuda:3"),
        ("undefined", "cuda:3"),
    ],
)
def test_the_device_follows_the_backend_on_a_machine_with_gpus(backend, device, monkeypatch):
    """Torch's own reading of the backend, with the machine's four GPUs played by stubs."""
    chosen = [0]
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda *_: torch.device("cuda"))
    monkeypatch.setattr(dist, "get_backend_config", lambda: str(dist.BackendConfig(backend)))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen[-1])
    assert _device() == torch.device(device)


def seeded_by_rank(table, settings):
    train_on_table(table, replace(settings, seed=dist.get_rank()))


def test_ranks_that_disagree_stop(table, settings):
    with pytest.raises(RankError, match=r"rank 1 has seed 1 \(not 0\)"):
        launch(seeded_by_rank, table, settings)


def test_diverged_weights_are_not_saved(table, settings):
    with pytest.raises(RankError, match="NaN"):
        launch(train_on_table, table, replace(settings, lr=1e30), ranks=1)
    assert not settings.checkpoint.exists()


def fail(how, folder):
    (folder / str(os.getpid())).touch()
    dist.barrier()
    if dist.get_rank() == 1:
        (folder / "time").write_text(str(time.time()))
        if how == "crash":
            ctypes.string_at(0)
        if how == "exit":
            os._exit(0)
        raise ZeroDivisionError
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1))
    time.sleep(600)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r"(?s)rank 1 failed.*in fail.*ZeroDivisionError"),
        ("crash", r"(?s)rank 1 was killed by SIGSEGV.*in fail"),
        ("exit", "rank 1 exited with 0"),
    ],
)
def test_a_dying_rank_ends_the_run(how, message, tmp_path):
    with pytest.raises(RankError, match=message):
        launch(fail, how, tmp_path, ranks=3)
    assert time.time() - float((tmp_path / "time").read_text()) < 30
    pids = [int(path.name) for path in tmp_path.glob("[0-9]*")]
    assert len(pids) == 3
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


NOTEBOOK = """
import torch
base = torch.tensor(10)
def factorial(n):
    return n * factorial(n - 1) if n else 1
def work(extra=2, *, scale=3):
    return [(base + factorial(torch.distributed.get_rank() + extra)).item() * scale for _ in "x"]
class Model: ...
"""


def test_a_notebook_s_functions_reach_the_ranks(monkeypatch):
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    exec(NOTEBOOK, vars(notebook))
    assert launch(notebook.work) == [[36], [48]]
    with pytest.raises(pickle.PicklingError, match="define Model inside the function"):
        launch(print, notebook.Model())


def listening_addresses():
    sockets = {str(fd.resolve()).rpartition("[")[2][:-1] for fd in Path("/proc/self/fd").iterdir()}
    tables = [path.read_text() for path in Path("/proc/self/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in sockets}


@pytest.mark.skipif(not Path("/proc/self/net/tcp").exists(), reason="needs Linux's /proc")
def test_ranks_listen_on_loopback_only():
    before = listening_addresses()
    for addresses in launch(listening_addresses):
        assert addresses and addresses <= {"0100007F", "00000000000000000000000001000000"}
    assert listening_addresses() == before


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param(
            1, marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
        ),
        pytest.param(
            2,
            marks=pytest.mark.skipif(
                torch.cuda.device_count() < 2, reason="needs a GPU for each of 2 ranks"
            ),
        ),
    ],
)
def test_nccl_learns_what_one_process_learns_across_a_resume(ranks, settings):
    expected = one_process(network(), samples(40), settings, ranks)
    for stage in (replace(settings, epochs=1), settings):
        arguments = network(), samples(40), samples(7), stage
        result = launch(train, *arguments, ranks=ranks, device="cuda")[0]
    assert result.first_step > 0
    torch.testing.assert_close(result.weights, dict(expected.state_dict()))


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="batch_size must be positive"):
        Settings(batch_size=0)
    with pytest.raises(ValueError, match="ranks must be positive"):
        launch(print, ranks=0)
    with pytest.raises(ValueError, match="a GPU for each of 999 ranks"):
        launch(print, ranks=999, device="cuda")


@pytest.mark.parametrize(
    "content",
    [
        b"1.5,2,0\n3,-4,1",
        b"A title\nLabel,a,b,\n0,1.5,2,\n1,3,-4,\n",
        b"\xef\xbb\xbf1.5,2,0\r\n\r\n,,\r\n3,-4,1.0\r\n",
        b'gr\xf6\xdfe;b;label\n"1.5";2;0\n3; -4;1\n',
        b"A title,,\nlabel,a,b\n,cm,cm\n0,1.5,2\n1,3,-4",
        b"# label,a,b\n0,1.5,2\n1,3,-4",
        b"label,0,1\n0,1.5,2\n1,3,-4",
        "1.5\t2\t0\n3\t-4\t1\n".encode("utf-16"),
    ],
)
def test_reads_tables_as_people_save_them(content, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    features, labels = read_table(tmp_path / "t.csv")
    assert (features.tolist(), labels.tolist()) == ([[1.5, 2], [3, -4]], [0, 1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no samples"),
        ("a,b,label\n1,0,\n2,1,", "the column 'label' has no values"),
        ("1,,0\n1,2,1", "line 1, column 2"),
        ("1,2,0\n\n1,nan,1", "line 3, column 2: 'nan'"),
        ("1;2;0\n1,5;2;1", "line 2, column 1: '1,5'"),
        ("950;2;0\n1.648;2;1", "line 2: '1.648' could also be 1648"),
        ("1,2,0\n1,1", "line 2 has 2 values, and line 1 has 3"),
        ("1,2,0\n1,2,0.5", "line 2, column 3: 0.5 is not a class"),
        ("1,2,-1\n1,2,0", "line 1, column 3: -1 is not a class"),
        ("0,1,2\n1.5,2.0,0\n3.0,4.0,1", "line 1: 0,1,2 could be a sample, or the header"),
        ("A title\n0,1\n5,0\n6,1", "line 2: 0,1 could be a sample"),
        ("0,1,2,3\n5,5,5,3\n6,6,6,1", "line 1: 0,1,2,3 could be a sample"),
        ('"label","a"\n"1",0,1\n"2",1,0', "line 1 has 2 names for 3 columns.*R's row names"),
        ("a,b,y\n1,5,5,0\n2,6,6,1", "line 1 has 3 names for 4 columns"),
        ("a,b,c,label\n5,5,0\n6,6,1", "the column 'label' has no values"),
        ("class,target,a\n0,1,0\n1,0,1", "'class' and 'target' could each be the class"),
        (",0,1,2,3\n0,5.0,5,5,0\n1,6.0,6,6,1", "remove it if an index"),
        ("Unnamed: 0,a,label\n0,5,0\n1,6,1", "remove it if an index"),
        (",a,label\n0,5,0\n1,6,1", "remove it if an index"),
    ],
)
def test_a_bad_table_names_the_place(content, message, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(DataError, match=message):
        read_table(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("0,1,2,3\n5,5,5,0\n6,6,6,1", [0, 1]),
        ("0,1,2,3\n" + "".join(f"5.0,5,5,{label}\n" for label in range(4)), [0, 1, 2, 3]),
        ("a,b,y\n0,1,2\n5,5,0\n6,6,1", [2, 0, 1]),
    ],
)
def test_a_row_that_counts_up_is_read_as_the_others_show_it_to_be(content, labels, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    assert read_table(tmp_path / "t.csv")[1].tolist() == labels


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("1.648;2;0\n1.5;2;1", [0, 1]),
        ("0,1,label\n5,5,0\n6,6,1", [0, 1]),
        ("x,class\nlabel,a,b\n0,5,1\n1,6,0", [0, 1]),
    ],
)
def test_one_telling_cell_settles_how_a_table_is_read(content, labels, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    assert read_table(tmp_path / "t.csv")[1].tolist() == labels


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label;a\n0;2\n1;1.648", "could also be 1648"),
        ("0,1,2,3\n5.5,5,5,0\n6,6,6,3", "could be a sample"),
    ],
)
def test_a_doubt_in_the_last_row_is_not_passed_over(content, message, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(DataError, match=message):
        read_table(tmp_path / "t.csv")
