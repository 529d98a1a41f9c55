"""Where the book's content lies, and how files are written."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
CHECKOUT = None if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent

NOTEBOOKS = (CHECKOUT or PACKAGE) / "notebooks"
RECIPES = (CHECKOUT or PACKAGE) / "recipes"
CAUSES = (CHECKOUT or PACKAGE) / "causes"
DATA = (CHECKOUT or PACKAGE) / "data"
RECIPE_TESTS = CHECKOUT / "tests" / "recipes" if CHECKOUT else PACKAGE / "recipe_tests"


def write_atomically(path: Path, content: str | bytes) -> None:
    """Readers of `path` see the old content or the new, never a part."""
    from torchbook.recipes.environment.scratch_beside import replacing

    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
