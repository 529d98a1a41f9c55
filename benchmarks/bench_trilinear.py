"""trilinear against eager PyTorch, torch.compile and the speed of memory: float32, on the CPU."""

import ctypes
import json
import mmap
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from benchmarks.measure import Target, median_seconds
from torchbook.recipes.internals.trilinear import trilinear_interpolate, trilinear_reference

SIZES = [(65536, 256), (262144, 16)]
PREFETCHES = [0, 1024, 8192]
PLAIN = "a plain pass"
PASSES = ["forward", "forward and backward"]
Interpolate = Callable[[Tensor, Tensor], Tensor]


def _without_huge_pages(function: Callable[[], object]) -> None:
    with mock.patch.dict(os.environ, TRILINEAR_HUGE_PAGES="0"):
        function()


def _in_small_pages(tensor: Tensor) -> Tensor:
    """A copy in memory that torch has not advised, as every input is by default."""
    memory = mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


def passes_of(
    count: int, features: int, device: str = "cpu", *, small_pages: bool = False
) -> tuple[Tensor, dict[str, Callable[[Interpolate], Tensor]]]:
    torch.manual_seed(0)
    with torch.device(device):
        feats, points = torch.randn(count, 8, features), torch.rand(count, 3) * 2 - 1
        feats = _in_small_pages(feats) if small_pages else feats
        leaf, grad = feats.detach().requires_grad_(), torch.randn(count, features)

    def forward(function: Interpolate) -> Tensor:
        return function(feats, points)

    def both(function: Interpolate) -> Tensor:
        return torch.autograd.grad(function(leaf, points), leaf, grad)[0]

    return feats, dict(zip(PASSES, [forward, both], strict=True))


def _plain_pass(feats: Tensor, ahead: int) -> Callable[[], Tensor]:
    """plain_pass.cpp, built for this very processor. Like the kernel, it writes a fresh output."""
    source, (count, _, features) = Path(__file__).with_name("plain_pass.cpp"), feats.shape
    flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", f"-DAHEAD={ahead}"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["c++", *flags, source, "-o", f"{folder}/plain.so"], check=True)
        function = ctypes.CDLL(f"{folder}/plain.so").plain_pass
    function.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 2 + [ctypes.c_int]
    points = torch.rand(count, 3)

    def one_pass() -> Tensor:
        out, sizes = torch.empty(count, features), (count, features // 16, torch.get_num_threads())
        function(feats.data_ptr(), points.data_ptr(), out.data_ptr(), *sizes)
        return out

    expected = feats.view(count, -1, 8, 16).sum(2).flatten(1) + points[:, :1]
    torch.testing.assert_close(one_pass(), expected)
    return one_pass


def _seconds(count: int, features: int, task: str) -> dict[str, dict[str, float]]:
    feats, passes = passes_of(count, features, small_pages=task == "small pages")
    everything = task == "everything"
    compiled = torch.compile(trilinear_reference, dynamic=False, fullgraph=True)
    seconds = {}
    for name, one_pass in passes.items():
        torch.testing.assert_close(one_pass(trilinear_interpolate), one_pass(compiled))
        ours = partial(one_pass, trilinear_interpolate)
        rivals: dict[str, Callable[[], object]] = {"trilinear": ours}
        rivals["torch.compile"] = partial(one_pass, compiled)
        if everything:
            rivals["trilinear without huge pages"] = partial(_without_huge_pages, ours)
        plain = {}
        if everything and name == "forward":
            rivals["one read of feats"] = feats.sum
            plain = {f"ahead {ahead}": _plain_pass(feats, ahead) for ahead in PREFETCHES}
        seconds[name] = median_seconds(rivals | plain, rounds=21)
        if plain:
            seconds[name][PLAIN] = min(map(seconds[name].pop, plain))
        if everything:
            eager = partial(one_pass, trilinear_reference)
            seconds[name] |= median_seconds({"eager": eager}, rounds=3)
    return seconds


def _in_new_process(task: str, count: int, features: int, **settings: str) -> str:
    command = [sys.executable, "-m", __spec__.name, task, str(count), str(features)]
    environment = {**os.environ, "THP_MEM_ALLOC_ENABLE": "0", **settings}
    return subprocess.check_output(command, env=environment, text=True)


def _extra_megabytes(count: int, features: int) -> float:
    """The peak of resident memory over forward and backward, less the inputs and the outputs."""

    def resident(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    passes_of(4096, features)[1]["forward and backward"](trilinear_interpolate)  # starts threads
    feats, passes = passes_of(count, features)
    Path("/proc/self/clear_refs").write_text("5")  # restarts this process's high-water mark
    before = resident("VmRSS")
    passes["forward and backward"](trilinear_interpolate)
    return (resident("VmHWM") - before - feats.nbytes - feats.nbytes // 8) / 1e6


def _with_fresh_outputs(count: int, features: int) -> Iterator[Target]:
    """Below 32 MB, malloc may reuse a freed output, which then costs nobody a page fault."""
    if count * features * 4 >= 32 << 20:
        return
    output = _in_new_process("everything", count, features, MALLOC_MMAP_THRESHOLD_="131072")
    times, where = json.loads(output)["forward"], f"{count, features} forward, fresh outputs:"
    for who, seconds in times.items():
        yield Target(f"{where} {who}", seconds * 1e3, "ms")
    for who in ("eager", "torch.compile"):
        yield Target(f"{where} speed-up over {who}", times[who] / times["trilinear"], "x")


def run() -> Iterator[Target]:
    for size in SIZES:
        # torch reads THP_MEM_ALLOC_ENABLE once, so each setting has a process of its own.
        default = json.loads(_in_new_process("everything", *size))
        huge = json.loads(_in_new_process("rivals", *size, THP_MEM_ALLOC_ENABLE="1"))
        outputs = json.loads(_in_new_process("small pages", *size, THP_MEM_ALLOC_ENABLE="1"))
        # No forward pass can beat one read of feats, which a larger goal would ask for.
        for name, over_eager, goal in zip(PASSES, [None, 15], [1, 2], strict=True):
            times, where = default[name], f"{size} {name}:"
            times |= {f"{who}, THP_MEM_ALLOC_ENABLE=1": value for who, value in huge[name].items()}
            for who, seconds in times.items():
                yield Target(f"{where} {who}", seconds * 1e3, "ms")
            goals = {"eager": over_eager, "torch.compile": goal}
            for who, at_least in goals.items():
                ratio = times[who] / times["trilinear"]
                yield Target(f"{where} speed-up over {who}", ratio, "x", at_least=at_least)
            for what, both in [("the outputs", outputs[name]), ("all tensors", huge[name])]:
                ratio = both["torch.compile"] / both["trilinear"]
                yield Target(f"{where} the same, huge pages for {what} of both", ratio, "x", 1)
            if name == "forward":
                over_limit = times["trilinear"] / times[PLAIN]
                yield Target(
                    f"{where} time over the fastest plain pass", over_limit, "x", at_most=1.1
                )
        if sys.platform == "linux":
            yield from _with_fresh_outputs(*size)
            extra = json.loads(_in_new_process("memory", *size))
            # Linux counts resident pages in batches, so the figure is good to about a megabyte.
            yield Target(f"{size} memory beyond outputs", extra, "MB", at_most=1)


if __name__ == "__main__":
    task, count, features = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    if task == "memory":
        print(_extra_megabytes(count, features))
    else:
        print(json.dumps(_seconds(count, features, task)))
