"""`torchbook lab`."""

import argparse
import sys
from pathlib import Path

from torchbook.errors import UsageError
from torchbook.files import CHECKOUT
from torchbook.lab.folder import lay_pages


def main(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.port <= 65535:
        raise UsageError(f"--port must be from 0 to 65535, not {arguments.port}.")
    if CHECKOUT and (arguments.folder is None or arguments.folder.resolve() == CHECKOUT):
        root, index = CHECKOUT, "notebooks/index.ipynb"
    else:
        root, index = (arguments.folder or Path("torchbook-pages")).resolve(), "index.ipynb"
        for name in lay_pages(root):
            print(f"Kept your edited {name}; delete it to get the book's.", file=sys.stderr)
        print(f"The pages are in {root}", file=sys.stderr)

    from torchbook.lab.server import serve  # slow to import, so bad usage is refused first

    serve(root, index, arguments.port, not arguments.no_browser)
    return 0
