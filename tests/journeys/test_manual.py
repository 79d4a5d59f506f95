"""The manual's commands work as typed, and its links lead somewhere."""

import re
import shutil

import pytest

from tests.support.manual import BLOCK, follow, write_readers_files
from tests.support.runs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK_START = ROOT / "docs" / "quickstart.md"


@pytest.fixture(scope="module")
def after_quick_start(tmp_path_factory, shared):
    folder = tmp_path_factory.mktemp("reader")
    write_readers_files(folder, shared / "corpora")
    assert follow(QUICK_START, folder) > 5
    return folder


@pytest.mark.extended
@pytest.mark.xdist_group("manual")
@pytest.mark.parametrize("page", [page for page in PAGES if page != QUICK_START], ids=lambda page: page.stem)
def test_commands_run_as_typed(page, after_quick_start, tmp_path):
    follow(page, shutil.copytree(after_quick_start, tmp_path / "reader", symlinks=True))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
