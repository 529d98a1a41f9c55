"""`torchbook list`."""

import argparse
import itertools
import json

from torchbook.content.catalogue import pages


def main(arguments: argparse.Namespace) -> int:
    book = pages()
    if arguments.json:
        print(json.dumps([page.describe() for page in book], indent=2))
        return 0
    width = max(len(page.topic) for page in book)
    for chapter, group in itertools.groupby(book, key=lambda page: page.chapter):
        print(chapter)
        for page in group:
            recipes = "" if page.recipes == [page.topic] else ", ".join(page.recipes) or "none"
            note = f"  [recipe: {recipes}]" if recipes else ""
            print(f"  {page.topic:{width}}  {page.title.replace('`', '')}{note}")
    print("\nA page's recipe has the page's name, unless another is given.")
    return 0
