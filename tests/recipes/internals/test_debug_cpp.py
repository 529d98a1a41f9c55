import platform
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from torchbook.recipes.internals.debug_cpp import DebugError, crash_site, stack_at

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not (shutil.which("gdb") and shutil.which("g++")),
    reason="needs Linux, gdb and g++",
)

SOURCE = r"""#include <cstdio>
#include <cstdlib>
namespace demo {
int inner(int depth, int* out) {
  return *out = depth;
}
}
extern "C" int outer(int depth) { int out; return demo::inner(depth + 1, &out); }
int main(int argc, char** argv) {
  for (int i = 2; i < argc; ++i) std::fprintf(stderr, "[%s]", argv[i]);
  if (argv[1][0] == 's') demo::inner(7, nullptr);
  if (argv[1][0] == 'i') __builtin_trap();
  if (argv[1][0] == 'a') std::abort();
  if (argv[1][0] == 'j') static_cast<void (*)()>(nullptr)();
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gdb") / "my 项目"
    folder.mkdir()
    (folder / "demo.cpp").write_text(SOURCE)
    for words in (["-o", "demo"], ["-shared", "-fPIC", "-o", "libdemo.so"]):
        subprocess.run(["g++", "-g", "-O0", "demo.cpp", *words], cwd=folder, check=True)
    return folder


def stop_in(folder, function, code):
    setup = f"import ctypes; demo = ctypes.CDLL({str(folder / 'libdemo.so')!r}); demo.outer(0)"
    return stack_at(function, code, setup=setup, library="libdemo")


def test_a_breakpoint_skips_the_setup_and_stops_in_the_function_itself(folder):
    stop = stop_in(folder, "demo::inner", "demo.outer(41); demo.outer(5)")
    top, caller = stop.frames[:2]
    assert (stop.signal, top.function, caller.function) == (None, "demo::inner", "outer")
    assert (top.library, top.file, top.line, caller.line) == ("libdemo.so", "demo.cpp", 5, 8)
    assert top.variables["depth"] == "42"


@pytest.mark.parametrize(
    ("function", "message"),
    [("demo::absent", "no function demo::absent"), ("demo::inner", "ended without calling")],
)
def test_a_function_that_is_missing_or_never_called(folder, function, message):
    with pytest.raises(DebugError, match=message):
        stop_in(folder, function, "pass")


@pytest.mark.parametrize("how", ["segfault", "illegal", "abort", "jump"])
def test_the_signal_is_the_one_that_kills_the_command_without_gdb(folder, how):
    command = [folder / "demo", how]
    status = subprocess.run(command, cwd=folder, timeout=60).returncode
    stop = crash_site(command)
    assert stop.signal == signal.Signals(-status).name
    assert "main" in [frame.function for frame in stop.frames]
    if how == "segfault":
        assert (stop.frames[0].line, stop.frames[0].variables["out"]) == (5, "0x0")
    if how == "illegal" and platform.machine() == "x86_64":
        assert (stop.signal, stop.instruction) == ("SIGILL", "ud2")
    if how == "jump":
        assert stop.instruction == ""


def test_arguments_arrive_as_text(folder):
    words = ["two words", "$HOME", "*", "it's", "中文", "a;b", ""]
    assert "".join(f"[{w}]" for w in words) in crash_site([folder / "demo", "abort", *words]).output


def test_python_code_gets_the_environment_and_a_thread_is_followed():
    code = (
        "import ctypes, os, threading; print(os.environ['NOTE'])\n"
        "threading.Thread(target=ctypes.string_at, args=(1,)).start()"
    )
    stop = crash_site(code, env={"NOTE": "it arrived"})
    assert stop.signal == "SIGSEGV" and "it arrived" in stop.output
    assert any("ctypes" in frame.library for frame in stop.frames)


def test_a_clean_end_is_none_and_a_python_error_is_no_crash(folder):
    assert crash_site([folder / "demo", "none"]) is None
    with pytest.raises(DebugError, match=r"(?s)status 1.*ZeroDivisionError"):
        crash_site("1 / 0")


def test_a_hang_is_ended_with_its_process(tmp_path):
    script = 'echo $$ > "$0"; exec sleep 600'
    with pytest.raises(DebugError, match="stopped after 4 s"):
        crash_site(["sh", "-c", script, tmp_path / "pid"], timeout=4)
    status = Path("/proc", (tmp_path / "pid").read_text().strip(), "status")
    assert not status.exists() or "(sleeping)" not in status.read_text()


def test_bad_input_is_named(tmp_path):
    for command in ([], [tmp_path / "absent"]):
        with pytest.raises(ValueError, match="must start with an executable"):
            crash_site(command)
    with pytest.raises(ValueError, match="must not be empty"):
        stack_at(" ", "pass")


def test_a_kill_is_told_from_an_exit():
    with pytest.raises(DebugError, match="was killed"):
        crash_site(["sh", "-c", "kill -9 $$"])


def test_a_machine_that_cannot_debug_is_named(tmp_path, monkeypatch):
    (tmp_path / "gdb").write_text("#!/bin/sh\necho ptrace: Operation not permitted")
    (tmp_path / "gdb").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DebugError, match="SYS_PTRACE"):
        crash_site("pass")
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(DebugError, match="lldb"):
        crash_site("pass")
