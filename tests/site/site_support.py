"""Screens, pastes and checks that the site's tests share."""

import json
import runpy

import pytest

from support import ROOT
from torchbook.content.catalogue import pages
from torchbook.content.search import search
from torchbook.why.guesses import guess

PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}
DESKTOP = {"viewport": {"width": 1440, "height": 900}}
SCREENS = pytest.mark.parametrize("screen", [PHONE, DESKTOP], ids=["phone", "desktop"])

TRACEBACK = """\
Traceback (most recent call last):
  File "{file}", line 12, in forward
    {code}
  File "/env/lib/python3.11/site-packages/torch/nn/modules/linear.py", line 125, in forward
    return F.linear(input)
{message}
"""
LINEAR = "RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x2048 and 512x10)"
LABEL = "IndexError: Target 3 is out of bounds."
OF_THE_COMMAND = runpy.run_path(str(ROOT / "tests" / "torchbook" / "test_why.py"))

WORDINGS = [text for _, text in OF_THE_COMMAND["WORDINGS"]]


def traceback(message, file="net.py", code="return self.head(x)"):
    return TRACEBACK.format(file=file, code=code, message=message)


def ask(tab, text):
    tab.fill("#ask", text)
    tab.click(".ask button")
    tab.wait_for_selector("#results[aria-busy=false]")


def paste(tab, box, text):
    tab.evaluate("text => navigator.clipboard.writeText(text)", text)
    tab.press(box, "ControlOrMeta+v")


OUT_OF_REACH = """(root) => {
  root ??= "article";
  const width = document.documentElement.clientWidth;
  document.querySelectorAll("details").forEach((one) => (one.open = true));
  const isCut = (one) => {
    for (; !one.matches(root); one = one.parentElement) {
      if (one.getBoundingClientRect().right > width + 1) continue;
      if (one.scrollWidth <= one.clientWidth + 1) return false;
      return !["auto", "scroll"].includes(getComputedStyle(one).overflowX);
    }
    return true;
  };
  const cut = [...document.querySelectorAll(`${root} :is(pre, table, img)`)].filter(isCut);
  const page = document.documentElement.scrollWidth > width ? ["the whole page"] : [];
  return [...page, ...cut.map((one) => one.outerHTML.slice(0, 200))];
}"""


SPLIT_WORDS = """(selector) => {
  const split = [], range = document.createRange();
  for (const block of document.querySelectorAll(selector)) {
    const style = getComputedStyle(block);
    if (style.whiteSpace === "pre") continue;
    const room = block.clientWidth - parseFloat(style.paddingLeft) - parseFloat(style.paddingRight);
    const texts = document.createTreeWalker(block, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
      for (const word of texts.currentNode.data.matchAll(/(?<!\\S)[A-Za-z]+(?!\\S)/g)) {
        range.setStart(texts.currentNode, word.index);
        range.setEnd(texts.currentNode, word.index + word[0].length);
        const pieces = [...range.getClientRects()].filter((one) => one.width);
        const width = pieces.reduce((sum, one) => sum + one.width, 0);
        if (pieces.length > 1 && width < room) split.push(word[0]);
      }
    }
  }
  return split;
}"""
UNDER_A_BUTTON = """() => [...document.querySelectorAll(".copybtn")].flatMap((button) => {
  const code = button.previousElementSibling;
  const [over, under] = [button, code].map((one) => one.getBoundingClientRect());
  const firstLine = under.top + parseFloat(getComputedStyle(code).paddingTop);
  return over.left < under.right - 1 && over.bottom > firstLine + 1 ? [code.textContent] : [];
})"""
FIGURES = """(selector) => [...document.querySelectorAll(selector)].map((figure) => {
  figure.scrollIntoView({ inline: "end", behavior: "instant" });
  const { width, right } = figure.getBoundingClientRect();
  const size = Number(figure.getAttribute("width"));
  return { size, scale: width / size, beyond: right - innerWidth, page: scrollX };
})"""


def assert_legible(figures):
    """A label of 8.5 points, at 100 px to the inch, keeps 9 px. The page itself never scrolls."""
    assert max(figure["size"] for figure in figures) > 700
    for figure in figures:
        assert figure["scale"] * 8.5 * 100 / 72 >= 9, figure
        assert figure["beyond"] <= 1 and figure["page"] == 0, figure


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


def assert_same_rankings(tab, queries):
    book = pages()
    found = json.loads(tab.evaluate(RANKINGS, json.dumps(queries)))
    for query, ours in zip(queries, found, strict=True):
        guessed, *said, frame = guess(query)
        ranked = [[page.topic, weak] for page, weak in search(query, book)]
        assert ours == [ranked, [page.topic for page in guessed], *said, frame and [*frame]], query
    assert {ranked[0][1] for ranked, *_ in found if ranked} == {True, False}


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
