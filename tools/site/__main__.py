"""Build the static site: python -m tools.site [FOLDER]."""

import argparse
from pathlib import Path

from tools.site.builder import build, whole_book
from torchbook.errors import TorchbookError, UsageError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.site", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("site"))
    folder = parser.parse_args().folder
    try:
        build(folder, whole_book())
    except (UsageError, OSError) as error:
        parser.error(str(error))
    except TorchbookError as error:
        parser.exit(1, f"{error}\n")
    print(f"To read it: python -m http.server --bind 127.0.0.1 --directory {folder}")


if __name__ == "__main__":
    main()
