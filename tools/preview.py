"""Photograph stored pages in Chromium: python -m tools.preview TOPIC... [--dark]."""

import argparse
import shutil

import nbformat
from playwright.sync_api import Browser, Playwright, sync_playwright

from torchbook.content.catalogue import find_page
from torchbook.files import NOTEBOOKS
from torchbook.running.html_export import to_html

WIDTH, HEIGHT = 1100, 2000


def find_chromium() -> str | None:
    names = ("chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


def launch_chromium(playwright: Playwright) -> Browser:
    return playwright.chromium.launch(
        executable_path=find_chromium(), args=["--disable-gpu", "--disable-quic"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="+")
    parser.add_argument("--dark", action="store_true")
    arguments = parser.parse_args()
    theme = "dark" if arguments.dark else "light"
    with sync_playwright() as playwright:
        tab = launch_chromium(playwright).new_page(viewport={"width": WIDTH, "height": 800})
        for topic in arguments.topics:
            tab.set_content(to_html(nbformat.read(find_page(topic).path, 4), topic, theme))
            length = tab.evaluate("document.documentElement.scrollHeight")
            for number, top in enumerate(range(0, length, HEIGHT), 1):
                path = NOTEBOOKS.parent / "drafts" / "previews" / f"{topic}-{theme}-{number}.png"
                tab.screenshot(
                    path=path,
                    full_page=True,
                    clip={"x": 0, "y": top, "width": WIDTH, "height": HEIGHT},
                )
                print(path)


if __name__ == "__main__":
    main()
