"""A recipe's files as they must be outside the book: laid out, with their imports rewritten."""

import ast
import functools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from torchbook.content.catalogue import CHAPTERS, pages
from torchbook.errors import TorchbookError, UsageError, unknown_name
from torchbook.files import RECIPE_TESTS, RECIPES

SOURCE_SUFFIXES = {".py", ".cpp", ".cu", ".cuh", ".h", ".toml", ".md"}
_DISTRIBUTIONS = {"PIL": "pillow", "google": "protobuf", "yaml": "pyyaml"}
# What imports cannot tell, a recipe states in a comment: `# Needs from pip: onnxscript`.
_STATED_NEED = re.compile(r"^# Needs from (pip|the system): (.+)$", re.MULTILINE)
_BOOK_MODULE = re.compile(r"\btorchbook\.recipes\.\w+\.(\w+)")
_BOOK_CHAPTER_IMPORT = re.compile(r"\bfrom torchbook\.recipes\.\w+ import (\w+)( as \w+)?$", re.M)


@dataclass(frozen=True)
class BundledFile:
    target: PurePosixPath
    """Relative to the destination."""
    origin: str
    """The file's path in the book's repository."""
    text: str


def recipes() -> dict[str, Path]:
    """Each recipe's module or package folder, by name."""
    return {
        path.stem: path
        for chapter in CHAPTERS
        for path in sorted((RECIPES / chapter).glob("[!_.]*"))
        if _is_package(path) or (path.suffix == ".py" and not _is_package(path.with_suffix("")))
    }


def _is_package(path: Path) -> bool:
    return (path / "__init__.py").exists()


def find_recipe(name: str) -> Path:
    known = recipes()
    if name.removesuffix(".py") in known:
        return known[name.removesuffix(".py")]
    for page in pages():
        if page.topic == name:
            offer = ", ".join(page.recipes) or "none: the page's answer is a line of PyTorch"
            raise UsageError(f"{name!r} is a page. Its recipe is {offer}.")
    raise unknown_name("recipe", name, known)


def source_files(recipe: Path) -> list[Path]:
    if recipe.is_file():
        return [recipe]
    return [
        path
        for path in sorted(recipe.rglob("*"))
        if path.suffix in SOURCE_SUFFIXES and path.relative_to(recipe).parts[0] != "build"
    ]


def files_testing(recipe: Path) -> list[Path]:
    """`test_NAME.py` and `test_NAME_*.*`, unless the file belongs to a longer-named recipe."""

    def owner(test: Path) -> str:
        owners = [name for name in recipes() if f"{test.stem}_".startswith(f"test_{name}_")]
        return max(owners, key=len, default="")

    candidates = sorted((RECIPE_TESTS / recipe.parent.name).glob(f"test_{recipe.stem}*.*"))
    return [test for test in candidates if owner(test) == recipe.stem]


@functools.lru_cache(maxsize=1024)
def _relative_nodes(source: bytes) -> tuple[ast.ImportFrom, ...]:
    """Kept, as many recipes need the same few, and a bundle asks twice about each file."""
    nodes = ast.walk(ast.parse(source))
    return tuple(node for node in nodes if isinstance(node, ast.ImportFrom) and node.level)


def _relative_imports(file: Path) -> Iterator[tuple[int, str, list[str]]]:
    """Each relative import of `file`: its line, the recipe it reaches and the module below that."""
    if file.suffix != ".py":
        return
    package = file.parent.relative_to(RECIPES).parts
    for node in _relative_nodes(file.read_bytes()):
        base = package[: len(package) - node.level + 1]
        reached = [*base, *(node.module.split(".") if node.module else [])]
        if len(reached) < 2:
            raise TorchbookError(f"{file.name}:{node.lineno} must import names from a recipe.")
        yield node.lineno, reached[1], reached[2:]


def dependencies(recipe: Path) -> list[Path]:
    """The other recipes that `recipe` imports, directly or not."""
    known, found = recipes(), [recipe]
    for member in found:
        for file in source_files(member):
            reached = {known[name] for _, name, _ in _relative_imports(file)}
            found.extend(sorted(reached - set(found)))
    return found[1:]


def _relinked(file: Path, target: PurePosixPath, main: str) -> str:
    """The text of `file`, with relative imports that hold once it lies at `target`."""
    lines = file.read_text(encoding="utf-8").split("\n")
    here = list(target.parent.parts[1:])
    for line, name, below in _relative_imports(file):
        there = below if name == main else [name, *below]
        shared = 0
        while shared < min(len(here), len(there)) and here[shared] == there[shared]:
            shared += 1
        module = "." * (len(here) - shared + 1) + ".".join(there[shared:])
        lines[line - 1] = re.sub(r"from \.[\w.]* ", f"from {module} ", lines[line - 1], count=1)
    return "\n".join(lines)


def _standalone_test(text: str, main: str) -> str:
    def module(name: str) -> str:
        return main if name == main else f"{main}.{name}"

    def whole_module(match: re.Match[str]) -> str:
        statement = "import" if match[1] == main else f"from {main} import"
        return f"{statement} {match[1]}{match[2] or ''}"

    text = _BOOK_CHAPTER_IMPORT.sub(whole_module, text)
    return _BOOK_MODULE.sub(lambda match: module(match[1]), text)


def bundle(recipe: Path, with_tests: bool) -> list[BundledFile]:
    """One file if the recipe is one that stands alone, else a package with all that it needs."""
    name, others = recipe.stem, dependencies(recipe)
    if recipe.is_dir():
        targets = {
            f: PurePosixPath(name, *f.relative_to(recipe).parts) for f in source_files(recipe)
        }
        if (script := recipe.with_suffix(".py")).exists():  # for `python NAME.py`
            targets[script] = PurePosixPath(script.name)
    else:
        targets = {recipe: PurePosixPath(f"{name}/__init__.py" if others else recipe.name)}
    for other in others:
        for file in source_files(other):
            targets[file] = PurePosixPath(name, *file.relative_to(other.parent).parts)
    files = [
        BundledFile(
            target, f"recipes/{file.relative_to(RECIPES).as_posix()}", _relinked(file, target, name)
        )
        for file, target in targets.items()
    ]
    for test in files_testing(recipe) if with_tests else []:
        origin = f"tests/recipes/{test.relative_to(RECIPE_TESTS).as_posix()}"
        text = _standalone_test(test.read_text(encoding="utf-8"), name)
        files.append(BundledFile(PurePosixPath(test.name), origin, text))
    return files


@dataclass(frozen=True)
class Requirements:
    packages: list[str]
    optional_packages: list[str]
    """Imported only inside the functions that use them."""
    system: list[str]


def _imported_packages(nodes: list[ast.stmt] | Iterator[ast.AST]) -> set[str]:
    modules = []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.append(node.module)
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    return {_DISTRIBUTIONS.get(package, package) for package in packages}


def requirements(files: list[BundledFile]) -> Requirements:
    always: set[str] = set()
    anywhere: set[str] = set()
    system: list[str] = []
    own = {part.removesuffix(".py") for file in files for part in file.target.parts}
    for file in files:
        if file.target.suffix != ".py":
            continue
        tree = ast.parse(file.text)
        always |= _imported_packages(tree.body) - own
        anywhere |= _imported_packages(ast.walk(tree)) - own
        for source, stated in _STATED_NEED.findall(file.text):
            if source == "pip":
                always.update(stated.split())
            elif stated not in system:
                system.append(stated)
    return Requirements(sorted(always), sorted(anywhere - always), system)
