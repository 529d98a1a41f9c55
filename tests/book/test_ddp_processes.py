"""The training script as people start it: from a shell, and under torchrun as two nodes."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from support import python
from torchbook.files import DATA
from torchbook.recipes.training import ddp

SCRIPT = ["-m", "torchbook.recipes.training.ddp", DATA / "digits.csv", "--device", "cpu"]
FOREVER = ["--epochs", 100_000]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)


class Runs:
    """Starts commands, and knows their descendants by a mark in the environment."""

    def __init__(self, folder):
        self.folder, self.started = folder, []

    def start(self, name, *words):
        (self.folder / name).mkdir(exist_ok=True)
        mark = {"DDP_TEST": str(self.folder), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with (self.folder / name / "log").open("w") as log:
            process = subprocess.Popen(
                list(map(str, words)),
                cwd=self.folder / name,
                env=os.environ | mark,
                stdout=log,
                stderr=log,
            )
        self.started.append(process)
        return process

    def log(self, name):
        return (self.folder / name / "log").read_text()

    def alive(self, *variables):
        wanted, found = {f"DDP_TEST={self.folder}", *variables}, []
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if wanted <= set(os.fsdecode((path / "environ").read_bytes()).split("\0")):
                    found.append(int(path.name))
        return found

    def wait_for_training(self, name, process):
        wait_until(lambda: "epoch " in self.log(name) or process.poll() is not None, 300)
        assert process.poll() is None, self.log(name)


@pytest.fixture
def runs(tmp_path):
    runs = Runs(tmp_path)
    yield runs
    for pid in runs.alive():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    for process in runs.started:
        process.wait()


@pytest.fixture
def private_network():
    """The words that run a command where loopback is the only interface.

    torchrun's store listens on every interface that there is.
    """
    if lacking := [name for name in ("unshare", "nsenter", "ip") if not shutil.which(name)]:
        pytest.skip(f"needs the program {lacking[0]}")
    with subprocess.Popen(
        ["unshare", "-rn", "sh", "-c", "ip link set lo up && echo ready && exec cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        if holder.stdout.readline() != b"ready\n":
            pytest.skip("needs permission to make a network namespace")
        yield ["nsenter", "-t", holder.pid, "-U", "-n", "--preserve-credentials"]


def test_two_torchrun_nodes_survive_a_crash_and_a_killed_launcher(runs, private_network, tmp_path):
    def start_nodes(names, port, *options):
        torchrun = [*private_network, sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
        return [
            runs.start(name, *torchrun, f"--node-rank={rank}", *SCRIPT, "--save-every=5", *options)
            for rank, name in enumerate(names)
        ]

    nodes = start_nodes("ab", 29500, *FOREVER)
    runs.wait_for_training("a", nodes[0])
    (victim,) = runs.alive("RANK=1")
    os.kill(victim, signal.SIGABRT)
    wait_until(lambda: not runs.alive(), 30)
    assert all(node.wait() != 0 for node in nodes)
    assert "Fatal Python error: Aborted" in runs.log("b") and "in train_on_table" in runs.log("b")
    assert not (tmp_path / "b/checkpoint.pt").exists(), "each node has a disk of its own"

    nodes = start_nodes("ba", 29501, *FOREVER)  # the node without the file is now rank 0
    runs.wait_for_training("b", nodes[0])
    assert "epoch 1:" not in runs.log("b"), "it resumed"
    nodes[1].kill()
    wait_until(lambda: not runs.alive(), 30)

    saved = torch.load(tmp_path / "b/checkpoint.pt")
    epochs = len(saved["history"]) + 1
    nodes = start_nodes("ab", 29502, "--epochs", epochs)
    assert [node.wait(300) for node in nodes] == [0, 0], runs.log("a") + runs.log("b")
    assert f"ran from step {saved['step']} " in runs.log("a")

    settings = ddp.Settings(checkpoint=tmp_path / "unbroken.pt", epochs=epochs)
    unbroken = ddp.launch(ddp.train_on_table, DATA / "digits.csv", settings)[0]
    resumed = torch.load(tmp_path / "a/checkpoint.pt")["model"]
    torch.testing.assert_close(dict(resumed), unbroken.weights, rtol=0, atol=0)


def test_a_killed_launcher_leaves_no_rank(runs):
    launcher = runs.start("a", sys.executable, *SCRIPT, "--ranks", 2, *FOREVER)
    runs.wait_for_training("a", launcher)
    assert len(runs.alive()) >= 3
    launcher.kill()
    wait_until(lambda: not runs.alive(), 30)


def test_a_foreign_checkpoint_is_one_line_and_is_kept(tmp_path):
    (tmp_path / "checkpoint.pt").write_text("notes")
    result = python(*SCRIPT, cwd=tmp_path)
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    assert "is damaged or not a checkpoint" in result.stderr.splitlines()[-1]
    assert (tmp_path / "checkpoint.pt").read_text() == "notes"


def test_fsdp_under_torchrun_resumes_after_a_killed_rank(runs, private_network, tmp_path):
    def start(port, steps):
        torchrun = [*private_network, sys.executable, "-m", "torch.distributed.run"]
        torchrun += ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        script = [
            "-m",
            "torchbook.recipes.training.fsdp",
            "saved",
            "--device=cpu",
            "--save-every=1",
        ]
        return runs.start("a", *torchrun, "--local-addr=127.0.0.1", *script, f"--steps={steps}")

    launcher, folder = start(29500, 100_000), tmp_path / "a/saved"
    wait_until(lambda: "step 2:" in runs.log("a") or launcher.poll() is not None, 300)
    (victim,) = runs.alive("RANK=1")
    wait_until(lambda: any(folder.glob(".scratch-*/mark")), 60)
    os.kill(victim, signal.SIGKILL)
    assert launcher.wait(60) != 0

    last = max(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))
    assert start(29501, last + 1).wait(300) == 0, runs.log("a")
    assert f"rank 1 began after step {last}; in MiB: weights 0.29," in runs.log("a")
    assert f"step {last + 1}: loss" in runs.log("a") and not any(folder.glob(".*"))


def test_a_checkpoints_name_need_not_fit_the_outputs_encoding(tmp_path):
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = python(*SCRIPT, "--epochs=1", "--checkpoint=模型.pt", cwd=tmp_path, env=env)
    assert result.returncode == 0 and r"\u6a21\u578b.pt" in result.stdout, result.stderr


AUDITED = """
import time, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard

def fsdp(model):
    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))

def train(wrap, rate=0.1, clears=True):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)  # drifts
    torch.manual_seed(dist.get_rank())
    for x in torch.randn(8, 4, 8):
        if clears:
            optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()  # stale
    return loss.item()

dist.init_process_group("gloo")
rank, ddp = dist.get_rank(), torch.nn.parallel.DistributedDataParallel
losses = [train(ddp), train(fsdp)]
open(f"clean-{rank}", "w").write(str(open("log").read().count("Finding")))
dist.barrier()
train(ddp, rate=0.1 + rank)
train(fsdp, clears=False)
dist.destroy_process_group()
if rank == 0:
    time.sleep(2)  # the other rank's exit status must not end this one
    open("saved", "w").write(str(losses))
"""


def test_an_audit_under_torchrun_gives_one_report_for_ddp_and_fsdp(runs, private_network, tmp_path):
    (tmp_path / "train.py").write_text(AUDITED)
    torchrun = [*private_network, sys.executable, "-m", "torch.distributed.run"]
    torchrun += ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    audit = ["-m", "torchbook", "audit", "--report", "report.json", tmp_path / "train.py"]
    assert runs.start("a", *torchrun, *audit).wait(300) == 1, runs.log("a")
    report, lines = json.loads((tmp_path / "a/report.json").read_bytes()), AUDITED.splitlines()
    found = {one["id"]: lines[one["line"] - 1].partition("# ")[2] for one in report["findings"]}
    assert found == {"ranks-drift-apart": "drifts", "gradients-never-cleared": "stale"}
    assert runs.log("a").count("Finding:") == 2 and runs.log("a").count("Audit:") == 1
    assert "A fault" not in runs.log("a") and (tmp_path / "a/saved").exists()
    assert [(tmp_path / f"a/clean-{rank}").read_text() for rank in (0, 1)] == ["0", "0"]
