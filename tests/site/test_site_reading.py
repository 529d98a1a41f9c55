"""The site as a reader meets it, on a phone and on a desktop."""

import re

import pytest
from playwright.sync_api import expect

from site_support import (
    FIGURES,
    LINEAR,
    OUT_OF_REACH,
    PHONE,
    SCREENS,
    SPLIT_WORDS,
    UNDER_A_BUTTON,
    ask,
    assert_legible,
    traceback,
)
from torchbook.content.catalogue import CHAPTERS, find_page, pages, source_of
from torchbook.why.store import causes


def test_on_a_phone_code_and_figures_are_legible_and_no_page_scrolls_sideways(visit):
    tab, figures = visit("index.html", PHONE), []
    longest_word = max(causes().values(), key=lambda one: max(map(len, one.symptom.split(" "))))
    addresses = ["index", "README", "formulas", "docs/commands", "recipes/doctor", "causes/index"]
    addresses += [f"causes/{longest_word.id}", *(f"{p.chapter}/{p.topic}" for p in pages()[::4])]
    for address in addresses:
        tab.goto(f"{address}.html")
        assert tab.evaluate(OUT_OF_REACH) == [], address
        assert tab.evaluate(SPLIT_WORDS, "article :is(h1, pre)") == [], address
        assert tab.evaluate(UNDER_A_BUTTON) == [], address
        figures += tab.evaluate(FIGURES, "article img:not(.cards *)")
    assert_legible(figures)


LEAST_CONTRAST = """(selector) => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (value) => ((value / 255 + 0.055) / 1.055) ** 2.4;
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const behind = (one) => {
    const colour = channels(getComputedStyle(one).backgroundColor);
    return (colour[3] ?? 1) > 0.5 ? colour : behind(one.parentElement);
  };
  const ratios = [...document.querySelectorAll(selector)].map((one) => {
    const ratio = light(channels(getComputedStyle(one).color)) / light(behind(one));
    return Math.max(ratio, 1 / ratio);
  });
  return ratios.length && Math.min(...ratios);
}"""


@SCREENS
@pytest.mark.parametrize(("theme", "paper"), [("light", "255"), ("dark", r"[12]?\d")])
def test_prose_code_outputs_and_answers_are_legible(screen, theme, paper, visit):
    tab = visit("deploy/onnx_inspect.html", screen, theme)
    expect(tab.locator("body")).to_have_css("background-color", re.compile(rf"rgb\({paper},"))
    for selector in ("article p", ".cell_input pre span", ".cell_output pre", ".cell_output td"):
        assert tab.evaluate(LEAST_CONTRAST, selector) >= 4.5, selector
    tab.goto("search.html")
    ask(tab, traceback(LINEAR))
    assert tab.evaluate(LEAST_CONTRAST, "#ask, .ask button, .answer *") >= 4.5
    assert tab.evaluate(OUT_OF_REACH) == []


@SCREENS
def test_a_reader_finds_the_way_copies_a_cell_and_downloads_the_page(screen, visit):
    page, tab = find_page("masked_select"), visit("index.html", screen)
    tab.locator(".cards").get_by_role("link", name=page.title).click()
    with tab.expect_download() as download:
        tab.get_by_role("link", name="Download the notebook").click()
    assert download.value.path().read_bytes() == page.path.read_bytes()

    tab.locator(".cell_input .copybtn").first.click()
    assert tab.evaluate("navigator.clipboard.readText()") == source_of(page.cells("code")[0])

    if screen is PHONE:
        tab.click(".mobile-header .toc-overlay-icon")
    tab.locator(".toc-tree").get_by_role("link", name="Limits").click()
    expect(tab.locator("#limits h2")).to_be_in_viewport()

    tab.reload()
    tab.click(".next-page")
    expect(tab).not_to_have_url(re.compile(page.topic))
    tab.click(".prev-page")
    expect(tab.locator("h1")).to_contain_text(page.title)
    if screen is PHONE:
        tab.click(".mobile-header .nav-overlay-icon")
    for chapter in CHAPTERS:
        link = tab.locator(".sidebar-tree").get_by_role("link", name=chapter.title(), exact=True)
        expect(link).to_be_in_viewport()


def test_a_program_keeps_its_lines_and_marks_those_that_the_fix_changes(visit):
    cause, tab = causes()["matmul-shape"], visit("causes/matmul-shape.html", PHONE)
    assert tab.inner_text(".broken pre").split() == cause.broken.split()
    lines = tab.locator(".broken pre").bounding_box()["height"] / 18
    assert lines < len(cause.broken.splitlines()) + 4
    added = [line[2:] for line in cause.program.splitlines() if line.startswith("+")]
    expect(tab.locator(".fixed .hll")).to_have_text(added)


def test_formulas_are_typeset_and_prices_are_not(visit):
    tab = visit("formulas.html", PHONE)
    above, below = (one.bounding_box() for one in tab.locator("mfrac mi").all())
    assert above["y"] + above["height"] <= below["y"]
    expect(tab.locator("math")).to_have_count(2)
    expect(tab.locator("article")).to_contain_text("It costs $5 or $6")


@pytest.mark.parametrize("width", [390, 800, 1100, 1440])
def test_the_copy_button_covers_no_code_and_copies_no_prompt(width, visit):
    tab = visit("README.html", {"viewport": {"width": width, "height": 800}})
    console = tab.locator(".highlight-console").first
    console.hover()
    expect(console.locator(".copybtn")).to_be_in_viewport(ratio=1)
    assert tab.evaluate(UNDER_A_BUTTON) == []
    console.locator(".copybtn").click()
    assert tab.evaluate("navigator.clipboard.readText()") == "torchbook audit train.py"


@SCREENS
def test_the_chapter_is_in_view_and_the_side_bar_opens_at_the_page(screen, visit):
    last = [page for page in pages() if page.chapter == "deploy"][-1]
    for address, part in [(f"deploy/{last.topic}.html", "Deploy"), ("CHANGELOG.html", "Manual")]:
        tab = visit(address, screen)
        expect(tab.locator(".part").get_by_role("link", name=part)).to_be_in_viewport()
        if screen is PHONE:
            tab.click(".mobile-header .nav-overlay-icon")
        expect(tab.locator(".current-page > a")).to_be_in_viewport(ratio=1)
        assert tab.evaluate("scrollY") == 0
