"""The command runs a script as Python does, and follows it into other processes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from torchbook.recipes.training import audit

HOME = Path(audit.__file__).parents[audit.__name__.count(".") + 1]
TRAIN = """
import torch

def train(model, clears=True):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(8, 4, 8):
        if clears:
            optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
"""
STEP_LINE = 10


def python(folder, *words):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HOME)]))
    (scratch := folder / "tmp").mkdir(exist_ok=True)
    changes = {"PYTHONPATH": path, "TMPDIR": str(scratch), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *words],
        cwd=folder,
        env=os.environ | changes,
        capture_output=True,
        text=True,
        timeout=300,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
    )
    assert not list(scratch.glob("audit-*"))
    return done


def audited(folder, source, *words):
    (folder / "train.py").write_text(source, "utf-8")
    done = python(folder, "-m", audit.__name__, "--report", "out/report.json", "train.py", *words)
    return done, json.loads((folder / "out/report.json").read_bytes())


def places(report):
    assert "A fault" not in json.dumps(report)
    return [(one["id"], one["line"]) for one in report["findings"]]


SEES = """
import atexit, os, signal, sys, threading, time
main = sys.modules["__main__"]
print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
print(vars(main) is globals(), sorted(globals()), "torch" in sys.modules, sys.stdout.errors)
print(signal.getsignal(signal.SIGTERM), sorted(os.environ))
atexit.register(print, "last")
threading.Thread(target=lambda: (time.sleep(0.1), print("late"))).start()
os.chdir("my code")
sys.exit(7)
"""


@pytest.mark.parametrize("target", [["my code/tool.py"], ["-m", "my code.tool"]])
def test_the_script_sees_what_python_would_show_it(target, tmp_path):
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code/tool.py").write_text(SEES)
    words = [*target, "--steps", "-m", "--", "--help", "a b"]
    plain = python(tmp_path, *words)
    watched = python(tmp_path, "-m", audit.__name__, "--report", "report.json", *words)
    assert (watched.returncode, watched.stdout) == (plain.returncode, plain.stdout)
    assert plain.returncode == 7 and plain.stdout.endswith("late\nlast\n")
    assert json.loads((tmp_path / "report.json").read_bytes())["checked"] == []


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n    1 / 0\nf()",
        "import sys; sys.exit('no data')",
        "print(",
        "\ufeffprint('é')\r\n",
    ],
)
def test_an_ending_reads_as_it_does_under_python(source, tmp_path):
    watched, _ = audited(tmp_path, source)
    plain = python(tmp_path, "train.py")
    assert (watched.returncode, watched.stdout) == (plain.returncode, plain.stdout)
    assert watched.stderr.startswith(plain.stderr)


def test_ctrl_c_still_gives_the_report_and_settings_before_torch_hold(tmp_path):
    first = "import os, signal; os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '1'"
    last = "train(torch.nn.Linear(8, 1), False)\nprint(torch.get_num_threads())\n"
    done, report = audited(tmp_path, f"{first}{TRAIN}{last}signal.raise_signal(signal.SIGINT)")
    assert (done.returncode, done.stdout) == (-signal.SIGINT, "1\n")
    assert places(report) == [("gradients-never-cleared", STEP_LINE)]
    assert set(report["findings"][0]) == {"id", "module", "file", "line", "cause", "fix", "topic"}


SPAWNS = """
class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.generator = torch.Generator()
    def __getstate__(self):
        return {}
    def __setstate__(self, state):
        self.__init__()
    def __len__(self):
        return 16
    def __getitem__(self, index):
        return torch.randn(8, generator=self.generator)

def rank():
    train(torch.nn.Linear(8, 1), False)

if __name__ == "__main__":
    for how in ("spawn", "fork"):
        torch.multiprocessing.get_context(how).Process(target=rank).start()
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"num_workers": 2, "multiprocessing_context": "spawn"}
    for x in torch.utils.data.DataLoader(Noisy(), 4, **options):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
"""


def test_children_and_spawned_workers_give_one_report(tmp_path):
    done, report = audited(tmp_path, TRAIN + SPAWNS)
    found = dict(places(report))
    assert found.keys() == {"gradients-never-cleared", "workers-repeat-random-numbers"}
    assert found["gradients-never-cleared"] == STEP_LINE
    assert done.returncode == 1 and done.stderr.count("Finding:") == 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "give a script"),
        (["gone.py"], "gone.py is not a file"),
        (["-m", "gone"], "no module is named 'gone'"),
        (["page.ipynb"], "with audit():"),
        (["--steps", "0", "train.py"], "from 5 on"),
        (["--report", "train.py", "train.py"], "is no audit's report"),
        (["--report", "pipe", "train.py"], "is no audit's report"),
        (["--report", "train.py/report.json", "train.py"], "cannot be written"),
    ],
)
def test_bad_usage_runs_nothing_and_loses_nothing(words, cause, tmp_path):
    (tmp_path / "train.py").write_text("print('ran')")
    os.mkfifo(tmp_path / "pipe")
    done = python(tmp_path, "-m", audit.__name__, *words)
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr
    assert (tmp_path / "train.py").read_text() == "print('ran')"
