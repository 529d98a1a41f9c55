"""The page lint, the markers, and an honest account of what was not run.

Nothing here imports Jupyter: the recipe tests run wherever pytest and torch do.
"""

import compileall
import functools
import importlib.util
import os
import shutil
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

import torchbook
from tools.page_lint import lint
from torchbook.content.catalogue import Page
from torchbook.content.records import records_in
from torchbook.files import CHECKOUT, RECIPE_TESTS
from torchbook.page.local_paths import patterns

GPU_REASON = "needs a GPU"
SEVERAL_GPUS_REASON = "needs a GPU for each"
# A report's measure of rounding differs between CPUs. Its verdict and a real error are compared.
ROUNDING = {
    r"\n> ": " ",  # a quoted message is wrapped, at places that depend on those figures
    r"differs\s+by\s+up\s+to\s+[^()]+\([^()]+\),\s+which\s+rounding\s+explains": "no difference",
    r"\d[\d.e+-]*(?=\s+is\s+allowed)": "rounding",
}
STARTUP = str(Path(__file__).parent / "tests" / "startup")
# The longest files go first and the quickest last, so that the workers finish together.
FIRST = (
    "tests/book/test_copied_recipes.py",
    "tests/book/test_cause_programs.py",
    "tests/site/test_site_markup.py",  # it builds the site, for which no worker should wait later
    "tests/book/",
    "tests/torchbook/",
    "tests/site/",
    "notebooks/deploy/",
    "tests/pages/",
    "notebooks/internals/",
    "notebooks/training/",
)
# glibc hands each large array back to the system, and the next one pays for its pages again.
ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(2**24),
}
# These measure a process's memory or make it crash, so they get the allocator that a reader has.
PLAIN_ALLOCATOR = ("fsdp", "ort_threads", "trilinear", "debug_cpp", "test_cause_programs")
OTHER_GATES = pytest.StashKey[bool]()

if importlib.util.find_spec("torchbook.recipes") is None:  # a checkout that was never installed
    torchbook.__path__.append(str(CHECKOUT))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--require-gpu", action="store_true", help="fail where a GPU is missing")
    parser.addoption(
        "--skip-only-gpu", action="store_true", help="fail where anything but a GPU is missing"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: set on whatever is skipped without a GPU")
    config.addinivalue_line("markers", "recipe: set on the tests that are copied with a recipe")
    config.addinivalue_line("markers", "program(name): skipped unless this program is on the PATH")
    if STARTUP not in (path := os.environ.get("PYTHONPATH", "")):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [path, STARTUP]))
    if getattr(config.option, "nbval_lax", False):
        raise pytest.UsageError("Pages run under strict nbval: use --nbval.")
    if getattr(config.option, "nbval", False):
        config.option.nbval_current_env = True
    if getattr(config.option, "dist", "no") not in ("no", "loadfile"):
        config.option.dist = "loadscope"  # any other mode deals a page's cells to several kernels
        config.option.loadscopereorder = False  # it would go by the number of tests
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # idle threads would starve the workers
        if workers := len(config.option.tx or ()):
            os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // workers, 1)))


def pytest_sessionstart(session: pytest.Session) -> None:
    """With PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the book anew."""
    if sys.dont_write_bytecode and not hasattr(session.config, "workerinput"):
        for folder in ("torchbook", "recipes", "tools"):
            compileall.compile_dir(Path(__file__).parent / folder, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Sets the allocator of the processes that a test or a page starts, unless the user has."""
    is_plain = any(name in item.nodeid for name in PLAIN_ALLOCATOR)
    with pytest.MonkeyPatch.context() as patch:
        for name in () if is_plain or ALLOCATOR.keys() & os.environ.keys() else ALLOCATOR:
            patch.setenv(name, ALLOCATOR[name])
        return (yield)


class LintError(Exception):
    pass


class PageLint(pytest.Item):
    def runtest(self) -> None:
        if problems := lint(Page(self.path)):
            raise LintError("\n".join(problems))

    def repr_failure(self, excinfo: Any, style: Any = None) -> Any:
        if isinstance(excinfo.value, LintError):
            return f"{self.path.name} fails the page lint:\n{excinfo.value}"
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"lint of {self.path.name}"


class LintedPage(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield PageLint.from_parent(self, name="lint")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix == ".ipynb" and file_path.name != "index.ipynb":
        return LintedPage.from_parent(parent, path=file_path)
    return None


def pytest_collectstart(collector: pytest.Collector) -> None:
    if hasattr(collector, "sanitize_patterns"):  # a page under nbval
        collector.sanitize_patterns.update(patterns() | ROUNDING)


def _compare_while_gates_agree(cell: Any) -> None:
    """Once a gate goes another way than when the page was recorded, only assertions are checked."""
    compare = cell.compare_outputs

    def agrees(fresh: list[Any], stored: list[Any]) -> bool:
        if records_in(fresh, "not_run") != records_in(stored, "not_run"):
            cell.parent.stash[OTHER_GATES] = True
        return OTHER_GATES in cell.parent.stash or bool(compare(fresh, stored))

    cell.compare_outputs = agrees


@functools.cache
def _has_gpu_cells(path: Path) -> bool:
    return any(need.startswith("gpu") for need in Page(path).needs)


def pytest_itemcollected(item: pytest.Item) -> None:
    if hasattr(item, "compare_outputs"):  # a cell under nbval
        _compare_while_gates_agree(item)
    # Recipe tests are copied out of the book, so they say skipif and need no marker of ours.
    reasons = [str(mark.kwargs.get("reason")) for mark in item.iter_markers("skipif")]
    gated = item.path.suffix == ".ipynb" and _has_gpu_cells(item.path)
    if gated or any(reason.startswith(GPU_REASON) for reason in reasons):
        item.add_marker("gpu")
    if item.path.is_relative_to(RECIPE_TESTS):
        item.add_marker("recipe")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    def turn(item: pytest.Item) -> int:
        return next(n for n, start in enumerate([*FIRST, ""]) if item.nodeid.startswith(start))

    if hasattr(config, "workerinput"):
        items.sort(key=turn)


def pytest_runtest_setup(item: pytest.Item) -> None:
    for mark in item.iter_markers("program"):
        if shutil.which(mark.args[0]) is None:
            pytest.skip(f"needs the program {mark.args[0]}")


def _forbidden(why: str, config: pytest.Config) -> bool:
    if why.startswith(GPU_REASON):  # one GPU meets --require-gpu
        return config.getoption("--require-gpu") and not why.startswith(SEVERAL_GPUS_REASON)
    return bool(config.getoption("--skip-only-gpu"))


def _skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(report.longrepr)
    return reason.removeprefix("Skipped: ")


def _fail(report: pytest.TestReport | pytest.CollectReport, why: str) -> None:
    report.outcome, report.longrepr = "failed", f"Not run, and this run requires it: {why}"


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if report.skipped and _forbidden(_skip_reason(report), collector.config):
        _fail(report, _skip_reason(report))
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """nbval counts a gated cell as passed. Here it becomes a skip, or a failure if forbidden."""
    report = yield
    if report.when == "call" and report.passed:
        gates = records_in(getattr(item, "test_outputs", None) or [], "not_run")
        gates += [value for name, value in item.user_properties if name == "not_run"]  # type: ignore[misc]
        if gates:
            gates.sort(key=lambda gate: not _forbidden(gate["why"], item.config))
            reason = "; ".join(f"{gate['why']}: {gate['what']}" for gate in gates)
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, reason)
    if report.skipped and not hasattr(report, "wasxfail"):
        why = _skip_reason(report)
        if _forbidden(why, item.config):
            _fail(report, why)
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    skipped = terminalreporter.stats.get("skipped", [])
    if skipped:
        terminalreporter.section("not run")
    places = [(report.nodeid.partition("[")[0], _skip_reason(report)) for report in skipped]
    for place, why in sorted(set(places)):
        count = places.count((place, why))
        terminalreporter.line(f"{place}{f' ({count} cases)' * (count > 1)}: {why}")
