"""`make site`, built once, served on loopback below a folder, and read in a real browser."""

import functools
import http.server
import threading

import pytest
from filelock import FileLock
from playwright.sync_api import sync_playwright

from site_support import (
    DESKTOP,
)
from tools.preview import find_chromium, launch_chromium
from tools.site.builder import build, whole_book
from tools.site.document import Document

FORMULAS = (
    r"""# Formulas

It costs $5 or $6, and is $\frac{a}{b}$.

$$\sum_{i=1}^n """
    + "x_i + " * 60
    + "1$$"
)


@pytest.fixture(scope="session")
def site(tmp_path_factory, worker_id):
    """The workers of one run share the site, and the first that needs it builds it."""
    base = tmp_path_factory.getbasetemp()
    served = (base if worker_id == "master" else base.parent) / "served"
    folder = served / "my 站点"
    with FileLock(served.with_suffix(".lock")):
        if not folder.exists():
            build(folder, [*whole_book(), Document("formulas", FORMULAS, in_side_bar=False)])
    return folder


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
