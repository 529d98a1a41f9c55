"""Building trilinear as its users do: from a copy, by pip, in a crowd, and without the tools."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from support import python, torchbook
from torchbook.recipes.internals.trilinear import BuildError, load_kernels
from torchbook.recipes.internals.trilinear.cache import cached_library, library_name
from torchbook.recipes.internals.trilinear.toolchain import find_toolchain

USE = """
import torch, trilinear
result = trilinear.trilinear_interpolate(torch.arange(8.0).view(1, 8, 1), torch.zeros(1, 3))
assert result.item() == 3.5
print(trilinear.load_kernels().library)
"""


def environment(**settings):
    return os.environ | {name: str(value) for name, value in settings.items()}


def output_of(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline, f"{path.name} never appeared"
        time.sleep(0.05)


@pytest.fixture
def copy(tmp_path):
    output_of(torchbook("copy", "trilinear", tmp_path / "我的 project"))
    return tmp_path / "我的 project"


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "缓存 folder"))
    return tmp_path / "缓存 folder"


def pip_install(copy, *options, **settings):
    target = copy.parent / "安装 here"
    words = ["install", "--no-deps", "--no-cache-dir", "--target", target, *options, "."]
    return target, python("-m", "pip", *words, cwd=copy / "trilinear", env=environment(**settings))


def test_isolated_pip_install_needs_no_compiler_afterwards_and_loads_beside_copies(copy, tmp_path):
    target, result = pip_install(copy)
    output_of(result)
    both = f"""{USE}
import sys, warnings
warnings.simplefilter("error")
installed = trilinear
for name in [name for name in sys.modules if name.partition(".")[0] == "trilinear"]:
    del sys.modules[name]
sys.path.insert(0, {str(copy)!r})
{USE}
assert trilinear.__file__ != installed.__file__
from torchbook.recipes.internals.trilinear import load_kernels
assert load_kernels().namespace == installed.load_kernels().namespace
"""
    result = python("-c", both, cwd=tmp_path, env=environment(PYTHONPATH=target, PATH=""))
    libraries = {Path(line).parent for line in output_of(result).splitlines()}
    assert libraries == {target / "trilinear" / "prebuilt"}
    assert "Overriding" not in result.stderr


def test_a_binary_that_pip_built_for_another_torch_is_not_loaded(copy, tmp_path):
    target, result = pip_install(copy, "--no-build-isolation")
    output_of(result)
    built = target / "trilinear" / "prebuilt" / library_name("cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "__version__", "2.11.99")
        built.rename(built.with_name(library_name("cpu")))
    result = python("-c", USE, cwd=tmp_path, env=environment(PYTHONPATH=target))
    assert Path(output_of(result)) == load_kernels().library, "a stamped copy reuses the book's"
    assert "built for another torch" in result.stderr


def test_pip_install_without_a_compiler_fails_and_says_so(copy):
    target, result = pip_install(copy, "--no-build-isolation", CXX="no-such-compiler")
    assert result.returncode != 0
    assert "trilinear needs a C++ compiler" in result.stderr
    assert not (target / "trilinear").exists()


def test_an_edited_copy_survives_a_killed_build_and_a_race_and_runs_beside_the_book(copy, tmp_path):
    """One story, because each cold build costs seconds."""
    cell = copy / "trilinear" / "csrc" / "cell.h"
    cell.write_text(cell.read_text().replace("return share[0][", "return 2 * share[0]["))
    calls, stall, cache = tmp_path / "calls", tmp_path / "stall", tmp_path / "缓存 folder"
    compiler = script(
        tmp_path / "my tools" / "c++",
        f"""[ "$1" = --version ] && exec c++ --version
[ -e '{stall}' ] && echo half > library.so && touch '{stall}ed' && exec sleep 300
echo compiled >> '{calls}'; exec c++ "$@" """,
    )
    options = {"cwd": copy, "env": environment(CXX=compiler, TORCH_EXTENSIONS_DIR=cache)}
    first_use = """
import json, os, sys, torch, trilinear
inputs = torch.ones(1, 8, 1), torch.zeros(1, 3)
edited = trilinear.trilinear_interpolate(*inputs).item()
os.environ.clear()
os.environ.update(json.loads(sys.stdin.read()))
from torchbook.recipes.internals.trilinear import trilinear_interpolate as books
print(edited, books(*inputs).item(), trilinear.trilinear_interpolate(*inputs).item())
"""
    stall.touch()
    victim = subprocess.Popen([sys.executable, "-c", USE], start_new_session=True, **options)
    try:
        wait_for(tmp_path / "stalled")
        stall.unlink()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", first_use]
        racers = [subprocess.Popen(command, **pipes, **options) for _ in range(2)]
        victim.kill()  # its compiler lives on, and must not hold the lock
        answers = [racer.communicate(json.dumps(dict(os.environ)), 200)[0] for racer in racers]
    finally:
        os.killpg(victim.pid, signal.SIGKILL)
        victim.wait()
    assert answers == ["2.0 1.0 2.0\n"] * 2
    assert calls.read_text() == "compiled\n"
    assert sorted(path.suffix or path.name for path in cache.glob("*/*/*")) == [".so", "lock"]


def test_the_cache_is_keyed_on_torch_the_compiler_and_its_flags(empty_cache, tmp_path, monkeypatch):
    compiler = script(tmp_path / "c++", '[ "$1" = --version ] && echo "$RELEASE" || : > library.so')
    monkeypatch.setenv("CXX", str(compiler))
    paths = [cached_library("cpu"), cached_library("cpu")]
    for name, value in [("RELEASE", "2"), ("CXX", f"{compiler} -g")]:
        monkeypatch.setenv(name, value)
        paths.append(cached_library("cpu"))
    monkeypatch.setattr(torch, "__version__", "2.11.99")
    paths.append(cached_library("cpu"))
    assert paths[0] == paths[1]
    assert len(set(paths)) == 4


def test_the_compilers_path_may_have_a_space(empty_cache, tmp_path, monkeypatch):
    compiler = script(tmp_path / "my c++", '[ "$1" = --version ] || echo built > library.so')
    monkeypatch.setenv("CXX", str(compiler))
    assert cached_library("cpu").read_text() == "built\n"


def test_the_first_call_may_be_inside_a_compiled_graph(copy):
    compiled = "torch.compile(trilinear.trilinear_interpolate, fullgraph=True)"
    result = python("-c", USE.replace("trilinear.trilinear_interpolate", compiled), cwd=copy)
    assert Path(output_of(result)) == load_kernels().library


def test_a_missing_compiler_is_an_error_and_not_a_fallback(copy, empty_cache):
    result = python("-c", USE, cwd=copy, env=environment(PATH="", CXX=""))
    assert result.returncode == 1
    assert "BuildError: trilinear needs a C++ compiler, and none is on the PATH" in result.stderr


def test_a_compile_error_is_shown_and_caches_nothing(empty_cache, monkeypatch):
    monkeypatch.setenv("CXX", "c++ -include missing_header.h")
    with pytest.raises(BuildError, match=r"missing_header\.h"):
        cached_library("cpu")
    assert [path.name for path in empty_cache.glob("*/*/*")] == ["lock"]


def test_headers_are_found_where_conda_puts_them(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "torch" / "__init__.py"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    with pytest.raises(BuildError, match=r"lacks the C\+\+ headers"):
        find_toolchain("cpu")
    script(tmp_path / "include/torch/csrc/stable/ops.h", "")
    assert f"-I{tmp_path / 'include'}" in find_toolchain("cpu").command


def test_an_unwritable_cache_names_the_setting(empty_cache):
    empty_cache.write_text("a file")
    with pytest.raises(BuildError, match="Set TORCH_EXTENSIONS_DIR"):
        cached_library("cpu")


@pytest.mark.parametrize(
    ("release", "architectures", "message"),
    [
        (None, "8.0", "needs nvcc for CUDA tensors"),
        ("11.8", "8.0", "is CUDA 11.8, but torch was built with CUDA 13.0"),
        ("13.1", "", "No GPU is visible: set TORCH_CUDA_ARCH_LIST"),
        ("13.1", "Ampere", "TORCH_CUDA_ARCH_LIST holds 'Ampere'"),
    ],
)
def test_cuda_set_up_mistakes(release, architectures, message, tmp_path, monkeypatch):
    if release:
        script(tmp_path / "bin" / "nvcc", f"echo release {release}")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", architectures)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(BuildError, match=message):
        cached_library("cuda")
