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


def failing(probe, step, failure, facts=None):
    facts = facts or machine()
    return {**facts, probe: {**facts.get(probe, {}), "failures": {step: failure}}}


def with_toolkit(arch=86, **changes):
    toolkit = {"home": "cuda", "has_nvcc": True, "has_headers": True, "cuda": "13.0"}
    return {**machine(arch), "toolkit": {**toolkit, "archs": [80, 86], **changes}}


SIGILL, HUNG = {"how": "crashed", "text": "SIGILL"}, {"how": "hung", "text": ""}
FORCED = machine(system={"variables": {"ATEN_CPU_CAPABILITY": "avx512"}})
HIDDEN = machine(available=False, system={"variables": {"CUDA_VISIBLE_DEVICES": ""}})
GPU_BUILD = machine(system={"packages": {"onnxruntime-gpu": "1.20"}})
RIVALS = machine(system={"packages": {"onnxruntime": "1.20", "onnxruntime-openvino": "1.20"}})


@pytest.mark.parametrize(
    ("facts", "expected", "words"),
    [
        (failing("system", "packages", raised("")), "warning probe-incomplete", "by hand"),
        (failing("toolkit", "nvcc", raised("")), "warning probe-incomplete", "nvcc --version"),
        (failing("driver", "devices", HUNG, NO_GPU), "error cuda-not-available", "nvidia-smi"),
        (failing("torch", "CUDA", raised("")), "error cuda-not-available", "nvidia-smi"),
        (failing("torch", "import", SIGILL), "error illegal-instruction", "SIGILLFind"),
        (failing("torch", "import", SIGILL, FORCED), "error illegal-instruction", "forces avx512"),
        (failing("onnxruntime", "import", raised(""), GPU_BUILD), "error package-broken", "-gpu"),
        (failing("onnxruntime", "session", HUNG, machine(ort=ORT)), "error probe-hung", "waits"),
        (machine(ort={**ORT, "failures": {"a": raised("why")}}), "error ort-cuda-provider", "why"),
        (machine(ort={**ORT, "cuda": "12.8"}), "error ort-cuda-provider", "needs CUDA 12.8"),
        ({**machine(ort=ORT), "driver": {}}, "info ort-cuda-provider", "without a GPU"),
        (RIVALS, "error ort-both-packages", "pip install onnxruntime-gpu"),
        (NO_GPU, "error cuda-not-available", "and torch does not"),
        (machine(driver="12.2", available=False), "error cuda-not-available", "580 or later"),
        ({**HIDDEN, "driver": {"status": 100}}, "info cuda-not-available", "VISIBLE_DEVICES"),
        (with_toolkit(has_nvcc=False), "warning cuda-home", "bin/nvcc"),
        (with_toolkit(has_headers=False), "warning cuda-home", "cuda_runtime.h"),
        (with_toolkit(cuda_on_path="12.4"), "info cuda-home", "12.4 on the PATH"),
        (with_toolkit(cuda="12.4"), "warning extension-cuda-mismatch", "12.4"),
        (with_toolkit(90), "warning cuda-arch", "8.6+PTX"),
        (with_toolkit(75), "warning cuda-arch", "older toolkit"),
    ],
)
def test_written_failures_and_toolkits(facts, expected, words):
    (finding,) = doctor.judge(facts)
    assert f"{finding['severity']} {finding['id']}" == expected
    assert words in finding["message"] + finding["fix"]


def test_a_fitting_toolkit_and_an_amd_build_have_no_findings():
    assert not doctor.judge(with_toolkit(cuda_on_path="13.0"))
    assert not doctor.judge(machine(hip="6.2", cuda=None, available=False))


def test_a_wheel_is_suggested_only_if_it_covers_every_card():
    facts = machine(86)
    facts["driver"]["gpus"].append({"name": "old card", "arch": 61})
    (finding,) = doctor.judge(facts)
    assert "whl/cu126" in finding["fix"]


def test_each_layer_shows_its_facts():
    cxx = {"path": "lib", "GLIBCXX": "3.4.30", "CXXABI": "1.3.13"}
    system = {"cpu_flags": ["f16c", "avx2"], "shm_free_mib": 2048, "libstdcxx": cxx}
    layers = doctor.layers(machine(ort=ORT, system=system))
    assert {name: layers[name] for name in ("CPU", "shared memory", "GPU", "driver", "cuDNN")} == {
        "CPU": "x86_64 avx2",
        "shared memory": "2,048 MiB free",
        "GPU": "card (sm_86)",
        "driver": "up to CUDA 13.0",
        "cuDNN": "none",
    }
    assert layers["libstdc++"] == "CXXABI_1.3.13, GLIBCXX_3.4.30"
    assert layers["ONNX Runtime"] == f"1.19.2, on {CPU}"


def test_a_layer_that_is_absent_is_told_from_one_that_is_unknown():
    layers = doctor.layers({"torch": {"installed": False}})
    assert (layers["torch"], layers["driver"], layers["shared memory"]) == (
        "none",
        *["unknown"] * 2,
    )


@pytest.mark.parametrize(("arch", "status"), [(86, 0), (61, 1)])
def test_the_printed_report_is_whole_and_one_error_decides_it(monkeypatch, capsys, arch, status):
    facts = machine(arch, system={"shm_free_mib": 64})
    monkeypatch.setattr(doctor.report, "gather", lambda time_limit: facts)
    assert doctor.main([]) == status
    text = capsys.readouterr().out
    assert all(name in text for name in doctor.layers(facts))
    assert all(finding["fix"] in text for finding in doctor.judge(facts))
    assert ("Something is broken" in text) == status


def test_a_time_limit_must_be_positive():
    with pytest.raises(SystemExit, match="2"):
        doctor.main(["--time-limit", "0"])


def test_a_toolkit_on_the_path_is_found_with_its_headers_under_targets(examine, tmp_path):
    (nvcc := tmp_path / "bin" / "nvcc").parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho release 12.4, compute_80")
    nvcc.chmod(0o755)
    (include := tmp_path / "targets" / "x86_64-linux" / "include").mkdir(parents=True)
    (include / "cuda_runtime.h").touch()
    facts = examine({}, PATH=str(nvcc.parent), ATEN_CPU_CAPABILITY="avx2")[1]["facts"]
    found = {"home": str(tmp_path), "has_headers": True, "cuda_on_path": "12.4", "archs": [80]}
    assert {name: facts["toolkit"][name] for name in found} == found
    assert facts["system"]["variables"]["ATEN_CPU_CAPABILITY"] == "avx2"
    if Path("/dev/shm").is_dir() and (total := shutil.disk_usage("/dev/shm").total):
        assert 0 <= facts["system"]["shm_free_mib"] <= total / 2**20


def test_a_token_is_hidden_by_its_form_alone():
    assert without_secrets({"text": "got ghp_" + "x" * 20}, {}) == {"text": "got ***"}


@pytest.mark.parametrize("driver", ["12.6", "13.0", "99.0"])
def test_the_suggested_wheel_is_the_newest_that_the_driver_runs(driver):
    wheels = [float(cuda) for cuda in doctor.TABLES["wheels"]["rows"]]
    newest = max(cuda for cuda in wheels if cuda <= float(driver))
    (finding,) = doctor.judge(machine(driver=driver, cuda=None, available=False))
    assert finding["fix"].startswith("pip") and finding["fix"].endswith(f"cu{newest * 10:.0f}")
