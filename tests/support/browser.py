"""Pages in a real Chromium."""

import os
import shutil
from pathlib import Path

import pytest

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture(scope="module")
def browser():
    program = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if program is None and not os.environ.get("CI"):
        pytest.skip("it needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


def opened(browser, path, width=1200):
    """The page, once it has loaded with no error, no dialog and no request but its own."""
    page, events = browser.new_page(viewport={"width": width, "height": 800}), []
    for kind in ("console", "pageerror", "dialog", "requestfailed"):
        page.on(kind, lambda event: events.append(event))
    page.on("request", lambda request: events.append(request.url))
    page.goto(uri := Path(path).absolute().as_uri())
    assert events == [uri]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page
