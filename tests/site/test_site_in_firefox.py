"""The site in the machine's own Firefox. Playwright can drive only a build of its own."""

import random
import shutil

import pytest
from marionette_driver import By, Wait
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

from site_support import (
    FIGURES,
    LABEL,
    LINEAR,
    OUT_OF_REACH,
    SPLIT_WORDS,
    UNDER_A_BUTTON,
    WORDINGS,
    assert_legible,
    assert_same_answers,
    assert_same_rankings,
    traceback,
)
from torchbook.content.catalogue import pages
from torchbook.why import explain

PREFERENCES = {
    # Marionette's profile turns the background traffic off. With these, no name can be reached.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "dom.events.testing.asyncClipboard": True,
    "ui.prefersReducedMotion": 1,
}


class Tab:
    """As much of Playwright's page as the shared checks need."""

    def __init__(self, driver, home):
        self.driver, self.home = driver, home

    def goto(self, address):
        self.driver.navigate(self.home + address)

    def evaluate(self, function, argument=None):
        script = f"return ({function})(arguments[0])"
        return self.driver.execute_script(script, [argument], sandbox=None, script_timeout=120_000)

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def wait_for(self, function, argument=None):
        Wait(self.driver, 60).until(lambda _: self.evaluate(function, argument), message=function)


@pytest.fixture(scope="module")
def tab(home, tmp_path_factory):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("needs Firefox")
    folder = str(tmp_path_factory.mktemp("firefox"))
    options = {"headless": True, "prefs": PREFERENCES, "workspace": folder, "gecko_log": folder}
    driver = Marionette(port=0, app="fxdesktop", bin=program, **options)
    try:
        driver.start_session()
        driver.set_window_rect(width=500, height=844)  # Firefox has no narrower window
        yield Tab(driver, home)
    finally:
        driver.cleanup()


def test_a_narrow_window_shows_code_figures_and_formulas(tab):
    for address in ("README", "causes/matmul-shape", "deploy/dynamic_shapes"):
        tab.goto(f"{address}.html")
        assert tab.evaluate("() => innerWidth") == 500
        assert tab.evaluate(OUT_OF_REACH) == [], address
        assert tab.evaluate(SPLIT_WORDS, "article :is(h1, pre)") == [], address
        assert tab.find(".copybtn") and tab.evaluate(UNDER_A_BUTTON) == [], address
    assert_legible(tab.evaluate(FIGURES, "article img"))
    tab.goto("formulas.html")
    above, below = (tab.find(f"mfrac > :nth-child({n}) mi").rect for n in (1, 2))
    assert above["y"] + above["height"] <= below["y"]


def test_the_side_bar_opens_at_the_page_and_a_console_is_copied_without_its_prompt(tab):
    tab.goto("docs/doctor.html")
    tab.find(".highlight-console .copybtn").click()
    assert tab.evaluate("() => navigator.clipboard.readText()") == "torchbook doctor"
    tab.goto("CHANGELOG.html")
    assert 0 < tab.find(".current-page > a").rect["y"] < tab.evaluate("() => innerHeight")


def test_each_paste_gets_its_own_answer(tab):
    tab.goto("index.html")
    for text in (traceback(LINEAR), LABEL):
        tab.evaluate("(text) => navigator.clipboard.writeText(text)", text)
        tab.find("#ask").send_keys(Keys.CONTROL, "v")
        cause = explain(text)[0].cause
        tab.wait_for("(cause) => document.querySelector('.answer p')?.textContent === cause", cause)
        assert tab.find("#ask").get_property("value") == text


def test_answers_and_rankings_are_those_of_the_commands(tab):
    rng = random.Random(0)
    tab.goto("search.html")
    texts = [traceback(text) for text in rng.sample(WORDINGS, 40)]
    assert_same_answers(tab, texts, ([one.describe() for one in explain(t)] for t in texts))
    questions = [question for page in pages() for question in page.questions]
    assert_same_rankings(tab, [*rng.sample(questions, 30), "install Java", "İß 𝒍oss 🚀 ２ naïve"])
