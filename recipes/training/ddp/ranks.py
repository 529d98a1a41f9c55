"""Start ranks on this machine, or join those that torchrun started. None outlives its launcher."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .pickling import dumps

__all__ = ["RankError", "check_device", "launch", "torchrun_group"]

T = TypeVar("T")


class RankError(Exception):
    """A rank failed. The message holds its traceback, and `__cause__` its exception if any."""


def check_device(device: str, local_ranks: int) -> None:
    if device not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}")
    if device == "cuda" and (found := torch.cuda.device_count()) < local_ranks:
        raise ValueError(f"NCCL needs a GPU for each of {local_ranks} ranks, and found {found}")


def _join(device: str, local_rank: int, timeout: float, **where: Any) -> None:
    if device == "cuda":
        torch.cuda.set_device(local_rank)
        where["device_id"] = torch.device("cuda", local_rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout), **where)


@contextlib.contextmanager
def torchrun_group(*, device: str = "cpu", timeout: float = 300) -> Iterator[None]:
    """Inside this `with` block, be in the process group that torchrun's variables describe.

    `device` is "cpu", for gloo, or "cuda", for NCCL. A collective call fails after `timeout`
    seconds. Raises ValueError without torchrun, or if there is no GPU for each rank.
    """
    if "LOCAL_RANK" not in os.environ:
        raise ValueError("LOCAL_RANK is not set: start this with torchrun, or use launch()")
    check_device(device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    def follow(launcher: int) -> None:  # torchrun cannot stop its ranks when it gets SIGKILL
        while os.getppid() == launcher:
            time.sleep(0.5)
        os._exit(1)

    if dist.is_torchelastic_launched():
        threading.Thread(target=follow, args=[os.getppid()], daemon=True).start()
    faulthandler.enable(2)  # standard error
    _join(device, int(os.environ["LOCAL_RANK"]), timeout)
    yield
    # Not after an error: the other ranks may never come.
    dist.barrier()
    dist.destroy_process_group()


@dataclass(frozen=True)
class _Job:
    call: bytes
    ranks: int
    device: str
    timeout: float
    folder: Path


def _portable(error: BaseException) -> BaseException | None:
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return None
    return copy


def _rank_main(job: _Job, rank: int, pipe: Connection) -> None:
    def follow() -> None:
        launcher = multiprocessing.parent_process()
        assert launcher, "a rank is a child process"
        launcher.join()
        shutil.rmtree(job.folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the launcher's to handle
    faulthandler.enable((job.folder / f"crash-{rank}").open("w"))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(job.ranks))
    if job.ranks > 1:  # as torchrun does
        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))
    try:
        meeting = f"file://{job.folder}/meeting"
        _join(job.device, rank, job.timeout, init_method=meeting, rank=rank, world_size=job.ranks)
        function, arguments = pickle.loads(job.call)
        report = pickle.dumps((None, function(*arguments)))
    except BaseException as error:
        report = pickle.dumps((traceback.format_exc(), _portable(error)))
    sys.stdout.flush()
    pipe.send_bytes(report)
    # A rank that left now would break the others' connections, and their errors would hide its own.
    threading.Event().wait()


def _check_alive(processes: list[BaseProcess], folder: Path, patience: float) -> None:
    ended = wait([process.sentinel for process in processes], patience)
    for rank, process in enumerate(processes):
        if process.sentinel in ended:
            process.join()
            code, crash = process.exitcode or 0, folder / f"crash-{rank}"
            names = {-member.value: member.name for member in signal.Signals}
            how = f"was killed by {names.get(code, -code)}" if code < 0 else f"exited with {code}"
            stack = crash.read_text() if crash.exists() else ""
            raise RankError(f"rank {rank} {how}\n{stack}".strip())


def _collect(processes: list[BaseProcess], pipes: list[Connection], folder: Path) -> list[Any]:
    results: dict[int, Any] = {}
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
        ready = wait(waiting, 0.2)
        _check_alive(processes, folder, 0)
        for rank, pipe in enumerate(pipes):
            if pipe not in ready:
                continue
            try:
                failure, results[rank] = pickle.loads(pipe.recv_bytes())
            except (EOFError, OSError):
                _check_alive(processes, folder, 10)
                raise
            if failure:
                _check_alive(processes, folder, 0.5)  # a dead peer is the likelier cause
                raise RankError(f"rank {rank} failed:\n{failure.rstrip()}") from results[rank]
    return [results[rank] for rank in range(len(pipes))]


def launch(
    function: Callable[..., T],
    *arguments: object,
    ranks: int = 2,
    device: str = "cpu",
    timeout: float = 300,
) -> list[T]:
    """Call `function(*arguments)` in each of `ranks` new processes, and return what each returns.

    The ranks meet through a file and talk over loopback. The first to fail stops them all, and
    raises RankError here. `function` may be defined in a notebook. `device` and `timeout` are as
    for `torchrun_group`. Raises ValueError for fewer than one rank, or if there is no GPU for each.
    """
    if ranks < 1:
        raise ValueError(f"ranks must be positive, not {ranks}")
    check_device(device, ranks)
    # The server imports torch once and never uses it, so its forks are quick and safe.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    processes: list[BaseProcess] = []
    pipes = []
    with tempfile.TemporaryDirectory() as folder:
        job = _Job(dumps((function, arguments)), ranks, device, timeout, Path(folder))
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe(duplex=False)
                pipes.append(ours)
                with theirs:
                    process = context.Process(target=_rank_main, args=(job, rank, theirs))
                    process.start()
                processes.append(process)
            return _collect(processes, pipes, job.folder)
        finally:
            for started in processes:
                started.kill()
            for started in processes:
                started.join()
            for pipe in pipes:
                pipe.close()
