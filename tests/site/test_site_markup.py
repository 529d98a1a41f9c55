"""What the site's files hold: links, code, outputs, causes and recipes."""

import functools
import html
import posixpath
import re
from urllib.parse import unquote, urlsplit

import pytest
from nbconvert.filters import markdown2html_mistune

from support import ROOT
from torchbook.content.catalogue import pages, source_of
from torchbook.content.recipe_bundle import recipes, source_files
from torchbook.why.answers import general_situations
from torchbook.why.store import causes


@pytest.fixture(scope="module")
def markup(site):
    return {f.relative_to(site).as_posix(): f.read_text("utf-8") for f in site.rglob("*.html")}


def attributes(name, text, tags=r"\w+"):
    return list(map(html.unescape, re.findall(rf'<(?:{tags})\s(?:[^>]*\s)?{name}="([^"]*)"', text)))


def words(text):
    return " ".join(html.unescape(re.sub("<[^>]+>", "", text)).split())


def listings(text):
    found = re.findall("<pre>(.*?)</pre>", text, re.DOTALL)
    return [html.unescape(re.sub("<[^>]+>", "", one)).strip() for one in found]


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


def test_each_document_names_its_part_and_has_one_mark_in_the_side_bar(markup):
    expected = {f"causes/{id}.html": ("Errors", "index.html") for id in causes()}
    expected |= {f"recipes/{name}.html": ("Recipes", "index.html") for name in recipes()}
    expected |= {f"{p.chapter}/{p.topic}.html": (p.chapter.title(), "#") for p in pages()}
    expected |= {
        "docs/site.html": ("Manual", "#"),
        "data/README.html": ("Manual", "../README.html"),
    }
    for name, (part, mark) in expected.items():
        assert list(map(words, re.findall('<nav class="part".*', markup[name]))) == [part], name
        assert re.findall('current-page"><a [^>]*href="(.*?)"', markup[name]) == [mark], name


def test_only_a_console_has_lines_that_the_copy_button_takes_for_commands(markup):
    for name, text in markup.items():
        others = re.sub('class="highlight-console.*?</pre>', "", text, flags=re.DOTALL)
        assert not re.search(r"^\$ ", "\n".join(listings(others)), re.MULTILINE), name
