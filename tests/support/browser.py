"""A page in a real browser. Use it with `from browser import page  # noqa: F401`."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

QUIET_FLAGS = [
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@pytest.fixture
def page():
    with open_page() as opened:
        yield opened


@contextmanager
def open_page(width=1400, height=900):
    """A Playwright page in headless Chromium that reaches only files and loopback.

    `page.outside_requests` lists what it was refused, and `page.script_errors` its uncaught exceptions.
    """
    sync_api = pytest.importorskip("playwright.sync_api")
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("chromium is not on PATH")
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=QUIET_FLAGS)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(120_000)
        page.outside_requests, page.script_errors = [], []

        def refuse(route):
            page.outside_requests.append(route.request.url)
            route.abort()

        page.route(_is_outside, refuse)
        page.on("pageerror", lambda error: page.script_errors.append(str(error)))
        yield page
        browser.close()


def _is_outside(url):
    parts = urlsplit(url)
    return parts.scheme in ("http", "https") and parts.hostname not in ("127.0.0.1", "localhost")
