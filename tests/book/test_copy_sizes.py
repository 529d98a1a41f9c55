"""A small recipe stays small when it is copied, and the page of a large one says that it is not."""

import json
import re

import pytest

from torchbook.commands.copy import LARGE
from torchbook.content.catalogue import pages
from torchbook.content.recipe_bundle import bundle, dependencies, recipes

DEPLOY = {name: path for name, path in recipes().items() if path.parent.name == "deploy"}
SMALL = ["adaptive_pool", "custom_op", "detection_nms", "kv_cache", "preprocessing"]
SMALL += ["same_padding", "upsample"]


def lines(name):
    return sum(len(file.text.splitlines()) for file in bundle(recipes()[name], with_tests=False))


@pytest.mark.parametrize("name", SMALL)
def test_a_small_recipe_copies_as_one_short_file(name):
    assert not dependencies(DEPLOY[name]) and lines(name) < 250


def test_timing_a_file_needs_only_the_opener_of_sessions():
    assert dependencies(DEPLOY["ort_threads"]) == [DEPLOY["replay"]]
    assert not dependencies(DEPLOY["replay"])


@pytest.mark.parametrize("name", ["onnx_inspect", "ort_session", "ort_threads", "replay"])
def test_running_a_file_does_not_bring_the_comparison_engine(name):
    assert DEPLOY["compare_models"] not in dependencies(DEPLOY[name]) and lines(name) < LARGE


def test_the_page_of_a_large_recipe_offers_the_import_before_the_copy():
    large = [(page, name) for page in pages() for name in page.recipes if lines(name) >= LARGE]
    assert large
    for page, name in large:
        cells = json.loads(page.path.read_bytes())["cells"]
        text = "".join("".join(cell["source"]) for cell in cells).partition("## Take it")[2]
        order = rf"from torchbook\.recipes\.\w+\.{name} import.*is large.*torchbook copy {name}\b"
        assert re.search(order, text, re.DOTALL), f"{page.topic} offers {name}"
