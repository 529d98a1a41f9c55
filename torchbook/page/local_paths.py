"""Paths that differ between machines, and what stored pages show in their place."""

import re
import sys
import sysconfig
import tempfile
from pathlib import Path

from torchbook.files import CHECKOUT, PACKAGE


def patterns() -> dict[str, str]:
    """Regular expressions and their replacements, in the order to apply them."""
    places = {
        str(PACKAGE if CHECKOUT is None else ""): "[torchbook]",
        sysconfig.get_path("purelib"): "[site-packages]",
        **{path: "[site-packages]" for path in sys.path if Path(path).name == "site-packages"},
        sys.prefix: "[environment]",
        str(CHECKOUT or ""): "[torchbook]",
        sys.base_prefix: "[python]",
    }
    temporary = re.escape(tempfile.gettempdir())
    start, end = r"(?<![\w.\]/])", r"(?![\w.-])"
    rules = {
        re.escape(path) + end: name for path, name in places.items() if len(Path(path).parts) > 2
    }
    rules[rf"{temporary}/ipykernel_\d+/\d+\.py"] = "[cell]"
    rules[rf"{temporary}/(?:torchbook-|tmp)\w+"] = "[temporary]"
    rules[start + re.escape(f"{Path.home()}/")] = "~/"
    return rules


def without_local_paths(text: str) -> str:
    for pattern, replacement in patterns().items():
        text = re.sub(pattern, replacement, text)
    return text
