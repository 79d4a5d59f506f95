"""What `deepy map` compares, and what `--filtered` writes: splits, companions and ids."""

import gzip
import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from megatron.data.description import read_description
from megatron.data.indexed import IndexedDataset, IndexedWriter
from megatron.text.readers import read_records
from tests.support.mapped import FIXTURES, map_of, read_lines, run_map, section
from tests.support.runs import metric, train
from tests.support.scored import paragraphs, read_scores, score, score_arguments, write_records
from tests.support.text_tools import documents, preprocess
from tests.support.tuning import save_chat_model, write_preference_data

for library in ("embedding_atlas", "openTSNE", "matplotlib"):
    pytest.importorskip(library)
pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    """They take most of a small map's time, and other tests look at them."""
    monkeypatch.setattr("megatron.datamap.build.draw_picture", lambda *_: None)
    monkeypatch.setattr("megatron.datamap.site.write_viewer", lambda *_: None)
    monkeypatch.setattr("megatron.datamap.layouts.project", lambda vectors: vectors[:, :2])


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """The models `base`, `early` and `late`, pairs under `p`, and rated examples under `r`."""
    folder = tmp_path_factory.mktemp("filtering")
    keys = write_preference_data(folder, save_chat_model(folder / "base"))
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    for name in ("early", "late"):
        for parameter in model.parameters():
            parameter.data += 0.03 * torch.randn_like(parameter)
        model.save_pretrained(shutil.copytree(folder / "base", folder / name))
    return folder, keys


def shown(folder):
    return parquet.read_table(folder / "site/data/dataset.parquet").to_pydict()


def edit_losses(source, target, change):
    shutil.copytree(source, target)
    table = parquet.read_table(source)
    losses = pa.array(change(table["loss"].to_numpy()), pa.float32())
    parquet.write_table(
        table.set_column(table.column_names.index("loss"), "loss", losses), target / "part-000000.parquet"
    )
    return target


@torch.no_grad()
def raw_margins(model, stem):
    model = AutoModelForCausalLM.from_pretrained(model)
    sums = []
    for side in ("chosen", "rejected"):
        rows = zip(documents(f"{stem}_{side}_document"), documents(f"{stem}_{side}_label_document"), strict=True)
        rows = [(torch.tensor([tokens]), torch.tensor([labels])) for tokens, labels in rows]
        sums.append([-model(ids, labels=labels).loss * (labels[0, 1:] != -100).sum() for ids, labels in rows])
    return np.subtract(*sums)


@pytest.mark.parametrize("flags", [[], ["--reference", "late"]])
def test_a_baseline_of_pairs_is_measured_against_the_same_reference(case, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(case[0])
    score("late", "p", tmp_path / "now", "--reference", "base")
    score("early", "p", tmp_path / "before", *flags)

    assert run_map(tmp_path / "now", "--baseline", tmp_path / "before") == run_map(tmp_path / "now") == 0

    base, early, late = (raw_margins(name, "p") for name in ("base", "early", "late"))
    found = shown(tmp_path / "now-map")
    assert found["baseline_loss"] == pytest.approx(np.logaddexp(0, -0.1 * (early - base)), abs=1e-4)
    outcomes = np.array(found["outcome"])
    assert set((late > early)[outcomes == "learned"]) == set((late < early)[outcomes == "forgotten"]) == {True}


def test_pairs_of_format_2_open_and_are_compared_only_where_their_references_allow(tmp_path, capsys, refused):
    old = shutil.copytree(FIXTURES / "scores_v2_pairs", tmp_path / "old")

    assert run_map(old / "tuned", "--output", old / "map") == 0
    notes = capsys.readouterr().err
    assert "Laying out" not in notes and "may have another reference" in notes
    assert "Score tuned again" in refused("map", old / "tuned", "--baseline", old / "base")
    # Those are the scores that the advice gives. Against itself, the reference has a margin of 0.
    assert run_map(FIXTURES / "scores_v3", "--baseline", old / "base", "--output", tmp_path / "map") == 0
    assert shown(tmp_path / "map")["baseline_loss"] == pytest.approx([np.log(2)] * 24, abs=1e-5)


def test_other_labels_of_the_rejected_side_are_other_scores(case, tmp_path, refused):
    for path in case[0].glob("p_*"):
        shutil.copy(path, tmp_path)
    score(case[0] / "base", tmp_path / "p", tmp_path / "first")
    labels = documents(tmp_path / "p_rejected_label_document")
    with IndexedWriter(tmp_path / "p_rejected_label_document", np.int32) as writer:
        for values in labels:
            writer.add([*values[:-1], -100])
    score(case[0] / "base", tmp_path / "p", tmp_path / "second")

    assert "other tokens or labels" in refused(*score_arguments(case[0] / "base", tmp_path / "p", tmp_path / "first"))
    assert "different tokens" in refused("map", tmp_path / "second", "--baseline", tmp_path / "first")
    assert "has changed" in refused("map", tmp_path / "first", "--drop-ids", 1, "--filtered", tmp_path / "kept")


def test_a_change_as_small_as_rounding_is_none(tmp_path):
    change = np.resize([1e-4, -1e-4, 0.009, 0.02, -0.02], 61)
    before = edit_losses(FIXTURES / "scores_v1", tmp_path / "before", lambda loss: loss - change)
    barely = edit_losses(FIXTURES / "scores_v1", tmp_path / "barely", lambda loss: loss - 1e-4)
    mapping = [FIXTURES / "scores_v1", "--output", tmp_path / "map", "--baseline"]

    assert run_map(*mapping, before) == 0
    found = shown(tmp_path / "map")
    assert found["outcome"] == [(["unchanged"] * 3 + ["forgotten", "learned"])[n % 5] for n in found["id"]]
    assert run_map(*mapping, barely) == 0
    assert "rose in 0 of" in section(tmp_path / "map", "Forgotten")
    assert "rose most" not in (tmp_path / "map/report.md").read_text()
    manifest = before / "_scores.json"
    manifest.write_text(manifest.read_text().replace("float32", "bfloat16"))
    assert run_map(*mapping, before) == 0 and set(shown(tmp_path / "map")["outcome"]) == {"unchanged"}


def test_each_split_of_records_gets_a_file(case, tmp_path, refused):
    records = [{"text": text[:40]} for text in paragraphs(12)]
    score(case[0] / "base", write_records(tmp_path / "all.jsonl", records), tmp_path / "s", "--split", "6,3,3")

    assert run_map(tmp_path / "s", "--drop-ids", 0, 6, "--filtered", tmp_path / "clean.jsonl") == 0

    written = [read_lines(tmp_path / f"clean{end}.jsonl") for end in ("", "_valid", "_test")]
    assert written == [records[1:6], records[7:9], records[9:]]
    (tmp_path / "clean.jsonl").unlink()
    assert "clean_valid.jsonl" in refused(
        "map", tmp_path / "s", "--drop-ids", 0, "--filtered", tmp_path / "clean.jsonl"
    )
    assert run_map(tmp_path / "s", "--keep-ids", 10, "--filtered", tmp_path / "one.jsonl") == 0
    assert [path.name for path in tmp_path.glob("one*")] == ["one_test.jsonl"]


def test_a_file_named_test_stays_apart_though_the_model_does_not_know_it(case, tmp_path):
    records = [{"text": text[:40]} for text in paragraphs(9)]
    files = [write_records(tmp_path / "test.jsonl", records[:3]), write_records(tmp_path / "train.jsonl", records[3:])]
    score(case[0] / "base", files, tmp_path / "s")

    assert run_map(tmp_path / "s", "--drop-ids", 8, "--filtered", tmp_path / "out/clean.jsonl") == 0

    assert read_lines(tmp_path / "out/clean_test.jsonl") == records[:3]
    assert [record.fields for record in read_records([str(tmp_path / "out")])] == records[3:8]


@pytest.mark.parametrize("flags", [[], ["--labels", "none"]])
def test_a_filtered_dataset_has_all_that_training_needs(case, tmp_path, flags):
    folder, keys = case
    score(folder / "base", folder / "r_*.bin", tmp_path / "s", "--split", "2,0,1", *flags)

    assert run_map(tmp_path / "s", "--drop-ids", 2, 20, "--filtered", tmp_path / "kept_document") == 0

    for name, numbers in (("kept", [0, 1, *range(3, 16)]), ("kept_test", [16, 17, 18, 19, 21, 22, 23])):
        for end in ("_document", "_label_document", "_reward_document"):
            whole, kept = (
                IndexedDataset(f"{stem}{end}", allow_floats=True) for stem in (folder / "r_text", tmp_path / name)
            )
            assert [kept[n].tolist() for n in range(len(kept))] == [whole[n].tolist() for n in numbers]
        assert (
            read_description(f"{tmp_path}/{name}_document").layout
            == read_description(f"{folder}/r_text_document").layout
        )
    if not flags:
        train(tmp_path / "run", **keys["kto"] | {"data_path": tmp_path / "kept_document", "train_iters": 1})


def test_changed_rewards_are_noticed_and_scoring_again_accepts_them(case, tmp_path, refused):
    for path in case[0].glob("r_*"):
        shutil.copy(path, tmp_path)
    score(case[0] / "base", tmp_path / "r_text_document", tmp_path / "s")
    with IndexedWriter(tmp_path / "r_text_reward_document", np.float32) as writer:
        writer.add_many(np.arange(24.0), [1] * 24)
    filtering = [tmp_path / "s", "--keep-ids", 3, 5, "--filtered", tmp_path / "kept_document"]

    assert "r_text_reward_document has changed" in refused("map", *filtering)
    score(case[0] / "base", tmp_path / "r_text_document", tmp_path / "s")
    assert run_map(*filtering) == 0
    assert IndexedDataset(tmp_path / "kept_reward_document", allow_floats=True).tokens.tolist() == [3, 5]


def test_ids_are_the_records_own_or_positions_and_never_guessed(case, tmp_path, refused):
    records = [{"id": n + 1, "text": text[:40]} for n, text in enumerate(paragraphs(8))]
    records[5]["id"] = "doc 1, draft"
    score(case[0] / "base", write_records(tmp_path / "all.jsonl", records), scores := tmp_path / "s")
    exported = parquet.read_table(scores, columns=["id", "loss"]).to_pylist()

    def dropped(*flags):
        assert run_map(scores, "--filtered", tmp_path / "kept.jsonl", "--drop-ids", *flags) == 0
        kept = read_lines(tmp_path / "kept.jsonl")
        (tmp_path / "kept.jsonl").unlink()
        return [n for n, record in enumerate(records) if record not in kept]

    assert dropped(write_records(tmp_path / "bad.jsonl", records[2:4])) == [2, 3]
    assert dropped(write_records(tmp_path / "worst.jsonl", exported[2:4])) == [2, 3]
    assert dropped("doc 1, draft", 3) == [2, 5]
    for ids in (3, write_records(tmp_path / "ids.jsonl", [{"id": 3}])):
        assert "--id-kind own" in refused("map", scores, "--filtered", tmp_path / "kept.jsonl", "--drop-ids", ids)
    assert (dropped(3, "--id-kind", "own"), dropped(3, "--id-kind", "position")) == ([2], [3])


def test_dropping_some_samples_keeps_those_that_are_not_on_the_map(tmp_path):
    scores = edit_losses(FIXTURES / "scores_v1", tmp_path / "s", lambda loss: np.r_[loss[:3], np.inf, loss[4:]])

    assert run_map(scores, "--drop-ids", 5, "--filtered", tmp_path / "kept.jsonl") == 0

    texts = [text for n, text in enumerate(read_scores(scores)["text"]) if text and n != 5]
    kept = read_lines(tmp_path / "kept.jsonl") + read_lines(tmp_path / "kept_valid.jsonl")
    assert sorted(record["text"] for record in kept) == sorted(texts)


def test_a_web_site_is_not_taken_for_a_map(tmp_path, refused):
    (tmp_path / "layouts").mkdir()
    (tmp_path / "report.md").write_text("mine")

    assert "other than a map" in refused("map", FIXTURES / "scores_v1", "--output", tmp_path)
    assert (tmp_path / "report.md").read_text() == "mine"


def test_one_outlier_does_not_stretch_the_colours(tmp_path):
    losses = np.r_[1, 90, np.linspace(1, 2, 59)]
    scores = edit_losses(FIXTURES / "scores_v1", tmp_path / "s", lambda old: np.where(np.isnan(old), old, losses))
    before = edit_losses(scores, tmp_path / "before", lambda loss: loss + np.linspace(-0.1, 3, 61))

    assert run_map(scores, "--baseline", before) == 0

    legends = json.loads((map_of(scores) / "site/data/metadata.json").read_text())["legends"]
    counts = [item["count"] for item in legends["loss"]]
    assert len(counts) == 7 and max(counts) - min(counts) <= 2
    found = shown(map_of(scores))
    for change, band in zip(found["loss_change"], found["__loss_change_band"], strict=True):
        red, _, blue = bytes.fromhex(legends["loss_change"][band]["color"][1:])
        assert np.sign(red - blue) == (np.sign(change) if abs(change) >= 0.01 else 0)


def test_long_pairs_are_cut_as_in_training(case, tmp_path):
    model = case[0] / "base"
    words = " ".join(paragraphs(9)).split()
    records = [{"prompt": " ".join(words[n : n + 70]), "chosen": words[n], "rejected": "No, never"} for n in range(6)]
    records[0] |= {"chosen": " ".join(words[:70]) + " yes", "rejected": " ".join(words[:70]) + " no"}
    flags = ["--prompt-field", "prompt", "--chosen-field", "chosen", "--rejected-field", "rejected"]
    source = write_records(tmp_path / "long.jsonl", records)
    assert preprocess(source, tmp_path / "long", "--vocab-file", model, *flags) == 0
    keys = {"data_path": tmp_path / "long", "split": "1,0,5", "train_iters": 1, "eval_iters": 1}
    run = train(tmp_path / "run", **case[1]["dpo"] | keys)

    for name, given in {"raw": [source, *flags], "tokens": [tmp_path / "long"]}.items():
        found = score(run, given[0], tmp_path / name, *given[1:])

        assert found["split"] == ["train"] + ["test"] * 5
        assert min(found["cut_tokens"]) > 0 and None not in found["loss"]
        assert np.mean(found["loss"][1:]) == pytest.approx(metric(run, "test/loss")[1], abs=1e-5)
        assert found["margin"][0] > 0.01  # its sides agree for longer than the context


def test_records_that_are_marked_bad_keep_their_ids_and_their_place(case, tmp_path):
    records = [{"prompt": f"Q{n}", "completion": f"A{n}", "label": n % 3 > 0} for n in range(12)]
    records[4]["completion"] = ""
    files = [write_records(tmp_path / "a.jsonl", records[:9]), write_records(tmp_path / "b.jsonl", records[9:])]
    flags = ["--prompt-field", "prompt", "--response-field", "completion", "--split", "train", "test"]
    found = score(case[0] / "base", files, tmp_path / "s", *flags)
    assert found["id"] == list(range(12))
    assert [n for n, split in enumerate(found["split"]) if split == "unused"] == [0, 3, 4, 6, 9]

    assert run_map(tmp_path / "s", "--drop-ids", 1, 6, "--filtered", tmp_path / "clean.jsonl") == 0

    assert read_lines(tmp_path / "clean.jsonl") == [records[n] for n in (0, 2, 3, 5, 7, 8)]
    assert read_lines(tmp_path / "clean_test.jsonl") == records[9:]


def test_labels_that_may_be_classes_are_refused_as_in_preprocess(case, tmp_path, refused):
    file = write_records(tmp_path / "a.jsonl", [{"q": f"Q{n}", "a": f"A{n}", "label": n % 3} for n in range(6)])
    given = [case[0] / "base", file, tmp_path / "s", "--prompt-field", "q", "--response-field", "a"]

    assert "--ignore-fields label kto_tag" in refused(*score_arguments(*given))
    assert None not in score(*given, "--ignore-fields", "label", "kto_tag")["loss"]


def test_a_file_that_two_inputs_reach_is_scored_once(case, tmp_path):
    (tmp_path / "data").mkdir()
    file = write_records(tmp_path / "data/a.jsonl", [{"text": "It is"}, {"text": "a truth"}])
    (tmp_path / "data/a.jsonl.gz").write_bytes(gzip.compress(file.read_bytes()))
    other = write_records(tmp_path / "b.jsonl", [{"text": "universally"}])

    found = score(case[0] / "base", [file, f"{file}.gz", tmp_path / "data", other], tmp_path / "s")

    assert found["text"] == ["It is", "a truth", "universally"]


def test_two_models_are_compared_only_in_one_precision(case, tmp_path, refused):
    data = case[0] / "r_text_document"
    score(case[0] / "late", data, tmp_path / "late")
    score(case[0] / "early", data, tmp_path / "half", "--precision", "bfloat16")

    assert "--precision fp32" in refused("map", tmp_path / "late", "--baseline", tmp_path / "half")
    score(case[0] / "early", data, tmp_path / "full", "--precision", "fp32")
    assert run_map(tmp_path / "late", "--baseline", tmp_path / "full") == 0
