"""The file that `torchbook run --html` writes, in a narrow window."""

import nbformat
import pytest

from site_support import FIGURES, OUT_OF_REACH, SPLIT_WORDS, assert_legible
from torchbook.content.catalogue import find_page
from torchbook.running.html_export import to_html


@pytest.mark.parametrize("width", [390, 800])
@pytest.mark.parametrize("topic", ["dynamic_shapes", "quantize"])
def test_code_and_figures_scroll_and_words_stay_whole(topic, width, browser):
    with browser.new_page(viewport={"width": width, "height": 800}) as tab:
        tab.set_content(to_html(nbformat.read(find_page(topic).path, 4), topic))
        assert tab.evaluate(OUT_OF_REACH, "main") == []
        assert tab.evaluate(SPLIT_WORDS, "pre, td, p") == []
        assert_legible(tab.evaluate(FIGURES, "img"))
