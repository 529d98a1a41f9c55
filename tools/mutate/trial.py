"""A scratch install of the book, in which a fault can be planted without touching the checkout."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from tools.mutate.faults import Fault
from torchbook.content.catalogue import pages
from torchbook.content.recipe_bundle import files_testing
from torchbook.errors import TorchbookError
from torchbook.files import CAUSES, DATA, NOTEBOOKS, PACKAGE, RECIPE_TESTS, RECIPES

TIME_LIMIT = 400


@contextlib.contextmanager
def _time_limit(group: int) -> Iterator[None]:
    """Kill a process group when time runs out, or else what is left of it at the end."""

    def kill() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)

    timer = threading.Timer(TIME_LIMIT, kill)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        kill()


class Trial:
    def __init__(self, folder: Path) -> None:
        self.folder, self.book = folder, folder / "torchbook"
        parts = {"": PACKAGE, "recipes": RECIPES, "notebooks": NOTEBOOKS, "data": DATA}
        for name, source in (parts | {"causes": CAUSES, "recipe_tests": RECIPE_TESTS}).items():
            shutil.copytree(source, self.book / name, ignore=shutil.ignore_patterns("__pycache__"))
        self._server = self._start("-P", str(Path(__file__).with_name("pytest_server.py")))

    def _start(self, *words: str) -> subprocess.Popen[str]:
        env = os.environ | {
            "PYTHONPATH": str(self.folder),
            "PYTHONDONTWRITEBYTECODE": "1",  # a fault can keep a file's size and its second
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        return subprocess.Popen(
            [sys.executable, *words],
            cwd=self.folder,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )

    def close(self) -> None:
        self._server.communicate()

    def failing_tests(self, tests: list[str]) -> list[str]:
        """The first test that fails; or all of them, if the run crashed or hung."""
        log, requests, answers = self.folder / "log", self._server.stdin, self._server.stdout
        assert requests and answers
        words = [str(log), "-xq", "--tb=no", "--rootdir=.", *tests]
        print(json.dumps(words), file=requests, flush=True)
        with _time_limit(int(answers.readline())):
            status = int(answers.readline())
        named = re.findall(r"^(?:FAILED|ERROR) ([^\s\[]+)", log.read_text(errors="replace"), re.M)
        return [] if status == 0 else named[:1] or tests

    def failing_pages(self, topics: list[str]) -> list[str]:
        child = self._start("-m", "torchbook", "check", "--json", *topics)
        with _time_limit(child.pid):
            report, _ = child.communicate()
        if not report:
            return topics
        return [result["topic"] for result in json.loads(report) if result["status"] == "changed"]

    def catchers(self, recipe: Path, fault: Fault) -> list[str]:
        """The tests, or else the pages, that fail with the fault in place."""
        tests = [
            f"torchbook/recipe_tests/{file.relative_to(RECIPE_TESTS).as_posix()}"
            for file in files_testing(recipe)
            if file.suffix == ".py"
        ]
        topics = [page.topic for page in pages() if recipe.stem in page.recipes]
        target = self.book / "recipes" / fault.file.relative_to(RECIPES)
        original = target.read_bytes()
        target.write_bytes(fault.source)
        try:
            return self.failing_tests(tests) or self.failing_pages(topics)
        finally:
            target.write_bytes(original)

    def require_sound(self, catchers: set[str]) -> None:
        """A check that also fails without the fault has caught nothing."""
        tests = sorted(name for name in catchers if ".py" in name)
        topics = sorted(catchers.difference(tests))
        failing = (tests and self.failing_tests(tests)) or (topics and self.failing_pages(topics))
        if failing:
            raise TorchbookError(f"{failing[0]} fails with no fault planted.")
