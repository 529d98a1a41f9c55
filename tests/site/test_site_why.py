"""A pasted error gets the answer of `torchbook why`."""

import json
import random
import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from site_support import (
    LABEL,
    LINEAR,
    OF_THE_COMMAND,
    WORDINGS,
    ask,
    assert_same_answers,
    paste,
    traceback,
)
from torchbook.cli import main
from torchbook.content.catalogue import pages
from torchbook.content.records import records_of
from torchbook.why import explain
from torchbook.why.guesses import Guesses, guess
from torchbook.why.store import causes


def test_a_paste_on_any_page_is_answered_as_text_and_sent_nowhere(visit):
    code = "<img src=x onerror=document.title='ran'> <b>private_name</b>"
    text = traceback(LINEAR, "my<i>net</i>.py", code)
    tab, requests = visit("training/ddp.html"), []
    tab.on("request", requests.append)
    paste(tab, "textarea.sidebar-search", text)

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


@pytest.mark.parametrize(
    ("start", "box"),
    [("index.html", "#ask"), ("search.html", "#ask"), ("search.html", "textarea.sidebar-search")],
)
def test_a_second_paste_gets_its_own_answer(start, box, visit):
    tab = visit(start)
    for text in (traceback(LINEAR), LABEL):
        paste(tab, box, text)
        expect(tab.locator(".answer h2")).to_have_text([explain(text)[0].known.symptom])
        expect(tab.locator("#ask")).to_have_value(text)
        if start == "index.html":
            tab.go_back()


def test_a_paste_keeps_what_was_typed_and_replaces_only_a_selected_part(visit):
    tab = visit("search.html")
    tab.fill("#ask", "Target 3 is ")
    paste(tab, "#ask", "out of bounds")
    expect(tab.locator(".answer")).to_contain_text("the label is 3")
    tab.locator("#ask").evaluate("box => box.setSelectionRange(7, 8)")
    paste(tab, "#ask", "41")
    expect(tab.locator(".answer")).to_contain_text("the label is 41")


def test_a_finding_is_shown_under_its_title_and_credited_to_its_command(visit):
    cause, tab = causes()["quantize-budget"], visit("causes/quantize-budget.html")
    expect(tab.locator("h1")).to_contain_text(cause.title)
    expect(tab.locator("article")).to_contain_text("a finding of torchbook quantize")
    tab.goto("search.html")
    ask(tab, cause.id)
    expect(tab.locator("#results").get_by_role("link", name=cause.title)).to_be_visible()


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
