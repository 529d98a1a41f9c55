"""Imports run one way, and recipes follow one convention."""

import ast
import functools
import sys

import pytest

from support import ROOT
from torchbook.content.catalogue import pages, source_of
from torchbook.content.recipe_bundle import dependencies, files_testing, recipes, source_files

WELL_KNOWN = {"torch", "onnx", "numpy", "scipy", "timm", "tensorboard", "datasets", "utils", "test"}
LATE = {"torch", "torchvision", "onnx", "onnxruntime"}


def imports(tree, at_module_level=False):
    """The absolute names that a module imports, or only those that run when it is imported."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        typing_only = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        if not (at_module_level and (typing_only or isinstance(node, ast.FunctionDef))):
            yield from imports(node, at_module_level)


def packages(names):
    return {name.partition(".")[0] for name in names}


@functools.cache
def modules(recipe):
    return {f: ast.parse(f.read_bytes()) for f in source_files(recipe) if f.suffix == ".py"}


def public_names(recipe):
    tree = modules(recipe)[recipe / "__init__.py" if recipe.is_dir() else recipe]
    (names,) = (n.value for n in tree.body if ast.unparse(n).startswith("__all__ = "))
    return ast.literal_eval(names)


def prints(tree):
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [call.lineno for call in calls if ast.unparse(call.func) == "print"]


def test_the_helpers_see_what_they_should():
    tree = ast.parse("import a.b\ndef f():\n from c import d\n print()")
    assert list(imports(tree)) == ["a.b", "c.d"]
    assert list(imports(tree, at_module_level=True)) == ["a.b"]
    assert prints(tree) == [4]


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_stands_alone(name):
    recipe = recipes()[name]
    assert name not in sys.stdlib_module_names | WELL_KNOWN
    assert files_testing(recipe)
    assert not any(recipe in dependencies(other) for other in dependencies(recipe)), "a cycle"
    for file, tree in modules(recipe).items():
        assert not packages(imports(tree)) & {"torchbook", "recipes", "tools", "matplotlib"}, file
        is_script = any(getattr(node, "name", "") == "main" for node in tree.body)
        assert is_script or not prints(tree), file


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_follows_the_convention(name):
    recipe = recipes()[name]
    public = public_names(recipe)
    for file, tree in modules(recipe).items():
        assert ast.get_docstring(tree), f"{file} does not say what it is for"
        for node in ast.walk(tree):
            assert not isinstance(node, ast.Raise) or "Exception(" not in ast.unparse(node)[:16]
        for node in tree.body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in public:
                assert ast.get_docstring(node), f"{node.name} has no docstring"
            if isinstance(node, ast.FunctionDef) and node.name in public:
                assert len(node.args.defaults) <= 1, f"{node.name} should take options by keyword"


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_imports_only_the_public_names_of_another(name):
    recipe = recipes()[name]
    for file, tree in modules(recipe).items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                target = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                if not target.is_relative_to(recipe):
                    assert target.name in recipes(), f"{file} reaches into {node.module}"
                    public = public_names(recipes()[target.name])
                    assert {alias.name for alias in node.names} <= set(public), file


def test_the_doctor_needs_only_the_standard_library():
    for file, tree in modules(recipes()["doctor"]).items():
        assert packages(imports(tree, at_module_level=True)) <= sys.stdlib_module_names, file
        ast.parse(file.read_bytes(), feature_version=(3, 8))


def test_the_book_imports_no_recipe_and_no_torch_until_it_must():
    for file in (ROOT / "torchbook").rglob("*.py"):
        tree = ast.parse(file.read_bytes())
        early = list(imports(tree, at_module_level=True))
        assert not packages(early) & LATE, file
        assert not [name for name in early if name.startswith("torchbook.recipes")], file
        assert not packages(imports(tree)) & {"recipes", "tools", "benchmarks", "tests"}, file


def test_a_page_imports_only_page_helpers_data_and_recipes():
    allowed = ("torchbook.page", "torchbook.draw", "torchbook.files", "torchbook.recipes.")
    for page in pages():
        names = [n for cell in page.cells("code") for n in imports(ast.parse(source_of(cell)))]
        ours = [name for name in names if packages([name]) & {"torchbook", "tools", "recipes"}]
        assert [name for name in ours if not name.startswith(allowed)] == [], page.topic


def test_no_module_needs_posix_to_be_imported():
    posix = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
    for file in [*(ROOT / "torchbook").rglob("*.py"), *(ROOT / "recipes").rglob("*.py")]:
        early = imports(ast.parse(file.read_bytes()), at_module_level=True)
        assert not packages(early) & posix, file
