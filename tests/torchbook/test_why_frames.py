"""What `why` reads from the frames: two packages that do not fit, and whose line called what."""

import json
import sys

import pytest

from support import python
from torchbook.why import explain
from torchbook.why.guesses import guess

PACKAGES = "/env/lib/python3.11/site-packages"
LACKING = "ImportError: cannot import name 'Gadget' from 'accelerate.utils'"


def traceback(message, *frames, packages=PACKAGES):
    """Each frame is a file below `packages` and its code. The user's own line comes first."""
    lines = ["Traceback (most recent call last):", '  File "train.py", line 7, in <module>']
    lines.append("    start(model)")
    for file, code in frames:
        lines += [f'  File "{packages}/{file}", line 3, in run', f"    {code}"]
    return "\n".join([*lines, message])


def install(folder, name, version, *requirements):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir(parents=True)
    requires = "".join(f"Requires-Dist: {one}\n" for one in requirements)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{requires}")
    (folder / f"{name}.py").write_text("raise SystemExit('it was imported')")


@pytest.mark.parametrize(
    ("message", "frames", "user", "name", "owner"),
    [
        (
            LACKING,
            [("peft/a.py", "from accelerate.utils import Gadget")],
            "peft",
            "Gadget",
            "accelerate",
        ),
        (
            "AttributeError: module 'timm.data' has no attribute 'gadget'",
            [("open_clip/a.py", "timm.data.gadget()")],
            "open_clip",
            "timm.data.gadget",
            "timm",
        ),
        (
            "ModuleNotFoundError: No module named 'diffusers.gadget'",
            [("optimum/a.py", "import diffusers.gadget")],
            "optimum",
            "the module diffusers.gadget",
            "diffusers",
        ),
        (
            "TypeError: Accelerator.__init__() got an unexpected keyword argument 'gadget'",
            [("transformers/trainer.py", "self.accelerator = Accelerator(")],
            "transformers",
            "the argument gadget of Accelerator.__init__",
            "accelerate",
        ),
        (
            "AttributeError: module 'torch' has no attribute 'gadget'",
            [
                ("diffusers/a.py", "torch.gadget"),
                ("torch/__init__.py", "raise AttributeError(text)"),
            ],
            "diffusers",
            "torch.gadget",
            "torch",
        ),
    ],
)
def test_both_packages_are_named_from_the_frames(message, frames, user, name, owner):
    (answer,) = explain(traceback(message, *frames))
    assert f"{user} expects {name}, which the installed {owner} lacks" in answer.cause
    assert owner in answer.fixes[0] and user.replace("_", "-") in answer.fixes[0]


@pytest.mark.parametrize(
    ("message", "frames"),
    [
        ("ImportError: cannot import name 'escape' from 'jinja2'", [("flask/a.py", "import b")]),
        ("ImportError: cannot import name 'Net' from 'models'", []),
        ("ImportError: cannot import name 'AutoThing' from 'timm' (/home/me/timm.py)", []),
        ("ImportError: cannot import name 'a' from partially initialized module 'peft'", []),
        ("AttributeError: 'TrainingArguments' object has no attribute 'lerning_rate'", []),
        ("AttributeError: 'NoneType' object has no attribute 'shape'", [("peft/a.py", "x.shape")]),
    ],
)
def test_a_missing_name_is_not_always_a_drift(message, frames):
    assert explain(traceback(message, *frames)) == []


def test_a_package_that_lacks_its_own_name_is_damaged_and_has_not_drifted():
    (answer,) = explain(traceback(LACKING, ("accelerate/a.py", "from .utils import Gadget")))
    assert answer.id == "package-half-installed"


def test_a_library_that_only_hands_an_argument_on_is_not_blamed():
    message = "TypeError: build() got an unexpected keyword argument 'gadget'"
    assert explain(traceback(message, ("timm/a.py", "return build(name, **kwargs)"))) == []
    (answer,) = explain(traceback(message, ("timm/a.py", "return build(name, gadget=1)")))
    assert answer.id == "callee-of-another-age" and "installed timm" in answer.fixes[0]


@pytest.mark.parametrize(
    ("requirement", "verdict"),
    [
        ("accelerate>=1.2", 'which 0.9 does not meet. Run pip install "accelerate>=1.2"'),
        ("accelerate>=0.5", "asks for accelerate>=0.5, which is met"),
        ("accelerate>=1.2; python_version < '3'", "states no requirement on accelerate"),
    ],
)
def test_versions_come_from_the_environment_of_the_traceback(requirement, verdict, tmp_path):
    packages = tmp_path / "site-packages"
    install(packages, "peft", "0.7", requirement)
    install(packages, "accelerate", "0.9")
    text = traceback(LACKING, ("peft/a.py", "import b"), packages=packages)
    run = python("-m", "torchbook", "why", "--json", text)
    installed = json.loads(run.stdout)[0]["installed"]
    assert "The environment of the traceback has peft 0.7 and accelerate 0.9" in installed
    assert verdict in installed


def test_versions_of_another_machine_are_not_passed_off_as_its_own(tmp_path, monkeypatch):
    install(tmp_path, "peft", "0.7")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (answer,) = explain(traceback(LACKING, ("peft/a.py", "import b")))
    assert "may not be the one that failed, has peft 0.7" in answer.installed


@pytest.mark.parametrize(
    ("frames", "call"),
    [
        ([("peft/a.py", "a()")], "called peft, which raised the error"),
        (
            [("trl/a.py", "a()"), ("triton/b.py", "b()")],
            "called trl, and the error arose in triton",
        ),
        ([], "The traceback ends at this line of yours"),
    ],
)
def test_an_unknown_error_is_traced_to_the_line_of_the_user(frames, call):
    found = guess(traceback("ValueError: the gadget is out of order", *frames))
    assert call in found.call and found.frame == ("train.py", 7, "start(model)")


@pytest.mark.parametrize(
    ("message", "topics"),
    [
        ("TypeError: unexpected type fp8e5 and fp8e5 in this operator", []),
        ("AttributeError: 'Inspector' object has no attribute 'inspect'", []),
        ("KeyError: 'loss'", []),
        ("ValueError: sampler should not be set after DataLoader is initialized", ["dataloader"]),
    ],
)
def test_a_page_is_offered_only_if_the_error_names_its_subject(message, topics):
    assert [page.topic for page in guess(traceback(message)).pages] == topics
