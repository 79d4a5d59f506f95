"""`deepy map` on the kept scores of format 1: three topics of twenty samples, and an empty sample."""

import json
import re
import shutil
import urllib.error
import urllib.request

import numpy as np
import pytest

from megatron.data.description import DatasetDescription, ExampleLayout, read_description, write_description
from megatron.data.indexed import IndexedDataset
from megatron.run.cli import main
from tests.support.browser import page  # noqa: F401
from tests.support.mapped import FIXTURES, map_of, read_lines, run_map, section, served
from tests.support.sample_data import write_dataset
from tests.support.scored import read_scores, save_model, score, write_records
from tests.support.tuning import save_chat_model, write_preference_data

for library in ("embedding_atlas", "openTSNE", "matplotlib"):
    pytest.importorskip(library)
pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

FIXTURE = FIXTURES / "scores_v1"
LOSSES = {"garden": 2.0, "music": 3.0, "travel": 1.0}
MARKUP = '<script>window.ran=1</script><img src=x onerror="window.ran=1"> zebra'


def with_losses(folder, loss_of):
    """The kept scores, with `loss_of(source, split)` for each loss. A validation sample weighs double."""
    shutil.copytree(FIXTURE, folder)
    table = parquet.read_table(FIXTURE)
    rows = table.select(["source", "split", "loss"]).to_pylist()
    losses = pa.array([row["loss"] and loss_of(row["source"], row["split"]) for row in rows], pa.float32())
    table = table.set_column(table.column_names.index("loss"), "loss", losses)
    counted = pa.array([10 if row["split"] == "train" else 20 for row in rows], pa.int32())
    table = table.set_column(table.column_names.index("counted_tokens"), "counted_tokens", counted)
    parquet.write_table(table, folder / "part-000000.parquet")
    return folder


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    """Mapped once, into the default folder."""
    folder = with_losses(tmp_path_factory.mktemp("map") / "scores", lambda source, split: LOSSES[source])
    assert main(["map", str(folder), "--clusters", "3"]) == 0
    return folder


def test_the_report_ranks_topics_by_loss_and_names_them(scores):
    from PIL import Image

    rows = section(map_of(scores), "Clusters by loss")
    assert [(row[0], row[1], row[2], row[4]) for row in rows] == [
        ("M1", "3.000", "20", "music (100%)"),
        ("M2", "2.000", "20", "garden (100%)"),
        ("M3", "1.000", "20", "travel (100%)"),
    ]
    assert set(rows[0][5].split(", ")) == {"pianoforte", "concert", "singing", "harp", "duet", "melody"}
    report = (map_of(scores) / "report.md").read_text()
    assert "1 more samples have no finite loss" in report
    assert all(line.startswith("    ") for line in report.splitlines() if "<" in line)
    colours = np.array(Image.open(map_of(scores) / "map.png").convert("RGB"))[:, :850].reshape(-1, 3)
    for end_of_the_scale in ([68, 1, 84], [253, 231, 37]):
        assert (abs(colours - end_of_the_scale) < 3).all(1).sum() > 20


def test_two_checkpoints_show_what_was_learned_forgotten_and_memorised(scores, tmp_path):
    change = {"garden": (-1.0, -1.0), "travel": (0.25, 0.25), "music": (-2.0, 0.5)}
    before = with_losses(tmp_path / "before", lambda source, split: LOSSES[source] - change[source][split == "valid"])

    assert run_map(scores, "--baseline", before, "--output", tmp_path / "map", "--clusters", 3) == 0

    def names_and_figures(title):
        return [(row[0][:2], *row[1:]) for row in section(tmp_path / "map", title)]

    # Music: (14 * -2 + 2 * 6 * 0.5) / 26.
    assert names_and_figures("Learned") == [("M2", "-1.000 ± 0.000", "20"), ("M1", "-0.846 ± 0.311", "20")]
    assert names_and_figures("Forgotten") == [("M3", "+0.250 ± 0.000", "20")]
    assert names_and_figures("Training loss fell") == [("M1", "-2.000 ± 0.000", "14", "+0.500 ± 0.000", "6")]
    shown = parquet.read_table(tmp_path / "map/site/data/dataset.parquet").to_pylist()
    assert all(row["loss_change"] == change[row["source"]][row["split"] == "valid"] for row in shown)


@pytest.mark.parametrize(
    ("flags", "sources"),
    [
        (["--drop-clusters", "M1"], {"garden", "travel"}),
        (["--keep-clusters", "m1,M2", "--max-loss", 2.5], {"garden"}),
        (["--min-loss", 2], {"garden", "music"}),
        (["--drop-clusters", "M1", "--drop-clusters", "M2"], {"travel"}),
    ],
)
def test_a_filtered_dataset_has_the_records_as_they_came(scores, tmp_path, capsys, flags, sources):
    assert run_map(scores, "--filtered", tmp_path / "kept.jsonl", *flags) == 0

    lines = [line for end in ("", "_valid") for line in (tmp_path / f"kept{end}.jsonl").read_text().splitlines()]
    rows = sorted(parquet.read_table(FIXTURE).to_pylist(), key=lambda row: row["split"])
    assert list(map(json.loads, lines)) == [
        {name: row[name] for name in ("text", "source", "stars")}
        | ({"tags": [row["source"][0]]} if row["id"] != 1 else {})
        for row in rows
        if row["source"] in sources and row["text"]
    ]
    assert '"stars": 1,' in "".join(lines)
    assert "a null in tags is left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (None, "3, 5 17"),
        ("ids.txt", "\ufeff17\r\n\r\n3\r\n5\r\n"),
        ("ids.csv", "ID;note\n3;a\n5;b\n17.0;c\n"),
        ("ids.csv", "id\n3\n5\n17\n"),
        ("ids.jsonl", '{"id": 3}\n{"id": "5"}\n{"id": 17}\n{"id": 3}\n'),
    ],
)
def test_samples_are_chosen_by_id(scores, tmp_path, name, content):
    if name:
        (tmp_path / name).write_bytes(content.encode())

    assert (
        run_map(scores, "--filtered", tmp_path / "kept.jsonl", "--keep-ids", tmp_path / name if name else content) == 0
    )

    texts = read_scores(FIXTURE)["text"]
    assert [record["text"] for record in read_lines(tmp_path / "kept.jsonl")] == [texts[3], texts[5], texts[17]]


def test_a_comparison_lasts_until_it_is_ended(scores, tmp_path, capsys):
    before = with_losses(tmp_path / "before", lambda source, split: {"travel": 0.5}.get(source, 3.0))
    output = ["--output", tmp_path / "map"]
    assert run_map(scores, *output, "--baseline", before, "--clusters", 3) == 0
    report = (tmp_path / "map/report.md").read_text()
    shutil.rmtree(before)

    for flags, sources in [
        (["--keep-outcomes", "forgotten"], {"travel"}),
        (["--drop-outcomes", "Forgotten,unchanged"], {"garden"}),
    ]:
        kept = tmp_path / f"{flags[0][2:]}.jsonl"
        assert run_map(scores, *output, *flags, "--filtered", kept) == 0
        records = read_lines(kept) + read_lines(kept.with_stem(f"{kept.stem}_valid"))
        assert {record["source"] for record in records} == sources and len(records) == 20
        assert (tmp_path / "map/report.md").read_text() == report
        assert "still compared with model" in capsys.readouterr().err
    assert run_map(scores, *output, "--no-baseline") == run_map(scores, *output) == 0
    assert "Forgotten" in report and "Forgotten" not in (tmp_path / "map/report.md").read_text()


@pytest.mark.parametrize("kept", ["map_v1", "map_v2"])
def test_stored_maps_go_on_with_their_clusters_and_comparison(tmp_path, capsys, kept):
    """Both compare the kept scores with ones that are 1 higher, but 1 lower for travel. They have 4 clusters."""
    output = shutil.copytree(FIXTURES / kept, tmp_path / "map")

    assert run_map(FIXTURE, "--output", output) == 0

    assert "Laying out" not in capsys.readouterr().err
    assert len(section(output, "Clusters by loss")) == 4
    rows = parquet.read_table(output / "site/data/dataset.parquet").to_pylist()
    assert [row["loss_change"] for row in rows] == pytest.approx([1 if r["source"] == "travel" else -1 for r in rows])
    assert run_map(FIXTURES / "scores_v2", "--output", output) == 0
    assert "ends, because" in capsys.readouterr().err
    assert "[response] " in (output / "report.md").read_text()


def test_datasets_and_records_of_several_samples_are_filtered_whole(tmp_path, capsys):
    save_model(tmp_path / "model")
    draw = np.random.default_rng(0)
    documents = [draw.integers(1, 99, size) for size in draw.integers(4, 90, 140)]
    labels = [np.r_[-100, -100, tokens[2:]] for tokens in documents]
    prefix = write_dataset(tmp_path / "d_document", documents)
    write_dataset(tmp_path / "d_label_document", labels)
    description = DatasetDescription(
        tokenizer_keys={}, vocabulary={}, layout=ExampleLayout(end_id=0), needs_labels=True
    )
    write_description(prefix, description)
    losses = np.array(score(tmp_path / "model", prefix, tmp_path / "s")["loss"])
    limit = np.median(losses)

    assert run_map(tmp_path / "s", "--filtered", tmp_path / "kept_document", "--max-loss", limit) == 0
    for name, given in (("kept_document", documents), ("kept_label_document", labels)):
        kept = IndexedDataset(tmp_path / name)
        assert [kept[n].tolist() for n in range(len(kept))] == [
            given[n].tolist() for n in np.flatnonzero(losses <= limit)
        ]
    unbound = {"dataset": "", "content": ""}
    assert read_description(str(tmp_path / "kept_document")).model_copy(update=unbound) == description
    write_dataset(prefix, [tokens[::-1] for tokens in documents])
    assert run_map(tmp_path / "s", "--filtered", tmp_path / "again", "--max-loss", limit) == 1
    assert "has changed since it was scored" in capsys.readouterr().err
    assert not list(tmp_path.glob("again*"))

    tasks = [{"instruction": f"Say {n}.", "instances": [{"output": "Yes"}, {"output": f"No {n}"}]} for n in range(4)]
    found = score(tmp_path / "model", write_records(tmp_path / "t.jsonl", tasks), tmp_path / "t", "--instructions")
    worst = int(np.argmax(found["loss"]))
    assert (
        run_map(tmp_path / "t", "--filtered", tmp_path / "kept.jsonl", "--max-loss", found["loss"][worst] - 1e-4) == 0
    )
    del tasks[worst // 2]
    assert list(map(json.loads, (tmp_path / "kept.jsonl").read_text().splitlines())) == tasks


def test_mistakes_say_how_to_fix_them(scores, tmp_path, capsys):
    def edited(name, old, new):
        manifest = shutil.copytree(FIXTURE, tmp_path / name) / "_scores.json"
        manifest.write_text(manifest.read_text().replace(old, new))
        return manifest.parent

    unfinished = shutil.copytree(FIXTURE, tmp_path / "unfinished", ignore=shutil.ignore_patterns("*.parquet"))
    taken = write_records(tmp_path / "taken.jsonl", [{"text": "mine"}])
    foreign = write_records(tmp_path / "foreign.jsonl", [{"id": 3, "token_count": 999}])
    empty = write_records(tmp_path / "empty.jsonl", [])
    for arguments, words in [
        ([tmp_path], "not a folder of scores"),
        ([unfinished], "Run the same `deepy score` command again"),
        ([edited("newer", '"version": 1', '"version": 4')], "score format 4"),
        ([edited("broken", '"columns"', "")], "is damaged"),
        ([scores, "--baseline", edited("input", '"input": "', '"input": "0')], "different inputs"),
        ([scores, "--baseline", edited("tokens", '"tokens": "', '"tokens": "0')], "different tokens"),
        ([scores, "--output", tmp_path], "something other than a map"),
        ([scores, "--output", scores / "map"], "among the scores"),
        ([scores, "--max-loss", 2], "Give both"),
        ([scores, "--filtered", tmp_path / "new.jsonl", "--drop-disagreements"], "no pairs"),
        ([scores, "--public"], "--upload-nomic"),
        ([scores, "--clusters", 61], "Give fewer"),
        ([scores, "--filtered", taken, "--max-loss", 2], "exists"),
        ([scores, "--filtered", tmp_path / "new.jsonl", "--max-loss", 0.5], "from 1.000 to 3.000"),
        ([scores, "--filtered", tmp_path / "new.jsonl", "--drop-clusters", "M4"], "M1 to M3"),
        ([scores, "--filtered", tmp_path / "new.jsonl", "--keep-outcomes", "forgotten"], "Add --baseline"),
        ([scores, "--filtered", tmp_path / "new.jsonl", "--drop-ids", 61], "no sample has the id '61'"),
        ([scores, "--filtered", tmp_path / "new.jsonl", "--drop-ids", "1,000"], "no sample has the id '000'"),
        ([scores, "--filtered", tmp_path / "new.jsonl", "--drop-ids", taken], "taken.jsonl, line 1: no sample"),
        ([scores, "--filtered", tmp_path / "new.jsonl", "--drop-ids", foreign], "this is not sample 3"),
        ([scores, "--filtered", tmp_path / "new.jsonl", "--drop-ids", empty], "holds no ids"),
    ]:
        assert run_map(*arguments) == 1
        assert words in capsys.readouterr().err
    assert taken.read_text() == '{"text": "mine"}\n'


def test_the_server_answers_only_to_this_machines_names(scores):
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with served(map_of(scores) / "site") as address:
        assert json.load(fetch(f"{address}data/metadata.json"))["isStatic"]
        with pytest.raises(urllib.error.HTTPError, match="403"):
            fetch(urllib.request.Request(f"{address}data/metadata.json", headers={"Host": "elsewhere.invalid"}))


def test_a_browser_without_a_network_shows_points_searches_and_reads(scores, page):  # noqa: F811
    with served(map_of(scores) / "site") as address:
        page.goto(address)
        page.get_by_text("60 points", exact=True).wait_for()
        page.locator("svg").get_by_text("M1 ").first.wait_for()

        # The topic with the highest loss is drawn in red. A click on one of its points shows that sample.
        x, y = next(filter(None, (page.evaluate(FIND_A_RED_POINT) for _ in range(100))))
        page.mouse.click(x, y)
        card = page.locator("div", has=page.get_by_text("cut_tokens", exact=True)).filter(has_text="loss_percentile")
        shown = card.filter(has=page.get_by_text("text", exact=True)).last.inner_text()
        row = parquet.read_table(scores).to_pylist()[int(re.search(r"\bid\s*(\d+)", shown)[1])]
        assert row["source"] == "music" and row["text"] in shown

        page.get_by_role("button", name="Search").click()
        page.get_by_role("searchbox").fill("zebra")
        page.get_by_text("1 result").wait_for()
        assert MARKUP in page.locator("div", has=page.locator("mark")).last.inner_text()
        assert page.evaluate("window.ran") is None
    assert (page.outside_requests, page.script_errors) == ([], [])


FIND_A_RED_POINT = """async () => {
    const canvas = document.querySelector("canvas"), box = canvas.getBoundingClientRect();
    const image = new Image();
    image.src = canvas.toDataURL();
    await image.decode();
    const copy = new OffscreenCanvas(image.width, image.height).getContext("2d");
    copy.drawImage(image, 0, 0);
    const pixels = copy.getImageData(0, 0, image.width, image.height).data;
    for (let at = 0; at < pixels.length; at += 4) {
        if (pixels[at] > pixels[at + 1] + 60 && pixels[at] > pixels[at + 2] + 60) {
            const scale = box.width / image.width;
            return [box.x + scale * ((at / 4) % image.width), box.y + scale * (at / 4 / image.width) + 2];
        }
    }
}"""


def test_a_map_of_pairs_shows_where_the_model_disagrees(tmp_path):
    model = save_chat_model(tmp_path / "base")
    prefix = write_preference_data(tmp_path, model)["dpo"]["data_path"]
    assert main(["score", f"--model={model}", f"--input={prefix}_chosen_document", f"--output={tmp_path}/s"]) == 0
    margins = np.array(parquet.read_table(tmp_path / "s")["margin"])
    assert main(["map", f"{tmp_path}/s", "--clusters=2", "--drop-disagreements", f"--filtered={tmp_path}/kept"]) == 0
    assert f"in {(margins <= 0).sum()} of 24 pairs" in (tmp_path / "s-map/report.md").read_text()
    shown = parquet.read_table(tmp_path / "s-map/site/data/dataset.parquet").to_pydict()
    assert shown["preference"] == ["agrees" if margin > 0 else "disagrees" for margin in margins]
    for side in ("chosen", "rejected", "rejected_label"):
        kept, whole = (IndexedDataset(f"{stem}_{side}_document") for stem in (tmp_path / "kept", prefix))
        assert kept.tokens.tolist() == [token for number in np.flatnonzero(margins > 0) for token in whole[number]]
