import importlib
import json
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from torchbook.recipes.training.script_runner import (
    AfterImport,
    Finding,
    Hook,
    Patch,
    Place,
    Program,
    around_compiled_code,
    call_path,
    caller_file,
    check_destination,
    has_other_threads,
    here,
    is_users,
    maker_of,
    run,
    wrapped,
    write_report,
)


def test_a_patch_is_lifted_unless_another_lies_over_it():
    class Base:
        value = "inherited"

    class Owner(Base):
        pass

    patch = Patch(Owner, "value", "ours")
    assert Owner.value == "ours"
    patch.lift()
    assert "value" not in vars(Owner)
    patch.apply()
    Owner.value = "a library's"
    patch.lift()
    assert Owner.value == "a library's"


def test_an_action_waits_for_the_whole_import(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("last = 1")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    wait = AfterImport("late_module", lambda module: seen.append(module.last))
    assert seen == []
    importlib.import_module("late_module")
    del sys.modules["late_module"]
    assert seen == [1] and wait not in sys.meta_path


def test_the_users_line_is_found_behind_a_library():
    place = json.loads("{}", object_hook=lambda _: here())
    assert place == (__file__, sys._getframe().f_lineno - 1)
    assert not is_users(json.__file__) and not is_users(pytest.__file__)


def test_only_an_earlier_report_may_be_replaced(tmp_path):
    write_report({"a": 1}, file := tmp_path / "new" / "report.json")
    check_destination(file, {"a"}, kind="test")
    with pytest.raises(ValueError, match="is no test's report"):
        check_destination(file, {"b"}, kind="test")


RUNNER = f"""
import sys
import {run.__module__.rpartition(".")[0]} as runner
options = runner.parser_for("watch", "", steps="").parse_args()
program = runner.Program(options.words[0], options.is_module, options.words[1:])
program.enter("watch")
ending = runner.run(program)
sys.stdout.flush()
if ending.status == 130:
    runner.end_as_interrupted()
sys.exit(ending.status)
"""
SELF_PORTRAIT = """
import atexit, sys
atexit.register(print, "at exit")
print(__name__, __file__, sys.argv, sys.path[0])
"""


def python(folder, *words):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    env["PYTHONSAFEPATH"] = ""
    done = subprocess.run(
        [sys.executable, *words], cwd=folder, env=env, capture_output=True, text=True, timeout=60
    )
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        (["app/train.py", "--steps", "3"], ""),
        (["-m", "app.train", "a"], "sys.exit(3)"),
        (["app/train.py"], "sys.exit()"),
        (["app/train.py"], "sys.exit('no data')"),
        (["app/train.py"], "def step():\n    1 / 0\nstep()"),
        pytest.param(
            ["app/train.py"],
            "raise KeyboardInterrupt",
            marks=pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals"),
        ),
    ],
)
def test_a_program_runs_and_ends_as_it_does_under_python(tmp_path, words, ending):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "train.py").write_text(SELF_PORTRAIT + ending)
    (tmp_path / "watch.py").write_text(RUNNER)
    expected = python(tmp_path, *words)
    assert "at exit" in expected[1]
    assert python(tmp_path, "watch.py", *words) == expected


@pytest.mark.parametrize(
    ("target", "is_module", "cause"),
    [
        ("absent.py", False, "not a file"),
        ("train.ipynb", False, r"with watch\(\)"),
        ("absent_package.train", True, "no module"),
        (".train", True, "no module"),
    ],
)
def test_what_cannot_be_run_is_refused(monkeypatch, target, is_module, cause):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with pytest.raises(ValueError, match=cause):
        Program(target, is_module, []).enter("watch")


@pytest.mark.parametrize("is_module", [False, True])
def test_an_installed_program_is_the_users_once_it_is_run(tmp_path, monkeypatch, is_module):
    script = tmp_path / "site-packages" / "installed_trainer" / "__init__.py"
    script.parent.mkdir(parents=True)
    script.touch()
    monkeypatch.setattr(sys, "path", ["", str(script.parents[1]), *sys.path])
    assert not is_users(str(script))
    Program("installed_trainer" if is_module else str(script), is_module, []).enter("watch")
    assert is_users(str(script)) and not is_users(str(script.parents[1] / "library.py"))


@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_folder_of_installed_packages_is_no_users_unless_it_holds_the_script(
    tmp_path, monkeypatch, position
):
    (tmp_path / "library-1.0.dist-info").mkdir()
    folders = ["", ""]
    folders.insert(position, str(tmp_path))
    monkeypatch.setattr(sys, "path", folders)
    assert is_users(str(tmp_path / "library.py")) == (position == 0)


def test_a_cell_is_the_users_code_and_generated_code_is_not():
    assert is_users("<stdin>") and is_users("<ipython-input-3>")
    assert not is_users("<frozen runpy>") and not is_users("<eval_with_key>.4")
    assert not is_users(run.__code__.co_filename)


@pytest.mark.parametrize("command", ["-c", "train.py"])
def test_a_string_is_the_users_code_only_under_python_c(monkeypatch, command):
    monkeypatch.setattr(sys, "argv", [command])
    assert is_users.__wrapped__("<string>") == (command == "-c")


def test_a_report_needs_a_folder_that_can_be_written(tmp_path):
    check_destination(tmp_path / "new" / "report.json", {"a"}, kind="test")
    (tmp_path / "file").touch()
    check_destination(tmp_path / "file", {"a"}, kind="test")
    with pytest.raises(ValueError, match="cannot be written"):
        check_destination(tmp_path / "file" / "report.json", {"a"}, kind="test")


def test_a_lifted_patch_gives_back_the_owners_value_and_can_be_applied_again():
    owner = SimpleNamespace(value="own")
    patch = Patch(owner, "value", "ours")
    patch.lift()
    assert owner.value == "own"
    patch.apply()
    assert owner.value == "ours"


def test_a_hook_is_lifted_and_applied_again_with_its_options():
    layer, seen = torch.nn.Identity(), []
    hook = Hook(
        layer.register_forward_pre_hook(lambda *call: seen.append(call[2]), with_kwargs=True)
    )
    hook.lift()
    layer(input=1)
    assert not layer._forward_pre_hooks_with_kwargs
    hook.apply()
    layer(input=2)
    assert seen == [{"input": 2}]


def test_compiled_code_runs_between_enter_and_what_it_returns():
    events = []

    def enter():
        events.append("enter")
        return lambda: events.append("leave")

    patch = around_compiled_code(importlib.import_module("torch._dynamo.eval_frame"), enter)
    try:
        compiled = torch.compile(lambda x: x + 1, backend="eager")
    finally:
        patch.lift()
    assert compiled(torch.ones(())) == 2 and events == ["enter", "leave"]


def test_an_action_runs_at_once_for_a_loaded_module_and_never_once_cancelled(tmp_path, monkeypatch):
    for name in ("awaited_module", "other_module"):
        (tmp_path / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    seen, finders = [], sys.meta_path.copy()
    AfterImport("json", seen.append)
    wait = AfterImport("awaited_module", seen.append)
    assert wait.find_spec("other_module", None) is None
    wait.cancel()
    importlib.import_module("awaited_module")
    del sys.modules["awaited_module"]
    assert seen == [json] and sys.meta_path == finders


def test_the_last_finder_is_asked_for_an_awaited_module(tmp_path, monkeypatch):
    (tmp_path / "far_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [importlib.machinery.PathFinder])
    seen = []
    AfterImport("far_module", seen.append)
    importlib.import_module("far_module")
    assert seen == [sys.modules.pop("far_module")]


def test_a_finding_shows_its_line_of_code_and_each_field(tmp_path):
    (script := tmp_path / "train.py").write_text("first()\nsecond()\n")
    fields = ("the-cause", "the-fix", "the-topic")
    words = str(Finding("id", None, str(script), 2, *fields)).split()
    assert {f"{script}:2", "second()", *fields} <= set(words)
    assert "<cell>" not in str(Finding("id", None, "<cell>", 2, *fields))
    assert (str(Place(str(script), 2)), str(Place("<cell>", 2))) == ("train.py:2", "line 2")


def test_wrapped_text_is_whole_and_cannot_steer_a_terminal():
    lines = wrapped("> ", "word " * 30 + "\x1bend").splitlines()
    assert " ".join(lines).split() == [">", *["word"] * 30, "end"]
    assert max(map(len, lines)) <= 100


def test_the_maker_of_a_thing_is_the_line_outside_its_constructors():
    class Base:
        def __init__(self):
            self.maker = maker_of(self)

    class Child(Base):
        def __init__(self):
            super().__init__()

    assert Child().maker == (__file__, sys._getframe().f_lineno)


def test_a_call_is_known_by_its_file_and_the_lines_that_led_to_it():
    def step():
        return call_path()

    first, again = [step() for _ in range(2)]
    elsewhere = [step() for _ in range(2)]
    assert first == again and first != elsewhere[0]
    assert caller_file() == __file__


def test_only_a_thread_in_the_users_code_counts_as_another():
    started, done = threading.Event(), threading.Event()
    library = threading.Thread(target=done.wait, daemon=True)
    users = threading.Thread(target=lambda: started.set() or done.wait(), daemon=True)
    try:
        library.start()
        assert not has_other_threads()
        users.start()
        assert started.wait(10) and has_other_threads()
    finally:
        done.set()
    library.join()
    users.join()
