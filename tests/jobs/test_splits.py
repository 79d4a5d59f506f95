"""The split in the scores is the one that training used."""

import pytest

from megatron.run.cli import main
from tests.support.flags import flags_of
from tests.support.runs import metric, train
from tests.support.scored import paragraphs, score, write_records

pytest.importorskip("pyarrow")

PAIR = ["--prompt-field", "q", "--response-field", "a"]
BRIEFLY = {"train_iters": 1, "train_batch_size": 2, "text_split": None}


def preprocess(file, *flags):
    prefix = file.with_suffix("")
    arguments = ["--input", file, "--output-prefix", prefix, "--tokenizer-type", "CharLevelTokenizer", *flags]
    assert main(["preprocess", "--workers", "1", *map(str, arguments)]) == 0
    return f"{prefix}_text_document", f"{prefix}_text_label_document"


def test_a_raw_file_finds_the_dataset_that_was_made_of_it(tmp_path, capsys):
    records = [{"q": text[:10], "a": text[10:25] or "."} for text in paragraphs(203)]
    for position in (0, 5, 199):  # preprocess leaves these out, which moves the boundaries
        records[position]["a"] = ""
    file = write_records(tmp_path / "pairs.jsonl", records)
    tokens, labels = preprocess(file, *PAIR)
    keys = {"pack_impl": "unpacked", "split": "198,1,1", "eval_at_start": True}
    run = train(tmp_path / "run", data_path=tokens, label_data_path=labels, **keys, **BRIEFLY)

    raw = score(run, file, tmp_path / "raw", *PAIR)

    expected = ["unused" if position in (0, 5, 199) else "train" for position in range(201)] + ["valid", "test"]
    assert raw["split"] == expected
    # Training's own figure for its one test sample.
    assert raw["loss"][-1] == pytest.approx(metric(run, "test/loss")[1], abs=1e-5)
    assert score(run, tokens, tmp_path / "tokens")["split"] == ["train"] * 198 + ["valid", "test"]
    assert "unknown" not in capsys.readouterr().err

    assert set(score(run, file, tmp_path / "cut", *PAIR, "--max-length", 20)["split"]) == {"unknown", "unused"}
    assert "give the flags that `deepy preprocess` had" in capsys.readouterr().err
    preprocess(write_records(file, records[::-1]), *PAIR)
    assert set(score(run, tokens, tmp_path / "changed")["split"]) == {"unknown"}
    assert "is not what it was" in capsys.readouterr().err


def test_score_takes_the_flags_that_preprocess_had(tmp_path):
    pytest.importorskip("ftfy")
    own = {"--output-prefix"}
    assert set(flags_of("preprocess")) - own <= set(flags_of("score"))
    records = [{"text": f"cafÃ© {n}", "q": f"Ã©{n}", "a": "naÃ¯ve", "ok": n % 2} for n in range(20)]
    file = write_records(tmp_path / "garbled.jsonl", records)
    rated = [*PAIR, "--ftfy", "--reward-field", "ok", "--binary-reward"]
    for name, flags in {"plain": ["--ftfy"], "rated": rated}.items():
        tokens, labels = preprocess(file, *flags)
        paths = {"data_path": tokens, "label_data_path": labels if name == "rated" else None}
        run = train(tmp_path / name, **paths, split="3,1", **BRIEFLY | {"seq_length": 16})

        found = score(run, file, tmp_path / f"{name}-scores", "--workers", 1, *flags)

        assert found["split"] == ["train"] * 15 + ["valid"] * 5 and "Ã" not in "".join(found["text"])


def test_listed_raw_files_keep_their_splits_and_their_division(tmp_path, capsys):
    files = [tmp_path / f"{name}.txt" for name in ("held", "other", "seen")]
    for number, file in enumerate(files):
        file.write_text("\n".join(paragraphs(12)[4 * number : 4 * number + 4]))
    paths = {"train_data_paths": [files[2]], "valid_data_paths": [files[0]], "data_path": None, "split": None}
    run = train(tmp_path / "run", **paths, **BRIEFLY | {"text_split": "line"})

    assert score(run, files, tmp_path / "found")["split"] == ["valid"] * 4 + ["unknown"] * 4 + ["train"] * 4
    assert f"the split of {files[1]} is recorded as unknown" in capsys.readouterr().err
    told = score(run, files, tmp_path / "told", "--split", "test", "valid", "train")
    assert told["split"] == ["test"] * 4 + ["valid"] * 4 + ["train"] * 4
