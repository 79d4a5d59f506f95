"""The manual's site can be searched in a browser that reaches nothing but loopback."""

import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.browser import open_page
from tests.support.runs import ROOT


@pytest.fixture
def site_url(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path], cwd=ROOT, check=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("query", "expected"), [("RoPE", "keys.html"), ("--ftfy", "commands.html"), ("norm: rmsnorm", "keys.html")]
)
def test_a_search_finds_pages_without_the_internet(site_url, query, expected):
    with open_page() as page:
        page.goto(f"{site_url}/index.html")
        page.fill("#rtd-search-form input[name=q]", query)
        page.keyboard.press("Enter")
        page.locator(f"#mkdocs-search-results a[href*='{expected}']").first.click()
        page.wait_for_url(f"**/{expected}*")
        assert query.split()[-1] in page.inner_text("[role=main]")
        assert (page.outside_requests, page.script_errors) == ([], [])
