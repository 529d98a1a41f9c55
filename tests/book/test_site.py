"""`make site`, built once, served on loopback below a folder, and read in a real browser."""

import functools
import html
import http.server
import json
import posixpath
import random
import re
import runpy
import threading
from urllib.parse import unquote, urlsplit

import pytest
from nbconvert.filters import markdown2html_mistune
from playwright.sync_api import expect, sync_playwright

from support import ROOT
from tools.preview import find_chromium, launch_chromium
from tools.site.builder import build, whole_book
from tools.site.document import Document
from torchbook.cli import main
from torchbook.content.catalogue import CHAPTERS, find_page, pages, source_of
from torchbook.content.recipe_bundle import recipes, source_files
from torchbook.content.records import records_of
from torchbook.content.search import WEAK, search
from torchbook.content.terms import stem, words_in
from torchbook.why import explain
from torchbook.why.answers import general_situations
from torchbook.why.guesses import Guesses, guess
from torchbook.why.store import causes

PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}
DESKTOP = {"viewport": {"width": 1440, "height": 900}}
SCREENS = pytest.mark.parametrize("screen", [PHONE, DESKTOP], ids=["phone", "desktop"])
FORMULAS = (
    r"""# Formulas

It costs $5 or $6, and is $\frac{a}{b}$.

$$\sum_{i=1}^n """
    + "x_i + " * 60
    + "1$$"
)
TRACEBACK = """\
Traceback (most recent call last):
  File "{file}", line 12, in forward
    {code}
  File "/env/lib/python3.11/site-packages/torch/nn/modules/linear.py", line 125, in forward
    return F.linear(input)
{message}
"""
LINEAR = "RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x2048 and 512x10)"
OF_THE_COMMAND = runpy.run_path(str(ROOT / "tests" / "torchbook" / "test_why.py"))
OF_THE_SEARCH = runpy.run_path(str(ROOT / "tests" / "torchbook" / "test_search.py"))
WORDINGS = [text for _, text in OF_THE_COMMAND["WORDINGS"]]


def traceback(message, file="net.py", code="return self.head(x)"):
    return TRACEBACK.format(file=file, code=code, message=message)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "my 站点"
    build(folder, [*whole_book(), Document("formulas", FORMULAS, in_side_bar=False)])
    return folder


@pytest.fixture(scope="module")
def markup(site):
    return {f.relative_to(site).as_posix(): f.read_text("utf-8") for f in site.rglob("*.html")}


@pytest.fixture(scope="module")
def home(site):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/my%20%E7%AB%99%E7%82%B9/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield launch_chromium(playwright)


@pytest.fixture
def visit(browser, home):
    """Opens a tab. The test fails on a script error, a missing file or a request to elsewhere."""
    faults = []

    def open_tab(address, screen=DESKTOP, theme="light"):
        context = browser.new_context(
            base_url=home,
            color_scheme=theme,
            reduced_motion="reduce",
            permissions=["clipboard-read", "clipboard-write"],
            **screen,
        )
        context.on("request", lambda one: one.url.startswith(home) or faults.append(one.url))
        context.on("response", lambda one: one.status >= 400 and faults.append(one.url))
        tab = context.new_page()
        tab.on("pageerror", faults.append)
        tab.goto(address)
        return tab

    yield open_tab
    for context in browser.contexts:
        context.close()
    assert faults == []


def attributes(name, text, tags=r"\w+"):
    return list(map(html.unescape, re.findall(rf'<(?:{tags})\s(?:[^>]*\s)?{name}="([^"]*)"', text)))


def words(text):
    return " ".join(html.unescape(re.sub("<[^>]+>", "", text)).split())


def listings(text):
    found = re.findall("<pre>(.*?)</pre>", text, re.DOTALL)
    return [html.unescape(re.sub("<[^>]+>", "", one)).strip() for one in found]


def ask(tab, text):
    tab.fill("#ask", text)
    tab.click(".ask button")
    tab.wait_for_selector("#results[aria-busy=false]")


def test_every_link_leads_to_a_file_and_an_anchor_of_the_site(site, markup):
    ids = functools.cache(lambda name: set(attributes("id", markup[name])))
    links = {
        (name if link.startswith("#") else posixpath.dirname(name), link)
        for name, text in markup.items()
        for link in attributes("(?:href|src|action)", text)
        if not link.startswith(("https://", "http://", "data:"))
    }
    assert len(links) > 2000
    for start, link in links:
        *_, path, _, anchor = urlsplit(link)
        target = posixpath.normpath(posixpath.join(start, unquote(path)))
        assert (site / target).is_file(), (start, link)
        assert not anchor or {anchor, unquote(anchor)} & ids(target), (start, link)


def test_no_page_or_style_names_a_file_on_another_host(site, markup):
    loaded = {one for text in markup.values() for one in attributes("src", text)}
    loaded |= {one for text in markup.values() for one in attributes("href", text, "link")}
    for style in site.rglob("*.css"):
        loaded |= set(re.findall(r"""(?:url\(|@import )["']?([^)"']+)""", style.read_text("utf-8")))
    assert len(loaded) > 200
    assert [one for one in loaded if not one.startswith("data:") and urlsplit(one).netloc] == []


def test_the_addresses_and_anchors_that_nbconvert_gave_still_work(markup):
    for page in pages():
        rendered = "".join(markdown2html_mistune(source_of(c)) for c in page.cells("markdown"))
        anchors = set(attributes("id", rendered))
        assert anchors, page.topic
        assert anchors <= set(attributes("id", markup[f"{page.chapter}/{page.topic}.html"]))
    on_the_index = {"Torchbook", "Tensors:-shapes,-strides-and-indexing", "By-symptom"}
    assert on_the_index <= set(attributes("id", markup["index.html"]))


def test_each_page_shows_its_code_and_its_stored_outputs(site, markup):
    for page in pages():
        text = markup[f"{page.chapter}/{page.topic}.html"]
        shown, descriptions = listings(text), attributes("alt", text)
        assert (site / page.chapter / page.path.name).read_bytes() == page.path.read_bytes()
        for cell in page.cells("code"):
            assert source_of(cell).strip() in shown, page.topic
            for output in cell["outputs"]:
                assert "".join(output.get("text", "")).strip() in "\n".join(shown), page.topic
                if "image/png" in output.get("data", {}):
                    assert output["metadata"]["image/png"]["alt"] in descriptions, page.topic


def test_each_cause_has_an_address_with_its_message_and_both_programs(markup):
    for id, cause in causes().items():
        text = markup[f"causes/{id}.html"]
        title = html.unescape(re.findall("<title>(.*?)</title>", text)[0])
        assert title == " ".join(f"{cause.symptom or cause.title} - Torchbook".split())
        assert all(" ".join(one.fix.split()) in words(text) for one in general_situations(cause)), (
            id
        )
        assert listings(text) == [one.strip() for one in (cause.broken, cause.fixed) if one], id
        assert f'/{id}.html"' in markup["causes/index.html"]


def test_each_recipe_shows_its_copy_command_and_all_its_source(markup):
    for name, recipe in recipes().items():
        sources = [file.read_text("utf-8").strip() for file in source_files(recipe)]
        command = f"torchbook copy {name} my_project/"
        assert listings(markup[f"recipes/{name}.html"]) == [command, *sources]


def test_next_leads_through_every_page_and_the_whole_manual(markup):
    order = ["index.html"]
    while following := re.findall(r'<a class="next-page" href="(.*?)"', markup[order[-1]]):
        order.append(posixpath.normpath(posixpath.join(order[-1], "..", following[0])))
    book = [f"{page.chapter}/{page.topic}.html" for page in pages()]
    assert [name for name in order if name in book] == book
    assert {f"docs/{file.stem}.html" for file in (ROOT / "docs").glob("*.md")} < set(order)


OUT_OF_REACH = """() => {
  const width = document.documentElement.clientWidth;
  document.querySelectorAll("details").forEach((one) => (one.open = true));
  const isCut = (one) => {
    for (; one.tagName !== "ARTICLE"; one = one.parentElement) {
      if (one.getBoundingClientRect().right > width + 1) continue;
      if (one.scrollWidth <= one.clientWidth + 1) return false;
      return !["auto", "scroll"].includes(getComputedStyle(one).overflowX);
    }
    return true;
  };
  const cut = [...document.querySelectorAll("article :is(pre, table, img)")].filter(isCut);
  const page = document.documentElement.scrollWidth > width ? ["the whole page"] : [];
  return [...page, ...cut.map((one) => one.outerHTML.slice(0, 200))];
}"""


def test_on_a_phone_code_fits_or_scrolls_and_no_page_does(visit):
    tab = visit("index.html", PHONE)
    longest_word = max(causes().values(), key=lambda one: max(map(len, one.symptom.split(" "))))
    addresses = ["index", "README", "formulas", "docs/commands", "recipes/doctor", "causes/index"]
    addresses += [f"causes/{longest_word.id}", *(f"{p.chapter}/{p.topic}" for p in pages()[::4])]
    for address in addresses:
        tab.goto(f"{address}.html")
        assert tab.evaluate(OUT_OF_REACH) == [], address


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


RANKINGS = """async (queries) => {
  const { pages } = await import("./_static/search.js");
  const { guess } = await import("./_static/why/answers.js");
  const topic = ({ address }) => address.match(/(\\w+)\\.html/)[1];
  return JSON.stringify(JSON.parse(queries).map((query) => {
    const { pages: guessed, heading, check, call, frame } = guess(query);
    const ranked = pages.rank(query).map(({ entry, weak }) => [topic(entry), weak]);
    return [ranked, guessed.map(topic), heading, check, call, frame && Object.values(frame)];
  }));
}"""


def test_the_search_and_the_guesses_rank_as_the_commands_do(visit):
    rng, book = random.Random(0), pages()
    stored = [question for page in book for question in page.questions]
    queries = [query for query, _ in OF_THE_SEARCH["QUESTIONS"]] + OF_THE_SEARCH["OFF_TOPIC"]
    queries += [*rng.sample(stored, 100), *rng.sample(WORDINGS, 40), " ".join(stored[:60])]
    queries += ["".join(c for c in one if rng.random() > 0.08) for one in rng.sample(stored, 100)]
    queries += ["constructor __proto__", "not", "İß 𝒍oss 🚀 ２ 𠀀 naïve", "loss\nnot falling", "卡"]
    found = json.loads(visit("search.html").evaluate(RANKINGS, json.dumps(queries)))
    for query, ours in zip(queries, found, strict=True):
        guessed, *said, frame = guess(query)
        ranked = [[page.topic, weak] for page, weak in search(query, book)]
        assert ours == [ranked, [page.topic for page in guessed], *said, frame and [*frame]], query
    assert {ranked[0][1] for ranked, *_ in found if ranked} == {True, False}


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


def test_a_paste_on_any_page_is_answered_as_text_and_sent_nowhere(visit):
    code = "<img src=x onerror=document.title='ran'> <b>private_name</b>"
    text = traceback(LINEAR, "my<i>net</i>.py", code)
    tab, requests = visit("training/ddp.html"), []
    tab.on("request", requests.append)
    tab.evaluate("text => navigator.clipboard.writeText(text)", text)
    tab.press("textarea.sidebar-search", "ControlOrMeta+v")

    card, (answer,) = tab.locator(".answer"), explain(text)
    expect(card).to_contain_text(answer.cause)
    expect(card.locator("li")).to_have_text(answer.fixes)
    expect(card.locator("code")).to_have_text("my<i>net</i>.py, line 12")
    expect(card.locator("pre").first).to_have_text(code)
    expect(card.locator("img, b, i")).to_have_count(0)
    assert {(one.method, one.post_data) for one in requests} == {("GET", None)}
    assert all(re.fullmatch(r"(v=\w+|digest=\w+)?", urlsplit(one.url).query) for one in requests)
    assert tab.url.endswith("/search.html")
    card.locator("h2 a").click()
    expect(tab).to_have_url(re.compile(f"causes/{answer.id}.html"))


def test_an_unknown_error_gets_the_guesses_of_the_command_marked_as_such(visit):
    tab = visit("search.html")
    foreign = [traceback(text) for want, text in OF_THE_COMMAND["WORDINGS"] if not want]
    unknown = [text for text in foreign if not explain(text)]  # torch's frame makes some ours
    for text in [*unknown[::12], traceback("RuntimeError: my DataLoader pads the batch wrongly")]:
        ask(tab, text)
        guesses = [f"{page.chapter}/{page.topic}.html" for page in guess(text).pages]
        assert [a.get_attribute("href") for a in tab.locator("#results a").all()] == guesses
    expect(tab.locator("#results")).to_contain_text("guesses, not answers")


ANSWERS = """async (texts) => {
  const { explain } = await import("./_static/why/answers.js");
  const describe = ({ known: { id, topic, evidence, source }, cause, fixes, frame }) =>
    ({ id, topic, cause, fix: fixes.join(" "), evidence, source, frame });
  return JSON.stringify(JSON.parse(texts).map((text) => explain(text).map(describe)));
}"""


def assert_same_answers(tab, texts, expected):
    """The programs are left out, because both sides take them from the store by the id."""
    found = json.loads(tab.evaluate(ANSWERS, json.dumps(texts)))
    fields = ("id", "topic", "cause", "fix", "evidence", "source", "frame")
    for text, ours, theirs in zip(texts, found, expected, strict=True):
        assert ours == [{key: one[key] for key in fields} for one in theirs], text[-500:]
    assert sum(map(bool, found)) > len(texts) / 2


def test_why_answers_as_the_command_does_on_every_stored_wording(visit, capsys, monkeypatch):
    def command(text):
        main(["why", "--json", "--", text])
        return json.loads(capsys.readouterr().out)

    monkeypatch.setattr("torchbook.why.guesses.guess", lambda _: Guesses([]))  # held above
    texts = [*WORDINGS, *causes(), *(one.symptom for one in causes().values() if one.symptom)]
    texts += [one["message"] for page in pages() for one in records_of(page.notebook, "error")]
    signatures = [
        signature.replace(" ... ", " 12 ").replace("`", "")
        for cause in causes().values()
        for signature in (*cause.match, *cause.weak)
    ]
    # Those of different causes share a paste, because most of an answer's cost is fixed.
    texts = [*dict.fromkeys(texts), *("\n".join(signatures[n::40]) for n in range(40))]
    assert_same_answers(visit("search.html"), texts, map(command, texts))


def test_why_answers_as_the_command_does_on_damaged_and_mixed_pastes(visit):
    rng, forms = random.Random(0), list(OF_THE_COMMAND["FORMS"].values())
    chained = "\nDuring handling of the above exception, another exception occurred:\n\n"
    filler = "".join(f"step {n} 🚀: loss went down, tensor size is fine\n" for n in range(1500))
    texts = [form(text) for form in forms for text in rng.sample(WORDINGS, 3)]
    for text in rng.sample(WORDINGS, 30):
        texts += [
            text[: rng.randint(len(text) // 2, len(text))],
            "".join(c for c in text if rng.random() > 0.03),
            traceback(text) + rng.choice(["", chained]) + traceback(rng.choice(WORDINGS)),
        ]
    texts.append(filler + traceback(LINEAR) + filler)
    truncated = OF_THE_COMMAND["OF_ANY_LIBRARY"][0]
    texts += [f"{line.format('PyTorch')}\n{truncated}" for line in OF_THE_COMMAND["ENVIRONMENTS"]]
    expected = ([one.describe() for one in explain(text)] for text in texts)
    assert_same_answers(visit("search.html"), texts, expected)
