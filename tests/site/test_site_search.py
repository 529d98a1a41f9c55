"""A few words get the pages of `torchbook search`."""

import random
import re
import runpy

import pytest
from playwright.sync_api import expect

from site_support import PHONE, WORDINGS, ask, assert_same_rankings
from support import ROOT
from torchbook.content.catalogue import pages, source_of
from torchbook.content.search import WEAK, search
from torchbook.content.terms import stem, words_in

OF_THE_SEARCH = runpy.run_path(str(ROOT / "tests" / "torchbook" / "test_search.py"))


@pytest.mark.parametrize(
    ("query", "address"),
    [
        ("ddp hangs", "training/ddp.html#it-hangs"),
        ("多卡训练卡住", "training/ddp.html#it-hangs"),
        ("显存不够怎么办", "training/gpu_memory.html$"),
        ("dataloder", "training/dataloader.html$"),
    ],
)
def test_words_land_on_the_section(query, address, visit):
    tab = visit("tensors/index.html", PHONE)
    tab.click(".search-shortcut")
    ask(tab, query)
    tab.locator(".hits a").first.click()
    expect(tab).to_have_url(re.compile(address))
    expect(tab.locator(":target > h2" if "#" in address else "h1")).to_be_in_viewport()


def test_each_page_is_found_by_its_name_and_nonsense_finds_nothing(visit):
    tab, book = visit("search.html"), pages()
    first = """async (queries) => {
      const { pages } = await import("./_static/search.js");
      return queries.map((query) => pages.rank(query)[0].entry.address);
    }"""
    found = tab.evaluate(first, [page.topic for page in book])
    assert found == [f"{page.chapter}/{page.topic}.html" for page in book]
    for nonsense in ("zzyzx qwfp", "(.*[", "红烧肉"):
        ask(tab, nonsense)
        expect(tab.locator("#results")).to_have_text("No known cause or page matches this.")


def test_the_search_and_the_guesses_rank_as_the_commands_do(visit):
    rng, book = random.Random(0), pages()
    stored = [question for page in book for question in page.questions]
    queries = [query for query, _ in OF_THE_SEARCH["QUESTIONS"]] + OF_THE_SEARCH["OFF_TOPIC"]
    queries += [*rng.sample(stored, 100), *rng.sample(WORDINGS, 40), " ".join(stored[:60])]
    queries += ["".join(c for c in one if rng.random() > 0.08) for one in rng.sample(stored, 100)]
    queries += ["constructor __proto__", "not", "İß 𝒍oss 🚀 ２ 𠀀 naïve", "loss\nnot falling", "卡"]
    assert_same_rankings(visit("search.html"), queries)


def test_the_browser_stems_every_word_of_the_book_as_python_does(visit):
    prose = " ".join(source_of(cell) for page in pages() for cell in page.cells("markdown"))
    known = sorted(set(words_in(prose)))
    stems = """async (words) => {
      const { stem } = await import("./_static/terms.js");
      return words.split(" ").map(stem).join(" ");
    }"""
    assert visit("search.html").evaluate(stems, " ".join(known)).split() == list(map(stem, known))


def test_the_results_are_in_the_order_of_the_command_and_say_when_they_are_weak(visit):
    tab = visit("search.html")
    for query, weak in [("how to install Java", True), ("my loss is not going down", False)]:
        ask(tab, query)
        links = tab.locator(".hits").first.locator("a").all()
        shown = [link.get_attribute("href").partition("#")[0] for link in links]
        assert shown == [f"{p.chapter}/{p.topic}.html" for p, _ in search(query, pages())[:8]]
        assert (WEAK in tab.inner_text("#results")) == weak
    expect(tab.locator("#results code")).to_have_text("torchbook audit train.py")


def test_a_function_leads_to_its_recipe_and_an_option_to_the_manual(visit):
    tab = visit("search.html")
    for query, address in [
        ("load_matching", "recipes/partial_load"),
        ("PUBLISH_SITE", "docs/site"),
    ]:
        ask(tab, query)
        expect(tab.locator(f'.hits a[href^="{address}.html"]')).to_be_visible()


@pytest.mark.parametrize("file", ["why.json", "stemmer.js"])
def test_a_failed_download_is_tried_again(file, visit):
    tab = visit("search.html")
    tab.route(f"**/{file}", lambda route: route.abort(), times=1)
    ask(tab, "ddp hangs")
    expect(tab.locator("#results")).to_contain_text("could not run")
    tab.get_by_role("button", name="Try again").click()
    expect(tab.locator(".hits a").first).to_have_attribute("href", re.compile("training/ddp"))


def test_without_a_network_the_page_stays_and_the_next_question_is_answered(visit):
    tab = visit("search.html")
    tab.context.set_offline(True)
    for query in ("ddp hangs", "ddp still hangs"):
        ask(tab, query)
        expect(tab.locator("#results")).to_contain_text("could not run")
    tab.context.set_offline(False)
    ask(tab, "masked_select")
    expect(tab.locator(".hits a").first).to_have_attribute("href", re.compile("masked_select"))
