"""JupyterLab as a new reader meets it, in Chromium."""

import itertools
import re
import sys
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from support import lab_server
from tools.preview import find_chromium, launch_chromium
from torchbook.lab.folder import lay_pages
from torchbook.lab.stored import PASTE_SOURCE

pytestmark = pytest.mark.skipif(not find_chromium(), reason="needs the program chromium")
DESKTOP, PHONE = {"width": 1300, "height": 800}, {"width": 390, "height": 800}
PATIENCE = 120_000
NET = """\
import torch
from parts import Net
def build(): return Net(), torch.load("example.pt")
"""
PARTS = """\
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.{} = torch.nn.Linear(1, 1)
"""
LOG = """\
Traceback (most recent call last):
  File "train.py", line 7, in <module>
    y = net(x)  # <img src=x> $a$
RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x3 and 5x2)"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab") / "my 页面"


@pytest.fixture(scope="module")
def open_tab(folder):
    command, workspaces = [sys.executable, "-m", "torchbook"], itertools.count()
    themes = folder.parent / "jupyterlab_settings/@jupyterlab/apputils-extension"
    themes.mkdir(parents=True)
    (themes / "themes.jupyterlab-settings").write_text('{"adaptive-theme": true}')
    with lab_server(command, folder.parent, folder) as server, sync_playwright() as playwright:
        browser = launch_chromium(playwright)
        expect.set_options(timeout=PATIENCE)

        def open_tab(path, viewport=DESKTOP, theme="light"):
            for earlier in browser.contexts:
                earlier.close()
            tab = browser.new_page(viewport=viewport, color_scheme=theme)
            tab.set_default_timeout(PATIENCE)
            tab.goto(
                f"{server.url}lab/workspaces/{next(workspaces)}/tree/{path}?token={server.token}"
            )
            expect(tab.locator("body")).to_have_attribute(
                "data-jp-theme-light", str(theme == "light").lower()
            )
            wait_until_idle(tab, Path(path).name)
            return tab

        yield open_tab


def notebook(tab):
    return tab.locator(".jp-NotebookPanel").last


def wait_until_idle(tab, name):
    # The toolbar's indicator says idle before there is a kernel, and a narrow window folds it away.
    expect(tab.get_by_title(f"Change kernel for {name}")).to_contain_text("| Idle")
    expect(notebook(tab).locator(".jp-InputPrompt", has_text="*")).to_have_count(0)


def choose(tab, menu, command):
    tab.locator(".lm-MenuBar-itemLabel", has_text=menu).click()
    tab.locator(f'.lm-Menu-item[data-command="{command}"]').click()


def type_in_first_cell(tab, source):
    notebook(tab).locator(".jp-CodeCell .cm-content").first.click()
    tab.keyboard.press("ControlOrMeta+a")
    tab.keyboard.insert_text(source)


def save(tab, file):
    before = file.stat().st_mtime_ns
    with tab.expect_response(
        lambda response: response.request.method == "PUT" and "contents" in response.url
    ):
        tab.keyboard.press("ControlOrMeta+s")
    assert file.stat().st_mtime_ns != before


@pytest.mark.parametrize(
    ("viewport", "theme"), [(DESKTOP, "light"), (PHONE, "dark")], ids=["desktop", "phone"]
)
def test_the_index_leads_to_a_symptom_and_answers_a_paste(
    viewport, theme, open_tab, folder, tmp_path
):
    tab = open_tab("index.ipynb", viewport, theme)
    index = notebook(tab)
    if viewport == PHONE:  # Lab opens its file browser however narrow the window is
        tab.get_by_role("tab", name="File Browser").click()
    tab.screenshot(path=tmp_path / "opened.png")
    index.get_by_role("link", name="by symptom").click()
    expect(index.get_by_role("heading", name="By symptom")).to_be_in_viewport()
    tab.screenshot(path=tmp_path / "symptoms.png")
    expect(index.locator("table").first).to_be_in_viewport()

    tab.evaluate("addEventListener('keydown', event => window.lastKey = event, true)")
    tab.keyboard.press("ControlOrMeta+f")
    assert tab.evaluate("[lastKey.key, lastKey.defaultPrevented]") == ["f", False]
    assert tab.evaluate("find('Numpy is not available')"), "the browser's own search"
    row = index.locator("tr", has_text="Numpy is not available")
    assert row.evaluate("row => row.contains(getSelection().anchorNode)")
    row.scroll_into_view_if_needed()
    expect(row.get_by_role("link")).to_be_in_viewport()
    tab.screenshot(path=tmp_path / "found.png")

    choose(tab, "Edit", "documentsearch:start")
    tab.get_by_placeholder("Find").fill("Numpy is not")
    expect(row.locator("mark")).to_have_text("Numpy is not")
    tab.keyboard.press("Enter")
    assert index.locator(".jp-MarkdownCell:not(.jp-mod-rendered)").count() == 0
    tab.keyboard.press("Escape")

    between_the_quotes = re.sub("RuntimeError.*", LOG, PASTE_SOURCE)
    over_the_whole_cell = f"!touch ran\n'''\n{LOG}"
    type_in_first_cell(tab, between_the_quotes if viewport == PHONE else over_the_whole_cell)
    tab.keyboard.press("Control+Enter")
    answer = index.locator(".jp-OutputArea-output")
    expect(answer).to_contain_text("matmul-shape")
    tab.screenshot(path=tmp_path / "answer.png")
    expect(answer.get_by_text("matmul-shape")).to_be_in_viewport()
    expect(answer).to_contain_text("<img src=x> $a$")
    expect(answer.get_by_role("link")).to_have_attribute("href", re.compile(r"\w+/\w+\.ipynb"))
    save(tab, folder / "index.ipynb")
    assert 'train.py\\", line 7' not in (folder / "index.ipynb").read_text("utf-8")
    assert "index.ipynb" not in lay_pages(folder) and not (folder / "ran").exists()


def test_a_page_that_is_opened_stays_unedited_and_then_runs(open_tab, folder, tmp_path):
    tab, file = open_tab("index.ipynb"), folder / "tensors/masked_select.ipynb"
    laid = file.read_bytes()
    tab.get_by_role("link", name="Select the rows of a matrix with a mask").click()
    expect(notebook(tab).get_by_role("heading", name="What we want")).to_be_attached()
    wait_until_idle(tab, file.name)
    figure = notebook(tab).locator(".jp-OutputArea-output img").first
    expect(figure).to_be_attached()
    tab.screenshot(path=tmp_path / "page.png")
    assert tab.locator(".lm-TabBar-tab.jp-mod-dirty").count() == 0
    save(tab, file)
    assert file.read_bytes() == laid

    choose(tab, "Edit", "editmenu:clear-all")
    expect(figure).to_have_count(0)
    expect(tab.locator(".lm-TabBar-tab.jp-mod-dirty")).to_have_count(1)
    choose(tab, "Run", "runmenu:run-all")
    expect(notebook(tab).get_by_text("(8, 50, 4) -> ")).to_be_attached()
    assert figure.evaluate("image => image.decode().then(() => image.naturalWidth)") > 300
    assert notebook(tab).locator('[data-mime-type="application/vnd.jupyter.stderr"]').count() == 0


def test_a_readers_model_is_found_reloaded_and_refused_in_view(open_tab, folder, tmp_path):
    (folder / "net.py").write_text(NET)
    torch.save(torch.ones(1), folder / "example.pt")
    name = "module_and_parameter.ipynb"
    tab = open_tab(f"modules/{name}", theme="dark")
    outputs = notebook(tab).locator(".jp-OutputArea-output")
    errors = notebook(tab).locator('[data-mime-type="application/vnd.jupyter.stderr"]')
    refusals = itertools.count()

    def refused_in_view(model, cause):
        type_in_first_cell(tab, f"{model}\nmax_rows = 40")
        choose(tab, "Run", "runmenu:run-all")
        expect(errors.first).to_contain_text(cause)
        wait_until_idle(tab, name)
        expect(errors.first).to_be_in_viewport()
        tab.wait_for_timeout(1000)  # nothing scrolls away again
        tab.screenshot(path=tmp_path / f"refused {next(refusals)}.png")
        expect(errors.first).to_be_in_viewport(timeout=1)
        assert outputs.get_by_text("renamed.weight").count() == 0

    refused_in_view("model = net.py:build", "SyntaxError")  # before the kernel has run anything
    type_in_first_cell(tab, 'model = "net.py:build"\nmax_rows = 40')
    for layer in ("earlier", "renamed"):
        (folder / "parts.py").write_text(PARTS.format(layer))
        choose(tab, "Run", "runmenu:run-all")
        expect(outputs.get_by_text(f"{layer}.weight").or_(errors).first).to_be_attached()
        wait_until_idle(tab, name)
        assert errors.all_inner_texts() == []

    refused_in_view("model = net.py:build", "SyntaxError")
    refused_in_view(
        'model = "absent.py:build"', f"{folder}/modules/absent.py and {folder}/absent.py"
    )
    (folder / "parts.py").write_text(PARTS.format("renamed") + "    def state_dict(self): 1 / 0")
    refused_in_view('model = "net.py:build"', "parts.py, line 6")
    assert len(errors.first.inner_text()) < 500
