"""The map's page in Chromium at 1280 x 800, on pairs in several scripts. The tests share one open page."""

import json
import os
import re
import threading
import unicodedata
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.browser import open_page
from tests.support.mapped import FIXTURES, map_of, read_lines, run_map, section
from tests.support.scored import paragraphs, read_scores, save_model, score, write_records

for library in ("embedding_atlas", "openTSNE", "matplotlib"):
    pytest.importorskip(library)

pytestmark = pytest.mark.xdist_group("page")  # one browser, and the tests in their order

CODE = "def area(r):\n    if r:\n\t\treturn 3 * r  # <b>twice</b>\n\n    return 0"
PAIRS = [
    ("中国的首都是北京。", "对。"),
    ("北方的京剧", "東京は日本の首都です。"),
    ("กรุงเทพเป็นเมืองหลวงของประเทศไทย", "ใช่"),
    ("A CAFE by the sea", "A café"),
    ("Un cafe\u0301 noir", "coffee, a cave, a safe"),
    ("ΟΔΟΣ", "Москва, مرحبا بالعالم, नमस्ते दुनिया 🙂"),
    ("It's 100% a_b", "'); DROP TABLE dataset; -- \\ (a.*b) $filter"),
    ("Write it:\n  in Python", CODE),
    ("data:image/svg+xml,<svg/>", "https://elsewhere.invalid/<img src=x onerror='window.ran=1'>"),
    ("Long. " * 4000 + "终点在这里", "Short."),
    ("é\0 after a zero", "Long. " * 4000 + "the very end"),
]
CLUSTER = re.compile(r"^M\d+\b")
FIRST_ID = 1000  # the viewer would write it 1,000


def records():
    """Every way in which a column could lose something: nulls, missing fields, their order, and whole floats."""
    texts = paragraphs(60)
    pairs = PAIRS + [(q[:80], a[:60]) for q, a in zip(texts[::2], texts[1::2], strict=True)]
    made = [
        {"id": f"r{n}", "q": q, "a": a, "source": "book", "outcome": n, 'odd "name"': [{"n": n}], "stars": n / 2}
        for n, (q, a) in enumerate(pairs)
    ]
    made[0] |= {"note": None, "source": None, "stars": 1}
    made[1] = {"note": "first"} | made[1]
    made[8]["source"] = "data:image/svg+xml,<svg/>"
    return made


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    save_model(folder / "model")
    file = write_records(folder / "pairs.jsonl", [{}] * FIRST_ID + records())
    flags = ["--prompt-field", "q", "--response-field", "a", "--skip-bad-records"]
    score(folder / "model", file, folder / "scores", *flags)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("megatron.datamap.site._RECORD_FILE_BYTES", 1)
        assert run_map(folder / "scores", "--clusters", 14) == 0
    return SimpleNamespace(scores=folder / "scores", map=map_of(folder / "scores"), records=records())


@pytest.fixture(scope="module")
def page(case):
    """From an ordinary web server, which lets the browser keep old files."""
    for path in case.map.glob("site/data/*"):
        os.utime(path, (0, 0))
    handler = partial(SimpleHTTPRequestHandler, directory=case.map / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, open_page(1280, 800) as opened:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        opened.unroute_all()  # routing turns the cache off; names still do not resolve
        opened.goto(f"http://127.0.0.1:{server.server_port}/")
        opened.get_by_text(f"{len(case.records)} points", exact=True).wait_for()
        yield opened
        server.shutdown()
    assert opened.script_errors == []


def search(page, query):
    """The cards that it finds."""
    if not page.get_by_role("searchbox").is_visible():
        page.get_by_role("button", name="Search").click()
    count = page.get_by_text(re.compile(r"^(No result found|\d+ results?)\.$"))
    page.get_by_role("searchbox").fill("")
    count.wait_for(state="detached")
    page.get_by_role("searchbox").fill(query)
    count.locator("..").get_by_text(query.strip(), exact=True).wait_for()  # an earlier query may answer first
    return page.locator("button:has(.plain-text)")


def select_books(case, page):
    """A selection takes effect only once the queries of the one before have ended."""
    page.get_by_text("book", exact=True).locator("visible=true").last.click()
    page.get_by_text(f"{len(case.records) - 2} points", exact=True).wait_for()


def clear_selection(page, samples):
    page.get_by_title("Clear filters").click()
    page.get_by_text(f"{samples} / {samples} points", exact=True).wait_for()


def reopen(page, samples):
    """The latest map, in its opening view."""
    address = page.url.partition("#")[0]
    page.goto("about:blank")
    page.goto(address)
    page.get_by_text(f"{samples} points", exact=True).wait_for()


def ids_of(cards):
    return [int(re.search(r"^id\n(\S+)$", text, re.MULTILINE)[1]) for text in cards.all_inner_texts()]


def test_the_losses_and_the_texts_are_in_view(page):
    table = page.locator("table", has=page.locator("th", has=page.get_by_text("prompt", exact=True)))
    right = table.evaluate("table => table.parentElement.getBoundingClientRect().right")
    for name in ("id", "loss", "prompt", "response"):
        box = page.locator("th", has=page.get_by_text(name, exact=True)).bounding_box()
        assert box["x"] + box["width"] <= right


def test_the_chart_of_clusters_draws_their_losses(case, page):
    reported = section(case.map, "Clusters by loss")
    rows = page.get_by_title(CLUSTER).filter(has=page.locator(".h-4"))
    rows.last.wait_for()

    assert [re.search(r"^(M\d+).*\n(\S+) \((\d+)\)$", text).groups() for text in rows.all_inner_texts()] == [
        tuple(row[:3]) for row in reported
    ]
    widths = [row.locator("[style*=background]").bounding_box()["width"] for row in rows.all()]
    losses = [float(row[1]) for row in reported]
    assert [width / widths[0] for width in widths] == pytest.approx([loss / losses[0] for loss in losses], abs=2e-3)


def test_the_clusters_of_highest_loss_get_the_colours(case, page):
    sizes = [int(row[2]) for row in section(case.map, "Clusters by loss")]
    assert min(sizes[:10]) < max(sizes[10:])  # so the largest ten are others

    page.locator("select:visible").first.select_option(label="model_cluster (VARCHAR)")

    legend = page.locator("table", has_text="(other 4)")
    assert re.findall(r"\bM(\d+)", legend.inner_text()) == [str(rank) for rank in range(1, 11)]
    colours = legend.locator("[style*=background]").evaluate_all("all => all.map(dot => dot.style.backgroundColor)")
    channels = [list(map(int, re.findall(r"\d+", colour))) for colour in colours]
    assert len(set(colours)) == 11 and all(max(rgb) - min(rgb) > 60 for rgb in channels[:10])


QUERIES = ["北京", "首都", "เมืองหลวง", "cafe", "'); DROP TABLE dataset; -- \\", "the very end", "京北"]
MORE_QUERIES = ["café", "οδος", "москва", "بالعالم", "दुनिया", "🙂", "%", "a_b", "a.*b", "$filter", "a zero", "he "]


@pytest.mark.parametrize("query", QUERIES + [pytest.param(query, marks=pytest.mark.extended) for query in MORE_QUERIES])
def test_search_finds_exactly_the_samples_that_contain_the_query(case, page, query):
    def plain(text):
        return unicodedata.normalize("NFC", text).casefold()

    expected = [n for n, r in enumerate(case.records, FIRST_ID) if plain(query) in plain(f"{r['q']}\n\n{r['a']}")]

    assert ids_of(search(page, query)) == expected
    assert {plain(text) for text in page.locator("mark").all_text_contents()} <= {plain(query)}


def test_search_finds_an_id_that_the_report_cites(case, page):
    cited = re.search(r"id (\d+), loss", (case.map / "report.md").read_text())[1]

    assert ids_of(search(page, f"id {cited}")) == ids_of(search(page, cited)) == [int(cited)]


def test_search_finds_a_record_by_its_own_id_and_offers_nothing_that_fails(page):
    assert ids_of(search(page, "r7")) == [FIRST_ID + 7]
    assert page.locator("select:visible", has_text="Vector").count() == 0


def test_search_follows_the_selection(case, page):
    assert search(page, "中国").count() == 1

    select_books(case, page)
    page.get_by_text("No result found.").wait_for()
    assert search(page, "中国").count() == 0

    clear_selection(page, len(case.records))
    page.get_by_text("1 result.").wait_for()


def test_an_opened_sample_keeps_its_form_and_shows_where_the_response_begins(page):
    search(page, "def area").click()

    opened = page.locator("[style*='max-height: 300px']")
    assert opened.inner_text().startswith(f"prompt\nWrite it:\n  in Python\nresponse\n{CODE}\nid\n1007")
    assert search(page, "终点").locator(".plain-text").last.inner_text() == "Short."


def test_samples_stay_text(page):
    card = search(page, "onerror")

    assert card.locator(".plain-text").all_inner_texts() == list(PAIRS[8])
    assert card.locator("img, a").count() == 0 and page.evaluate("window.ran") is None


@pytest.mark.parametrize(
    "form", ["JSONL", *(pytest.param(f, marks=pytest.mark.extended) for f in ("CSV", "Parquet", "JSON"))]
)
def test_an_export_has_whole_records_and_chooses_a_filtered_dataset(case, page, tmp_path, form):
    export = page.locator("[title='Export the selected points']:visible")
    if not export.count():
        select_books(case, page)
        page.get_by_title("Export Selection").click()
    page.locator("select:visible", has_text="JSONL").select_option(label=form)
    with page.expect_download() as download:
        export.click()
    download.value.save_as(file := tmp_path / download.value.suggested_filename)

    chosen = [record for record in case.records if record["source"] == "book"]
    if form == "JSONL":
        rows = read_lines(file)
        assert [row["text"] for row in rows] == [f"{record['q']}\n\n{record['a']}" for record in chosen]
        assert all(
            r[name] == row[{"id": "input_id"}.get(name, name)]
            for r, row in zip(chosen, rows, strict=True)
            for name in r
        )
    for flag, expected in (("--keep-ids", chosen), ("--drop-ids", [case.records[0], case.records[8]])):
        kept = tmp_path / f"{flag[2:]}.jsonl"
        assert run_map(case.scores, "--output", case.map.with_name("other"), flag, file, "--filtered", kept) == 0
        assert kept.read_text() == "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in expected)


def test_a_reload_shows_the_new_map(case, page):
    page.locator("select:visible", has_text="loss_percentile").select_option(label="split (VARCHAR)")
    page.wait_for_url(re.compile("state="))
    scores = FIXTURES / "scores_v1"
    assert run_map(scores, "--output", case.map, "--baseline", scores, "--clusters", 2) == 0

    page.reload()

    page.get_by_text("60 points", exact=True).wait_for()
    rows = page.get_by_title(CLUSTER).filter(has=page.locator(".h-4"))
    rows.last.wait_for()
    assert rows.count() == 2
    assert page.locator("select:visible option:checked").first.text_content() == "loss_change (FLOAT)"
    assert len(list(case.map.glob("site/data/records-*"))) == 1


@pytest.fixture(scope="module")
def pairs(case, page):
    """The page shows them from here on."""
    scores = FIXTURES / "scores_v3"
    assert run_map(scores, "--output", case.map, "--no-baseline", "--clusters", 2) == 0
    return read_scores(scores)


@pytest.mark.parametrize(
    "size",
    [(1366, 650), *(pytest.param(s, marks=pytest.mark.extended) for s in [(2560, 1300), (900, 1400), (1024, 500)])],
)
def test_the_map_opens_with_every_point_in_view(pairs, page, size):
    page.set_viewport_size({"width": size[0], "height": size[1]})
    reopen(page, 24)
    canvas = page.locator("canvas").first.bounding_box()
    legend = page.locator("table", has_text="or more").bounding_box()

    def select(left, bottom):
        """From there to the map's upper right corner."""
        page.keyboard.down("Shift")
        page.mouse.move(left, bottom)
        page.mouse.down()
        page.mouse.move(canvas["x"] + canvas["width"] - 1, canvas["y"] + 1, steps=2)
        page.mouse.up()
        page.keyboard.up("Shift")

    select(legend["x"] - 12, legend["y"] + legend["height"])
    page.get_by_text("0 / 24 points", exact=True).wait_for()
    select(canvas["x"] + 2, canvas["y"] + canvas["height"] - 24)
    page.get_by_text("24 / 24 points", exact=True).wait_for()


def test_a_band_of_the_legend_selects_its_samples(pairs, page):
    reopen(page, 24)
    page.locator("select:visible").first.select_option(label="margin (FLOAT)")
    lowest = page.get_by_text(re.compile("or less$"))
    count = np.count_nonzero(np.array(pairs["margin"]) <= float(lowest.inner_text().split()[0]))

    lowest.click()

    page.get_by_text(f"{count} points", exact=True).wait_for()
    assert 0 < count < 12


def test_search_reads_rejected_responses(pairs, page):
    reopen(page, 24)
    query = max(pairs["rejected_response"], key=len)

    assert not any(query in text for text in pairs["text"])
    assert ids_of(search(page, query)) == [pairs["rejected_response"].index(query)]
