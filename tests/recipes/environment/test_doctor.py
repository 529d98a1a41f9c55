"""Broken environments are built here. The facts of GPU machines are written from their makers'
documentation, not captured on such machines."""

import json
import os
import shutil
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

from torchbook.recipes.environment import doctor
from torchbook.recipes.environment.doctor.redaction import without_secrets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs the program gcc")

SCRIPT = Path(doctor.__file__).parent.with_suffix(".py")
TORCH = """
from unittest.mock import MagicMock
from types import SimpleNamespace as Bag
__version__, version, ones, nn = "2.6.0+cu124", Bag(cuda="12.4"), MagicMock(), MagicMock()
_C = Bag(_cuda_getArchFlags=lambda: "sm_80 sm_90")
cuda, backends = Bag(is_available=lambda: False), Bag(cudnn=Bag(version=lambda: 90100))
"""
DRIVER = """
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int* v) { *v = 11040; return 0; }
int cuDeviceGetCount(int* n) { *n = 1; return 0; }
int cuDeviceGet(int* d, int i) { *d = i; return 0; }
int cuDeviceGetName(char* s, int n, int d) { strcpy(s, "Stub"); return 0; }
int cuDeviceGetAttribute(int* v, int key, int d) { *v = key == 75 ? 8 : 6; return 0; }
"""


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python"


@pytest.fixture
def examine(bare_python, tmp_path):
    """Run the script in a Python that holds only `packages`, and check that it writes nothing."""

    def run(packages, *words, **variables):
        for name, source in packages.items():
            (tmp_path / f"{name}.py").write_text(source)
        before = set(tmp_path.rglob("*"))
        places = ["PYTHONPATH", "LD_LIBRARY_PATH", "HOME", "TMPDIR", "PATH"]
        env = {**dict.fromkeys(places, str(tmp_path)), "CUDA_VISIBLE_DEVICES": "", **variables}
        command = [bare_python, SCRIPT, "--json", *words]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, timeout=60)
        assert not done.stderr and set(tmp_path.rglob("*")) == before
        report = json.loads(done.stdout)
        errors = {f["id"]: f for f in report["findings"] if f["severity"] == "error"}
        assert done.returncode == bool(errors)
        return errors, report

    return run


def library(path, source, *flags):
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-o", path, *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return f"import ctypes; ctypes.CDLL({str(path)!r})"


def test_a_cuda_wheel_without_a_gpu_is_healthy(examine):
    errors, report = examine({"torch": TORCH})
    assert not errors and report["facts"]["torch"]["archs"] == ["sm_80", "sm_90"]
    assert all(list(f) == ["id", "severity", "message", "fix", "topic"] for f in report["findings"])


def test_the_script_prints_a_report_and_leaves_its_own_folder_alone(bare_python, tmp_path):
    shutil.copytree(SCRIPT.with_suffix(""), tmp_path / "doctor", ignore=lambda *_: ["__pycache__"])
    script = shutil.copy(SCRIPT, tmp_path)
    (tmp_path / "torch.py").write_text("raise OSError('the current folder is not examined')")
    before = set(tmp_path.rglob("*"))
    env = {"PATH": "", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([bare_python, script], cwd=tmp_path, env=env, capture_output=True)
    assert b"\nwarning: torch-missing\n" in done.stdout, done.stderr
    assert set(tmp_path.rglob("*")) == before


def test_no_torch(examine):
    assert "torch-missing" in [finding["id"] for finding in examine({})[1]["findings"]]


@pytest.mark.parametrize(
    ("source", "id", "words"),
    [
        ("import ctypes; ctypes.string_at(0)", "package-broken", "SIGSEGV"),
        ("import os; os._exit(0)", "package-broken", "exit status 0"),
        ("import os; os.write(2, b'\\xff' * 10**6); os.abort()", "package-broken", "SIGABRT"),
        ("raise OSError('long ' * 10**5)", "package-broken", "OSError: long"),
        ("import absent", "package-broken", "No module named 'absent'"),
        ("import os; os.kill(os.getpid(), 4)", "illegal-instruction", "SIGILL"),
    ],
)
def test_an_import_that_dies(examine, source, id, words):
    errors, report = examine({"torch": source})
    assert list(errors) == [id] and words in errors[id]["message"]
    assert report["facts"]["system"]["python"]


def test_a_crash_is_not_blamed_on_the_standard_library(examine):
    errors, _ = examine({"torch": "import kernels", "kernels": "import csv, os; os.abort()"})
    assert "the last import was kernels" in errors["package-broken"]["message"]


def test_a_hang_is_named_and_its_children_are_stopped(examine):
    source = "import os, time\nif child := os.fork(): print(child)\ntime.sleep(60)"
    errors, _ = examine({"torch": "import stuck", "stuck": source}, "--time-limit", "5")
    message = errors["probe-hung"]["message"]
    assert "the last import was stuck" in message
    time.sleep(0.1)
    state = Path("/proc", message.split()[-1], "stat")
    assert not state.exists() or state.read_text().split()[2] == "Z"


def test_a_slow_import_is_not_called_broken(examine):
    source = "import importlib.util, time\nwhile not importlib.util.find_spec('x'): time.sleep(0.1)"
    errors, report = examine({"torch": source}, "--time-limit", "3")
    assert not errors and "probe-incomplete" in [finding["id"] for finding in report["findings"]]


@needs_gcc
def test_a_missing_cuda_library(examine, tmp_path):
    stub = tmp_path / "libcudart.so.9.0"
    library(stub, "int f() { return 0; }", f"-Wl,-soname,{stub.name}")
    source = library(tmp_path / "e.so", "int f(); int g() { return f(); }", stub)
    assert not examine({"torch": source + TORCH})[0]
    stub.unlink()
    assert stub.name in examine({})[0]["missing-cuda-library"]["fix"]


@needs_gcc
def test_an_old_libstdcxx(examine, tmp_path):
    stub, script = tmp_path / "libstdc++.so.6", tmp_path / "versions"
    flags = [f"-Wl,-soname,{stub.name}", f"-Wl,--version-script={script}"]
    script.write_text("CXXABI_1.3.11 { f; };")
    library(stub, "int f() { return 0; }", *flags)
    source = library(tmp_path / "e.so", "int f(); int g() { return f(); }", stub)
    script.write_text("CXXABI_1.3.9 { f; }; CXXABI_1.3.10 { };")
    library(stub, "int f() { return 0; }", *flags)
    errors, report = examine({"torch": source})
    assert "CXXABI_1.3.11" in errors["libstdcxx-version"]["fix"]
    assert report["facts"]["system"]["libstdcxx"] == {"path": str(stub), "CXXABI": "1.3.10"}


@needs_gcc
def test_an_old_driver_and_toolkit(examine, tmp_path):
    library(tmp_path / "libcuda.so.1", DRIVER)
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho release 11.0, compute_75 compute_80")
    nvcc.chmod(0o755)
    errors, report = examine({"torch": TORCH}, CUDA_HOME=str(tmp_path))
    assert report["facts"]["driver"]["gpus"] == [{"name": "Stub", "arch": 86}]
    assert "525 or later" in errors["cuda-not-available"]["fix"]
    fixes = {finding["id"]: finding["fix"] for finding in report["findings"]}
    assert {"extension-cuda-mismatch", "cuda-home"} < set(fixes) and "8.0+PTX" in fixes["cuda-arch"]


def test_both_onnxruntimes_and_a_foreign_torchvision(examine, tmp_path):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (folder := tmp_path / f"{name}-1.20.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.20.0\n")
    errors, _ = examine({"torch": TORCH, "torchvision": "from torch import newer"})
    assert set(errors) == {"ort-both-packages", "torchvision-mismatch"}
    assert '"torch==2.6.0" "torchvision==0.21.*"' in errors["torchvision-mismatch"]["fix"]


@pytest.mark.parametrize("ending", ["raise OSError(text)", "print(text); os.abort()"])
def test_no_secret_is_printed(examine, ending):
    text = "https://me:LEAK1@x.test/a?sig=LEAK2 password='a LEAK3' Bearer LEAK4567 hf_LEAK"
    source = f"import os\ntext = {text + 'x' * 30!r} + ' ' + os.environ['MY_API_KEY']\n{ending}"
    _, report = examine({"torch": source}, MY_API_KEY="plainLEAK")
    assert "x.test" in json.dumps(report) and "LEAK" not in json.dumps(report)


def test_secrets_are_hidden_inside_lists_too():
    facts = {"failures": [{"lines": ["got plainLEAK"]}], "count": 1}
    hidden = without_secrets(facts, {"MY_API_KEY": "plainLEAK"})
    assert hidden == {"failures": [{"lines": ["got ***"]}], "count": 1}


def test_the_real_onnxruntime_runs_the_probe(tmp_path):
    pytest.importorskip("onnxruntime")
    for name in ("torch", "torchvision"):
        (tmp_path / f"{name}.py").write_text(TORCH)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    facts = doctor.gather(env={"PYTHONPATH": path}, time_limit=60)["onnxruntime"]
    assert facts["provider"] in facts["listed"] and not facts["failures"]


def machine(arch=86, driver="13.0", ort=(), system=(), **torch):
    archs = ["sm_75", "sm_80", "sm_86", "sm_90"]
    return {
        "system": {"machine": "x86_64", "nvidia_cards": 1, **dict(system)},
        "driver": {"cuda": driver, "status": 0, "gpus": [{"name": "card", "arch": arch}]},
        "torch": {"version": "2.14.1", "cuda": "13.0", "archs": archs, "available": True, **torch},
        "onnxruntime": dict(ort),
    }


def raised(text):
    return {"how": "raised", "text": text}


CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
ORT = {"version": "1.19.2", "listed": [CUDA, CPU], "provider": CPU}
MISSING = {"session": "libcublasLt.so.12", "preloaded session": "libcudnn.so.9"}
LACKING = {**ORT, "preloaded_provider": CPU, "missing": MISSING}
NO_KERNEL = {"GPU kernel": raised("no kernel image is available"), "cuDNN": raised("NameError")}
NO_GPU = machine(available=False)


@pytest.mark.parametrize(
    ("facts", "expected", "words"),
    [
        (machine(120, failures=NO_KERNEL), "error cuda-arch", "whl/cu130"),
        (machine(120, "12.8"), "error cuda-arch", "driver to 580"),
        (machine(61), "error cuda-arch", "whl/cu126"),
        (machine(150), "error cuda-arch", "unknown"),
        (machine(driver="12.2", available=False), "error cuda-not-available", "whl/cu126"),
        (machine(cuda=None, available=False), "warning cuda-not-available", "without CUDA"),
        ({**NO_GPU, "driver": {}}, "warning cuda-not-available", "--gpus all"),
        ({**NO_GPU, "driver": {"status": 999}}, "error cuda-not-available", "Reboot"),
        ({**NO_GPU, "driver": {"status": 802}}, "error cuda-not-available", "fabricmanager"),
        ({**NO_GPU, "driver": {"status": 804}}, "error cuda-not-available", "cuda/compat"),
        (machine(ort={**ORT, "version": "1.26.0"}), "error ort-cuda-provider", "CUDA 12.x"),
        (machine(ort={**ORT, "version": "1.27.0"}), "error ort-cuda-provider", "CUDA 13.0"),
        (machine(failures={"cuDNN": raised("incompatible")}), "error cudnn-broken", "LD_LIBRARY"),
        (machine(failures={"cuDNN": raised("out of memory")}), "warning cuda-oom", "nvidia-smi"),
        (machine(version="2.100.0", cuda="15.0", driver="15.0"), "info unknown-version", "2.100"),
        (machine(ort=ORT), "error ort-cuda-provider", "CUDA 12.x and cuDNN 9"),
        (machine(ort={**ORT, "version": "1.99"}), "error ort-cuda-provider", "unknown"),
        (machine(ort=LACKING), "error ort-cuda-provider", "missing is libcudnn.so.9"),
        (machine(ort={**ORT, "preloaded_provider": CUDA}), "warning ort-cuda-provider", "preload"),
        (machine(system={"shm_free_mib": 64}), "warning worker-died", "--shm-size"),
        (machine(system={"cpu_flags": ["avx"]}), "info illegal-instruction", "AVX2"),
    ],
)
def test_written_facts(facts, expected, words):
    (finding,) = doctor.judge(facts)
    assert f"{finding['severity']} {finding['id']}" == expected
    assert words in finding["message"] + finding["fix"]


def test_healthy_gpus_have_no_findings():
    assert not doctor.judge(machine(89, ort={**ORT, "provider": CUDA}))
    assert not doctor.judge(machine(150, "16.0", archs=["compute_90"]))
    assert not doctor.judge(machine(150, kernel_ran=True))


@pytest.mark.parametrize(
    ("have", "flagged"), [("0.21.0", True), ("0.29.1", False), ("0.99", False)]
)
def test_the_table_judges_a_torchvision_that_there_was_no_time_for(have, flagged):
    failures = {"torchvision": {"how": "slow", "text": ""}}
    findings = doctor.judge(machine(system={"packages": {"torchvision": have}}, failures=failures))
    assert ("torchvision-mismatch" in [finding["id"] for finding in findings]) == flagged


def test_covers():
    gpus = [75, 80, 86, 90, 100, 103, 120]
    expected = {
        "sm_80": [80, 86],
        "sm_86": [86],
        "compute_90": [90, 100, 103, 120],
        "compute_100a": [100],
        "compute_100f": [100, 103],
    }
    assert {a: [gpu for gpu in gpus if doctor.covers([a], gpu)] for a in expected} == expected
    assert [doctor.covers(["sm_80", "compute_80"], gpu) for gpu in (86, 90)] == ["SASS", "PTX"]
