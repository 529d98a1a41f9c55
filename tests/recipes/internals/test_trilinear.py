import os
import random
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from torchbook.recipes.internals.trilinear import (
    library,
    load_kernels,
    trilinear_interpolate,
    trilinear_reference,
)
from torchbook.recipes.internals.trilinear.sources import FOLDER, SOURCES
from torchbook.recipes.internals.trilinear.toolchain import (
    BuildError,
    _architecture_flags,
    find_toolchain,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def by_grid_sample(feats, points):
    """PyTorch's own: each cell is a 2x2x2 volume, and the grid lists the axes in reverse."""
    volumes = feats.transpose(1, 2).unflatten(2, (2, 2, 2))
    return F.grid_sample(volumes, points.flip(1)[:, None, None, None], align_corners=True).flatten(
        1
    )


def sample(count, features, dtype=torch.float64, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    feats = torch.randn(count, 8, features, generator=generator)
    points = torch.rand(count, 3, generator=generator) * 1.98 - 0.99
    grad = torch.randn(count, features, generator=generator)
    return [tensor.to(device, dtype) for tensor in (feats, points, grad)]


def value_and_gradients(function, feats, points, grad):
    inputs = feats.detach().requires_grad_(), points.detach().requires_grad_()
    result = function(*inputs)
    return result.detach(), *torch.autograd.grad(result, inputs, grad)


def assert_matches_grid_sample(feats, points, grad, function=trilinear_interpolate):
    actual = value_and_gradients(function, feats, points, grad)
    exact = [tensor.cpu().double().contiguous() for tensor in (feats, points, grad)]
    for got, expected in zip(actual, value_and_gradients(by_grid_sample, *exact), strict=True):
        assert (got.dtype, got.device) == (feats.dtype, feats.device)
        # One rounding of the result, and the roundings of a sum kept in at least 32 bits.
        summed = torch.finfo(torch.promote_types(got.dtype, torch.float32)).eps
        slack = 16 * summed * max(expected.abs().max().item(), feats.shape[2] ** 0.5)
        rtol = torch.finfo(got.dtype).eps
        torch.testing.assert_close(got.cpu().double(), expected, rtol=rtol, atol=slack)


def in_another_layout(tensor, rng):
    """The same values, with the axes in any order in memory, gaps between them and an offset."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    steps = [rng.choice([1, 1, 2]) for _ in order]
    shape = [tensor.shape[axis] * step + 1 for axis, step in zip(order, steps, strict=True)]
    view = tensor.new_full(shape, torch.nan)[tuple(slice(1, None, step) for step in steps)]
    return view.movedim(list(range(tensor.dim())), order).copy_(tensor)


def operators(device="cpu"):
    return getattr(torch.ops, load_kernels(device).namespace)


@on_each_device
def test_corner_4x_2y_z_is_returned_exactly_at_that_corner(device):
    points = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3).to(device)
    feats = torch.arange(8.0, device=device)[:, None].expand(8, 8, 1)
    expected = [4 * (x > 0) + 2 * (y > 0) + (z > 0) for x, y, z in points.tolist()]
    assert trilinear_interpolate(feats, points).flatten().tolist() == expected


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("features", [1, 2, 3, 4, 7, 8, 9, 16, 33, 63, 64, 127, 128, 261])
def test_matches_grid_sample(features, dtype, device):
    assert_matches_grid_sample(*sample(1031, features, dtype, device))


@on_each_device
@pytest.mark.parametrize("seed", range(40))
def test_any_layout_matches_grid_sample(seed, device):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float32, torch.float64])
    inputs = sample(rng.randint(1, 200), rng.randint(1, 160), dtype, device, seed)
    assert_matches_grid_sample(*(in_another_layout(tensor, rng) for tensor in inputs))


@on_each_device
def test_expanded_inputs(device):
    feats, points, grad = sample(50, 19, device=device)
    assert_matches_grid_sample(feats[:1].expand_as(feats), points, grad[0, 0].expand_as(grad))
    assert_matches_grid_sample(feats, points[:1].expand_as(points), grad)


def test_the_reference_matches_grid_sample():
    assert_matches_grid_sample(*sample(100, 5), function=trilinear_reference)


@on_each_device
def test_a_linear_field_is_reproduced_outside_the_cell_too(device):
    corners = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3).to(device)
    points = 5 * sample(100, 1, torch.float32, device)[1]
    torch.testing.assert_close(trilinear_interpolate(corners.expand(100, 8, 3), points), points)


@on_each_device
def test_a_nan_stays_in_its_own_row(device):
    feats, points, _ = sample(4, 9, device=device)
    points[1, 2], feats[3, 5, 8] = torch.nan, torch.nan
    spoilt = trilinear_interpolate(feats, points).isnan()
    assert spoilt.sum(1).tolist() == [0, 9, 0, 1]


@on_each_device
@pytest.mark.parametrize(("count", "features"), [(0, 5), (5, 0), (0, 0)])
def test_empty_inputs(count, features, device):
    feats, points, grad = sample(count, features, device=device)
    result, to_feats, to_points = value_and_gradients(trilinear_interpolate, feats, points, grad)
    assert (result.shape, to_feats.shape) == (grad.shape, feats.shape)
    assert torch.equal(to_points, torch.zeros_like(points))


@on_each_device
def test_first_and_second_derivatives(device):
    inputs = [tensor.requires_grad_() for tensor in sample(3, 5, device=device)[:2]]
    assert torch.autograd.gradcheck(trilinear_interpolate, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(trilinear_interpolate, inputs)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is (deprecated|not supported)")
def test_forward_mode_is_refused_rather_than_zero():
    feats, points, _ = sample(3, 5)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        trilinear_interpolate(feats, forward_ad.make_dual(points, torch.ones_like(points)))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(trilinear_interpolate, (feats, points), (feats, points))


def test_feats_is_not_kept_unless_points_needs_a_gradient():
    leaf, points, grad = sample(3, 5)
    feats = leaf.requires_grad_() + 1
    result, alive = trilinear_interpolate(feats, points), weakref.ref(feats)
    del feats
    assert alive() is None
    result.backward(grad)
    torch.testing.assert_close(leaf.grad.sum(1), grad)


@on_each_device
@pytest.mark.parametrize("name", ["interpolate", "feats_gradient", "points_gradient"])
def test_opcheck(name, device):
    feats, points, grad = [tensor.requires_grad_() for tensor in sample(4, 5, device=device)]
    inputs = {"interpolate": [feats], "feats_gradient": [grad], "points_gradient": [grad, feats]}
    report = torch.library.opcheck(getattr(operators(device), name), (*inputs[name], points))
    assert set(report.values()) == {"SUCCESS"}


@on_each_device
def test_compiles_as_one_graph_for_any_size(device):
    compiled = torch.compile(trilinear_interpolate, fullgraph=True, dynamic=True)
    assert_matches_grid_sample(*sample(20, 6, device=device), function=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_grid_sample(*sample(31, 17, device=device), function=compiled)


@on_each_device
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_vmap(device):
    feats, points, _ = sample(12, 5, device=device)
    batch = points.view(4, 3, 3)
    actual = torch.vmap(trilinear_interpolate, (None, 1))(feats[:4], batch)
    expected = torch.stack([by_grid_sample(feats[:4], one) for one in batch.unbind(1)])
    torch.testing.assert_close(actual, expected)


FEATS, POINTS = torch.zeros(4, 8, 5), torch.zeros(4, 3)
BAD_INPUTS = [
    (FEATS[0], POINTS, ValueError, r"feats must be \(N, 8, F\), not \(8, 5\)"),
    (FEATS[:, :7], POINTS, ValueError, r"feats must be \(N, 8, F\), not \(4, 7, 5\)"),
    (FEATS, POINTS[:3], ValueError, r"points must be \(4, 3\), not \(3, 3\)"),
    (FEATS, POINTS[:, :2], ValueError, r"points must be \(4, 3\), not \(4, 2\)"),
    (FEATS, POINTS[0, 0], ValueError, r"points must be \(4, 3\), not \(\)"),
    (FEATS, POINTS.double(), TypeError, "feats is torch.float32, but points is torch.float64"),
    (FEATS.long(), POINTS.long(), TypeError, "not torch.int64"),
    (FEATS.cfloat(), POINTS.cfloat(), TypeError, "not torch.complex64"),
    (FEATS.half(), POINTS.half(), TypeError, "float16 needs CUDA"),
    (FEATS.to_sparse(), POINTS, TypeError, "feats must be a dense tensor"),
    (FEATS, POINTS.tolist(), TypeError, "points must be a tensor, not list"),
    (FEATS, POINTS.to("meta"), ValueError, "feats is on cpu, but points is on meta"),
]


@pytest.mark.parametrize(("feats", "points", "kind", "message"), BAD_INPUTS)
def test_bad_input_names_the_cause(feats, points, kind, message):
    with pytest.raises(kind, match=message):
        trilinear_interpolate(feats, points)


@pytest.mark.parametrize(("feats", "points"), [case[:2] for case in BAD_INPUTS])
def test_the_operators_refuse_bad_input_themselves(feats, points):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=r"must|Expected a|on meta"):
        operators().interpolate(feats, points)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=r"must|Expected a|on meta"):
        operators().points_gradient(feats.new_zeros(4, 5), feats, points)


@pytest.mark.parametrize("shape", [(3, 5), (4, 6), (4,), (4, 5, 1)])
def test_the_operators_refuse_a_gradient_of_the_wrong_shape(shape):
    with pytest.raises(RuntimeError, match=r"grad must be \(N, F\)"):
        operators().points_gradient(torch.zeros(shape), FEATS, POINTS)


def test_a_device_without_kernels_is_refused():
    with pytest.raises(ValueError, match="cpu and cuda, not mps"):
        load_kernels("mps")


def test_offsets_beyond_32_bits(tmp_path):
    feats, points, grad = sample(3, 9, torch.float32)
    stride = 2**31 + 8
    # A sparse file: only the pages that are touched exist.
    memory = torch.from_file(str(tmp_path / "far"), True, 2 * stride + 72, dtype=torch.float32)
    (tmp_path / "far").unlink()
    assert_matches_grid_sample(
        memory.as_strided((3, 8, 9), (stride, 9, 1)).copy_(feats), points, grad
    )


def test_the_count_of_threads_changes_no_bit():
    inputs, threads, results = sample(5001, 37, torch.float32), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(value_and_gradients(trilinear_interpolate, *inputs))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_nothing_is_allocated_but_the_outputs():
    inputs = [in_another_layout(tensor, random.Random(1)) for tensor in sample(100, 24)]
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        outputs = value_and_gradients(trilinear_interpolate, *inputs)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated == sum(output.nbytes for output in outputs)


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists()
    or os.environ.get("THP_MEM_ALLOC_ENABLE") == "1",
    reason="needs transparent huge pages, which torch does not already ask for",
)
@pytest.mark.parametrize(("setting", "advised"), [("0", False), ("1", True)])
def test_huge_pages_are_advised_unless_turned_off(setting, advised, monkeypatch):
    monkeypatch.setenv("TRILINEAR_HUGE_PAGES", setting)
    count = 2**17  # an output of 128 MB, which malloc maps afresh
    result = trilinear_interpolate(torch.ones(()).expand(count, 8, 256), torch.zeros(count, 3))
    middle, flags = result[count // 2].data_ptr(), None
    for first, *rest in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not first.endswith(":"):
            start, end = (int(address, 16) for address in first.split("-"))
        elif first == "VmFlags:" and start <= middle < end:
            flags = rest
    assert ("hg" in flags) == advised


def test_the_instruction_set_is_chosen_at_run_time(tmp_path):
    vectorised = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    assert load_kernels().instruction_set == ("avx2" if vectorised else "baseline")
    cases = [sample(40, f, dtype) for f in (3, 21, 131) for dtype in (torch.float32, torch.float64)]
    cases += [[in_another_layout(t, random.Random(2)) for t in case] for case in cases]
    torch.save(cases, tmp_path / "cases.pt")
    script = f"""
import sys, torch
from torchbook.recipes.internals.trilinear import load_kernels, trilinear_interpolate
results = []
for feats, points, grad in torch.load(sys.argv[1]):
    result = trilinear_interpolate(feats.requires_grad_(), points.requires_grad_())
    results.append((result.detach(), *torch.autograd.grad(result, (feats, points), grad)))
torch.save(results, sys.argv[1])
assert load_kernels().instruction_set == "baseline"
assert str(load_kernels().library) == {str(load_kernels().library)!r}, "one binary serves both"
"""
    settings = {"ATEN_CPU_CAPABILITY": "default", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script, tmp_path / "cases.pt"]
    subprocess.run(command, env=os.environ | settings, check=True)
    expected = [value_and_gradients(by_grid_sample, *case) for case in cases]
    torch.testing.assert_close(torch.load(tmp_path / "cases.pt"), expected)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("features", [1, 7, 32, 261])
def test_half_precision_on_cuda(features, dtype):
    assert_matches_grid_sample(*sample(1031, features, dtype, "cuda"))


@needs_gpu
def test_mixed_devices_are_refused_by_the_operator():
    with pytest.raises(RuntimeError, match="share a device"):
        operators("cuda").interpolate(FEATS.cuda(), POINTS)


@needs_gpu
def test_runs_in_the_current_stream():
    """A CUDA graph records only what is launched in the stream that it captures."""
    feats, points, _ = sample(100, 9, device="cuda")
    trilinear_interpolate(feats, points)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = trilinear_interpolate(feats, points)
    feats.normal_()
    graph.replay()
    torch.testing.assert_close(result, by_grid_sample(feats, points))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a GPU for each of 2 devices")
def test_runs_on_a_device_that_is_not_the_current_one():
    with torch.cuda.device(0):
        assert_matches_grid_sample(*sample(100, 9, device="cuda:1"))
        assert torch.cuda.current_device() == 0


def test_each_listed_architecture_gets_its_flags(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0+PTX")
    assert _architecture_flags() == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90,code=sm_90",
        "-gencode=arch=compute_90,code=compute_90",
    ]


def test_a_build_gets_every_source_file_even_on_a_machine_without_a_gpu():
    on_disk = {f"csrc/{path.name}" for path in (FOLDER / "csrc").iterdir()}
    assert "csrc/cuda.cu" in on_disk and on_disk <= SOURCES.keys()


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Stand-ins for nvcc and the host's compiler, and two cards."""
    (folder := tmp_path / "my cuda" / "bin").mkdir(parents=True)
    for name in ("nvcc", "clang++"):
        (folder / name).write_text("#!/bin/sh\necho release 13.1")
        (folder / name).chmod(0o755)
    for name in ("CXX", "CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (8, 6)].__getitem__)
    return folder


def test_nvcc_gets_the_host_compiler_and_code_for_each_card(toolkit, monkeypatch):
    command = find_toolchain("cuda").command
    assert command[0] == str(toolkit / "nvcc") and f"-ccbin={toolkit / 'clang++'}" in command
    codes = [word.rpartition("code=")[2] for word in command if word.startswith("-gencode")]
    assert codes == ["sm_86", "sm_90", "compute_90"]
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", str(toolkit.parent))
    monkeypatch.setenv("CXX", str(toolkit / "clang++"))
    assert find_toolchain("cuda").command == command


def test_words_after_the_compiler_reach_a_cpu_build_and_not_nvcc(toolkit, monkeypatch):
    monkeypatch.setenv("CXX", "clang++ -m64")
    assert find_toolchain("cpu").command[:2] == [str(toolkit / "clang++"), "-m64"]
    assert not any(word.startswith("-ccbin") for word in find_toolchain("cuda").command)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda patch: patch.setattr(torch.version, "cuda", None), "without CUDA"),
        (lambda patch: patch.setattr(torch.version, "cuda", "12.8"), "is CUDA 13.1"),
        (lambda patch: patch.setattr(torch.cuda, "device_count", lambda: 0), "No GPU"),
        (lambda patch: patch.setenv("CUDA_HOME", "absent"), "none in absent/bin"),
        (lambda patch: patch.setenv("CXX", "absent"), "CXX is 'absent'"),
    ],
)
def test_what_a_cuda_build_lacks_is_named(toolkit, monkeypatch, spoil, cause):
    spoil(monkeypatch)
    with pytest.raises(BuildError, match=cause):
        find_toolchain("cuda")


@pytest.mark.parametrize("named", ["", "9.0"])
def test_a_failed_cuda_prebuild_is_an_error_only_if_gpus_were_named(tmp_path, monkeypatch, named):
    def built(device_type):
        if device_type == "cuda":
            raise BuildError("no nvcc")
        (tmp_path / "cpu.so").touch()
        return tmp_path / "cpu.so"

    monkeypatch.setattr(library, "_PREBUILT", tmp_path / "prebuilt")
    monkeypatch.setattr(library, "cached_library", built)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", named)
    with pytest.raises(BuildError) if named else pytest.warns(UserWarning, match="no nvcc"):
        library.prebuild()
    assert (tmp_path / "prebuilt" / "cpu.so").exists()


def test_only_a_prebuilt_library_for_another_torch_is_warned_of(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(library, "_PREBUILT", tmp_path)
    assert library._prebuilt("cpu") is None and not recwarn
    (tmp_path / "trilinear-cpu-other.so").touch()
    with pytest.warns(UserWarning, match="another torch"):
        assert library._prebuilt("cpu") is None
    (tmp_path / library.library_name("cpu")).touch()
    assert library._prebuilt("cpu") == tmp_path / library.library_name("cpu")
