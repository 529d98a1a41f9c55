"""Each recipe's source, with the command that copies it, and the list of them all."""

import ast
import itertools
from collections.abc import Iterator
from pathlib import Path

from tools.site.document import RECIPES, Document, blocks, bullets, fenced, literal
from torchbook.content.catalogue import Page
from torchbook.content.ranking import Text
from torchbook.content.recipe_bundle import bundle, recipes, requirements, source_files

_LANGUAGES = {".py": "python", ".toml": "toml", ".md": "markdown", ".cu": "cuda", ".cuh": "cuda"}


def _summary(recipe: Path) -> str:
    main = recipe / "__init__.py" if recipe.is_dir() else recipe
    docstring = ast.get_docstring(ast.parse(main.read_bytes())) or ""
    return " ".join(docstring.partition("\n\n")[0].split())


def _defined_names(files: list[Path]) -> list[str]:
    return [
        node.name
        for file in files
        if file.suffix == ".py"
        for node in ast.parse(file.read_bytes()).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_")
    ]


def _link(name: str) -> str:
    return f"[`{name}`]({name}.html)"


def _recipe(recipe: Path, book: list[Page]) -> Document:
    name, summary, files = recipe.stem, _summary(recipe), source_files(recipe)
    copied = bundle(recipe, with_tests=False)
    needs = requirements(copied)
    others = sorted({Path(file.origin.split("/")[2]).stem for file in copied} - {name})
    facts = {
        "It is explained in": [
            f"[{page.title}](../{page.chapter}/{page.topic}.html)"
            for page in book
            if name in page.recipes
        ],
        "It needs": [f"`{one}`" for one in needs.packages] + list(map(literal, needs.system)),
        "Some of its functions also need": [f"`{one}`" for one in needs.optional_packages],
        "The copy includes": list(map(_link, others)),
    }
    source = blocks(
        f"# Recipe `{name}`",
        summary,
        fenced("sh", f"torchbook copy {name} my_project/"),
        bullets(f"{opening} {', '.join(items)}." for opening, items in facts.items() if items),
        *(
            blocks(
                f"## `{file.relative_to(recipe if recipe.is_dir() else recipe.parent).as_posix()}`",
                fenced(_LANGUAGES.get(file.suffix, "cpp"), file.read_text("utf-8")),
            )
            for file in files
        ),
    )
    defined = _defined_names(files)
    return Document(
        f"recipes/{name}",
        source,
        summary.replace("`", ""),
        "recipe",
        Text([(1, name), (0.5, "\n".join(defined))], summary, defined),
        part=RECIPES,
        in_side_bar=False,
    )


def recipe_documents(book: list[Page]) -> Iterator[Document]:
    yield from (_recipe(recipe, book) for recipe in recipes().values())
    summary = "A recipe is the fix of a page, as code to copy into your project and edit there."
    sections = (
        blocks(
            f"## {chapter.capitalize()}", bullets(f"{_link(r.stem)}: {_summary(r)}" for r in group)
        )
        for chapter, group in itertools.groupby(recipes().values(), lambda one: one.parent.name)
    )
    yield Document(RECIPES.name, blocks("# Recipes", summary, *sections), summary)
