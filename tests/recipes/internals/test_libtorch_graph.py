import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor, nn

from torchbook.recipes.internals.libtorch_graph import (
    STAGES,
    LibtorchError,
    build,
    building,
    cpp_forward,
    cpp_nodes,
)
from torchbook.recipes.internals.libtorch_graph.building import run_command

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.* is (deprecated|not supported)"),
]


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(3, 3), nn.Dropout(0.9)

    def forward(self, x: Tensor, count: int):
        for _ in range(count):
            x = self.linear(x).sin() if x.sum() > 0 else self.drop(x).cos()
        return x


class Containers(nn.Module):
    def forward(
        self,
        parts: list[Tensor],
        named: dict[str, list[int]],
        pair: tuple[list[float], bool],
        gain: float,
        bias: list[Tensor] | None = None,
    ):
        total = torch.cat(parts) * gain
        if bias is not None:
            total = total + bias[0]
        return {"total": [total]}, named["a"], pair[0], [pair[1]]


def saved(module, folder):
    file = folder / "my 模型.pt"
    torch.jit.save(torch.jit.script(module), file)
    return file


def python_nodes(block, depth=0, branch=0):
    for node in block.nodes():
        yield depth, branch, node.kind(), tuple(node.inputs()), tuple(node.outputs())
        for index, inner in enumerate(node.blocks()):
            yield from python_nodes(inner, depth + 1, index)


def wiring(rows):
    """The rows with each value numbered in order of appearance, since names may differ."""
    numbers = {}
    return [
        (*row[:3], *([numbers.setdefault(v, len(numbers)) for v in values] for values in row[3:]))
        for row in rows
    ]


@pytest.mark.parametrize("stage", STAGES)
def test_nodes_blocks_and_wiring_are_pythons(stage, tmp_path):
    file = saved(Nested(), tmp_path)
    loaded = torch.jit.load(file).eval()
    frozen = torch._C._freeze_module(loaded._c).forward  # torch.jit.freeze also removes dropout
    graph = {"plain": loaded.graph, "inlined": loaded.inlined_graph, "frozen": frozen.graph}[stage]
    ours = [(n.depth, n.branch, n.kind, n.inputs, n.outputs) for n in cpp_nodes(file, stage)]
    assert wiring(ours) == wiring(python_nodes(graph))
    assert (2, 1, "aten::cos") in [row[:3] for row in ours]


@pytest.mark.parametrize("seed", range(2))
def test_matches_the_eager_model_in_eval_mode_on_a_strided_input(seed, tmp_path):
    torch.manual_seed(seed)
    model, x = Nested(), (torch.rand(3, 8) * (-1) ** seed).T[1::2].requires_grad_()
    result = cpp_forward(saved(model, tmp_path), x, 3)
    torch.testing.assert_close(result, model.eval()(x, 3))


@pytest.mark.parametrize("bias", [(), ([torch.ones(1)],)])
def test_containers_go_in_and_come_out(bias, tmp_path):
    arguments = [torch.ones(2), torch.zeros(1)], {"a": [1, -(2**40)]}, ([0.5], True), 3, *bias
    result = cpp_forward(saved(Containers(), tmp_path), *arguments)
    torch.testing.assert_close(result, Containers()(*arguments))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(3),), "missing value for argument 'count'"),
        ((torch.ones(3), "2"), "expects int, and got str"),
        ((torch.ones(4), 1), "shapes cannot be multiplied"),
    ],
)
def test_wrong_arguments_are_named(arguments, message, tmp_path):
    with pytest.raises(LibtorchError, match=message):
        cpp_forward(saved(Nested(), tmp_path), *arguments)


def test_a_model_that_does_not_end_is_stopped(tmp_path):
    with pytest.raises(LibtorchError, match="stopped after 1 s"):
        cpp_forward(saved(Nested(), tmp_path), torch.ones(3), 10**12, timeout=1)


def test_wrong_files_are_named(tmp_path):
    file = saved(Nested(), tmp_path)
    with pytest.raises(ValueError, match="stage must be one of"):
        cpp_nodes(file, "fused")
    with pytest.raises(FileNotFoundError, match="is not a file"):
        cpp_nodes(tmp_path / "absent.pt")
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(LibtorchError, match="failed reading zip archive"):
        cpp_nodes(file)
    torch.save({"weight": torch.ones(1)}, file)
    with pytest.raises(LibtorchError, match=r"(?s)constants\.pkl.*torch\.jit\.save"):
        cpp_nodes(file)


def test_the_cache_follows_source_flags_compiler_and_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "my 缓存"))
    compiler, calls, source = tmp_path / "cxx", tmp_path / "cxx.calls", tmp_path / "tiny.cpp"
    script = '#!/bin/sh\n[ "$1" = --version ] && exec echo {}\necho >> "$0.calls"\nexec g++ "$@"\n'
    compiler.write_text(script.format(1))
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))

    def status_and_builds(value):
        status = subprocess.run([build(source, flags=[f"-DVALUE={value}"])]).returncode
        return status, len(calls.read_text())

    source.write_text("int main() { return VALUE; }")
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(status_and_builds, [3, 3, 3])) == [(3, 1)] * 3
    assert status_and_builds(4) == (4, 2)
    source.write_text("int main() { return VALUE + 1; }")
    assert status_and_builds(4) == (5, 3)
    compiler.write_text(script.format(2))
    assert status_and_builds(4) == (5, 4)
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert status_and_builds(4) == status_and_builds(4) == (5, 5)


def test_a_failed_build_says_why_and_keeps_no_program(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    (tmp_path / "bad.cpp").write_text("int main() { return undeclared; }")
    with pytest.raises(LibtorchError, match="undeclared"):
        build(tmp_path / "bad.cpp")
    assert not list((tmp_path / "cache").rglob("bad"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(LibtorchError, match="no-such-compiler is not a program"):
        build(tmp_path / "bad.cpp")


def test_a_crash_is_told_from_a_failure():
    with pytest.raises(LibtorchError, match=r"sh crashed \(Killed\): last words"):
        run_command(["sh", "-c", "echo last words >&2; kill -9 $$"], 60)
    with pytest.raises(LibtorchError, match="sh failed"):
        run_command(["sh", "-c", "exit 9"], 60)


def test_windows_is_pointed_to_wsl(monkeypatch):
    monkeypatch.setattr(building, "os", SimpleNamespace(name="nt", environ={}))
    with pytest.raises(LibtorchError, match="WSL"):
        build()


@pytest.mark.parametrize("place", ["prefix", "base_prefix"])
def test_headers_are_found_where_conda_moves_them(tmp_path, monkeypatch, place):
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "torch/__init__.py"))
    for name in ("prefix", "base_prefix"):
        monkeypatch.setattr(sys, name, str(tmp_path / name))
    with pytest.raises(LibtorchError, match="no C"):
        building.torch_flags()
    (tmp_path / place / "include/torch").mkdir(parents=True)
    (tmp_path / place / "include/torch/script.h").touch()
    assert f"-I{tmp_path / place / 'include'}" in building.torch_flags()


def test_a_source_that_changes_while_it_is_compiled_is_not_cached(tmp_path, monkeypatch):
    compiler, source = tmp_path / "my compiler", tmp_path / "tiny.cpp"
    compiler.write_text('#!/bin/sh\n[ "$1" = --version ] || echo >> "$1"\n')
    compiler.chmod(0o755)
    source.touch()
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(LibtorchError, match="changed while it was compiled"):
        build(source)


def test_another_failure_gets_no_hint_about_torch_save(tmp_path, monkeypatch):
    (tmp_path / "model.pt").touch()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(LibtorchError, match=r"or set CXX$"):
        cpp_nodes(tmp_path / "model.pt")
