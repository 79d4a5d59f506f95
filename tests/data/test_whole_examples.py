"""With only a data path, examples train whole, apart from each other, and on their responses alone."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from megatron.checkpoint.opening import open_model
from megatron.data.description import read_description, write_description
from megatron.messages import UserError
from megatron.plan.resolve import build_run_splits, resolve_run
from megatron.plan.settings import settings_for
from megatron.run.cli import main
from tests.support.runs import metric, train, write_config
from tests.support.text_tools import documents, preprocess, write_jsonl
from tests.support.tuning import FROM_THE_MODEL, preference_records, save_chat_model

EXAMPLES = ["--prompt-field", "q", "--response-field", "a"]
PAIRS = ["--prompt-field", "q", "--chosen-field", "a", "--rejected-field", "b"]
KEYS = {"split": "1", "eval_iters": 0, "train_batch_size": 4}


def written(folder, name, records, *flags):
    assert preprocess(write_jsonl(folder / f"{name}.jsonl", records), folder / name, *flags) == 0
    return f"{folder / name}_text_document"


def numbered(count):
    return [
        {"q": f"Q{number}" + "?" * (number % 7), "a": f"A{number}", "b": "No", "good": number % 2 == 0}
        for number in range(count)
    ]


def resolved(folder, **keys):
    run = resolve_run(settings_for("train", [str(write_config(folder / "run", **KEYS | keys))]))
    return run.config, build_run_splits(run.config, run.tokenizer, run.progress, 4)


def seen(sample, side=None):
    """For each document of a sample, what precedes the first token that counts, and the tokens that count."""
    pick = (lambda array: array) if side is None else (lambda array: array[side])
    tokens, labels, weights = map(pick, (sample.tokens, sample.labels, sample.loss_weights))
    segments = np.zeros_like(tokens) if sample.segment_ids is None else sample.segment_ids
    found = []
    for segment in np.unique(segments[weights > 0]):
        counted = np.flatnonzero((segments == segment) & (weights > 0))
        start = np.flatnonzero(segments == segment)[0]
        found.append((bytes(tokens[start : counted[0] + 1].tolist()), bytes(labels[counted].tolist())))
    return found


def whole(records):
    return Counter((f"{record['q']}\n".encode(), f"{record['a']}\0".encode()) for record in records)


def test_the_loss_is_that_of_transformers_on_each_example_alone(tmp_path):
    model = save_chat_model(tmp_path / "model")
    flags = ["--vocab-file", model, "--prompt-field", "prompt", "--response-field", "chosen"]
    records = [{key: record[key] for key in ("prompt", "chosen")} for record in preference_records(20)]
    training = written(tmp_path, "a", records[:10], *flags)
    held_out = written(tmp_path, "b", records[10:], *flags)
    keys = {"train_data_paths": [training], "valid_data_paths": [held_out], "test_data_paths": [held_out]}
    keys |= {"load": model, "split": None, "eval_iters": 9, "eval_at_start": True, "train_iters": 1}
    run = train(tmp_path / "run", **FROM_THE_MODEL | keys | {"optimizer": {"type": "SGD", "params": {"lr": 1e-12}}})

    oracle = transformers.AutoModelForCausalLM.from_pretrained(model)
    total = count = 0
    for tokens, labels in zip(documents(held_out), documents(tmp_path / "b_text_label_document"), strict=True):
        counted = sum(label != -100 for label in labels)
        total += oracle(torch.tensor([tokens]), labels=torch.tensor([labels])).loss.item() * counted
        count += counted
    assert metric(run, "valid/loss")[0] == pytest.approx(total / count, rel=1e-5)
    assert metric(run, "test/loss")[1] == pytest.approx(total / count, rel=1e-5)
    assert open_model(run).settings["train_label_data_paths"] == [f"{tmp_path}/a_text_label_document"]


@pytest.mark.parametrize(
    ("keys", "shares_rows"),
    [
        ({}, True),
        ({"pack_impl": "pack_until_overflow"}, True),
        ({"document_masking": False}, False),
        ({"attention_backend": "flash"}, False),
        ({"attention_config": [[["tests.api.faulty_layers:Mixer"], "all"]]}, False),
        ({"train_iters": None, "train_epochs": 1}, True),
    ],
    ids=str,
)
def test_an_epoch_has_each_example_once_and_whole(keys, shares_rows, tmp_path):
    records = numbered(30)
    _, splits = resolved(tmp_path, data_path=written(tmp_path, "d", records, *EXAMPLES), **keys)
    rows = [seen(splits.train[position]) for position in range(splits.train.orders[0].epoch_length)]
    assert Counter(example for row in rows for example in row) == whole(records)
    assert (len(rows) < 30) == shares_rows


def test_packing_that_cannot_be_masked_is_refused_with_a_hint(tmp_path):
    keys = {"data_path": written(tmp_path, "d", numbered(9), *EXAMPLES), "attention_backend": "flash"}
    with pytest.raises(UserError, match="set `document_masking: false`"):
        resolved(tmp_path, pack_impl="pack_until_overflow", **keys)
    resolved(tmp_path, pack_impl="pack_until_overflow", document_masking=False, **keys)


@pytest.mark.parametrize("length", [{}, {"train_iters": None, "train_epochs": 1}])
def test_plain_text_in_a_blend_with_examples_loses_nothing(length, tmp_path):
    records = numbered(30)
    text = "".join(map(chr, range(33, 127)))
    paths = [written(tmp_path, "text", [text]), written(tmp_path, "d", records, *EXAMPLES)]
    _, splits = resolved(tmp_path, data_path=None, split=None, train_data_paths=paths, **length)
    samples = [splits.train[position] for position in range(120)]
    assert {example for one in samples if one.source_id == 1 for example in seen(one)} == set(whole(records))
    learnt = {label for one in samples if one.source_id == 0 for label in one.labels[one.loss_weights > 0].tolist()}
    assert learnt == {*text[1:].encode(), 0}


def test_examples_for_validation_alone_leave_pretraining_as_it_is(tmp_path):
    records = numbered(9)
    keys = {"data_path": None, "split": None, "train_data_paths": [written(tmp_path, "text", ["Some text. " * 30])]}
    _, alone = resolved(tmp_path, **keys)
    _, splits = resolved(tmp_path, **keys, valid_data_paths=[written(tmp_path, "d", records, *EXAMPLES)], eval_iters=9)
    assert splits.train[3].segment_ids is None and np.array_equal(splits.train[3].tokens, alone.train[3].tokens)
    assert Counter(example for at in range(len(splits.valid)) for example in seen(splits.valid[at])) == whole(records)


@pytest.mark.parametrize("described", [True, False])
def test_gpt_neoxs_label_datasets_are_packed(described, tmp_path):
    path = written(tmp_path, "d", numbered(30), *EXAMPLES)
    write_description(path, read_description(path).model_copy(update={"gpt_neox_script": True}) if described else None)
    config, splits = resolved(tmp_path, data_path=path, label_data_path=f"{tmp_path}/d_text_label_document")
    assert (config.data.pack_impl, config.data.document_masking) == ("packed", False)
    assert splits.train[0].counts["padded"] == 0


def test_a_run_keeps_its_packing_and_examples_that_join_it_are_whole(tmp_path):
    records = numbered(30)
    first, second = (written(tmp_path, name, part, *EXAMPLES) for name, part in (("a", records), ("b", records[:9])))
    text = written(tmp_path, "text", ["Some text. " * 30])
    keys = {"data_path": None, "split": None, "exit_interval": 1}
    train(tmp_path / "run", **KEYS | keys, train_data_paths=[text])
    _, splits = resolved(tmp_path, **keys, train_data_paths=[text, second])
    assert seen(splits.train[5])[0] in whole(records)

    shutil.rmtree(tmp_path / "run")
    train(tmp_path / "run", **KEYS | keys, train_data_paths=[first])
    before = resolved(tmp_path, **keys, train_data_paths=[first])[1].train[5]
    write_description(first, None)
    after = resolved(tmp_path, **keys, train_data_paths=[first])[1].train[5]
    assert seen(after) == seen(before) and len(seen(after)) > 1


@pytest.mark.parametrize("kind", ["normal", "kto", "dpo", "rm"])
def test_a_long_example_is_cut_as_max_length_cuts_it(kind, tmp_path):
    records = [
        record | {"q": f"Start {'long ' * 3 * n}end", "a": "y" * (1 + 9 * n)} for n, record in enumerate(numbered(6))
    ]
    flags = {"normal": EXAMPLES, "kto": [*EXAMPLES, "--reward-field", "good"]}.get(kind, PAIRS)
    is_pairs = flags is PAIRS
    samples = []
    for name, more in (("uncut", []), ("cut", ["--max-length", 32 if is_pairs else 33])):
        path = written(tmp_path, name, records, *flags, *more)
        keys = {"data_path": tmp_path / name if is_pairs else path, "train_impl": kind, "pack_impl": "unpacked"}
        stream = resolved(tmp_path, **keys)[1].train
        sides = (0, 1) if is_pairs else (None,)
        samples.append([[seen(stream[position], side) for side in sides] for position in range(6)])
    assert samples[0] == samples[1]
    assert all(prompt.startswith(b"S") and prompt.endswith(b"d\n") for sample in samples[0] for [(prompt, _)] in sample)


def test_a_long_chat_keeps_its_last_response_in_one_segment(tmp_path):
    model = save_chat_model(tmp_path / "model")
    turns = [{"role": role, "content": "It is a truth. " * 3} for role in ("user", "assistant") * 4]
    samples = []
    for name, more in (("uncut", []), ("cut", ["--max-length", 65])):
        written(tmp_path, name, [{"text": turns}], "--vocab-file", model, "--messages-field", "text", *more)
        keys = FROM_THE_MODEL | {"load": model, "data_path": f"{tmp_path / name}_text_document"}
        samples.append(resolved(tmp_path, **keys)[1].train[0])
    assert samples[0].counts["cut"] > 0 and not samples[0].segment_ids.any()
    for field in ("tokens", "loss_weights", "positions"):
        np.testing.assert_array_equal(getattr(samples[0], field)[:60], getattr(samples[1], field)[:60])


def test_a_pair_that_differs_late_keeps_its_difference(tmp_path):
    written(tmp_path, "p", [{"q": "Why?", "a": "Well, " * 20 + "yes", "b": "Well, " * 20 + "no"}], *PAIRS)
    sample = resolved(tmp_path, data_path=tmp_path / "p", train_impl="dpo")[1].train[0]
    (chosen_prompt, chosen), (rejected_prompt, rejected) = (seen(sample, side)[0] for side in (0, 1))
    assert chosen_prompt == rejected_prompt == b"Why?\n"
    assert chosen.endswith(b"yes\0") and chosen.removesuffix(b"yes\0") == rejected.removesuffix(b"no\0")


def test_a_precomputed_reference_is_that_of_the_pairs_as_they_are_cut(tmp_path, capsys):
    model = save_chat_model(tmp_path / "model")
    flags = [
        "--vocab-file",
        model,
        "--prompt-field",
        "prompt",
        "--chosen-field",
        "chosen",
        "--rejected-field",
        "rejected",
    ]
    written(
        tmp_path,
        "p",
        [{key: one[key] for key in ("prompt", "chosen", "rejected")} for one in preference_records(6)],
        *flags,
    )
    keys = {"load": model, "train_impl": "dpo", "data_path": tmp_path / "p", "precompute_model_name": "ref"}
    keys = FROM_THE_MODEL | keys | {"seq_length": 20, "train_iters": 1}
    assert main(["generate", str(write_config(tmp_path / "run", **keys)), "--set", "text_gen_type=precompute"]) == 0
    assert metric(train(tmp_path / "run", **keys), "train/loss")[1] == pytest.approx(np.log(2), abs=1e-4)
    said = capsys.readouterr().err
    assert "training examples are too long" in said and "pack_impl" not in said
    with pytest.raises(UserError, match="that `seq_length: 19` keeps"):
        resolved(tmp_path / "other", **keys | {"seq_length": 19})


@pytest.mark.parametrize("kind", ["dpo", "kto", "text"])
def test_a_short_run_and_its_validation_draw_on_the_whole_file(kind, tmp_path):
    records = numbered(400)
    keys = {"split": "1,1", "train_iters": 5, "eval_iters": 2, "eval_moving_window": True, "train_impl": kind}
    if kind == "dpo":
        written(tmp_path, "d", records, *PAIRS)
        keys["data_path"] = tmp_path / "d"
    elif kind == "kto":
        keys["data_path"] = written(tmp_path, "d", records, *EXAMPLES, "--reward-field", "good")
    else:
        keys |= {"data_path": written(tmp_path, "d", [json.dumps(one)[:20] for one in records]), "train_impl": None}
    _, splits = resolved(tmp_path, pack_impl="unpacked", **keys)
    for split, count, first in ((splits.train, 20, 0), (splits.valid, 8, 200)):
        read = {split.origin(position).row.excerpts[0].document - first for position in range(count)}
        assert len(read) == count and max(read) > 100


def test_merged_examples_train_with_their_labels(tmp_path):
    records = numbered(20)
    written(tmp_path, "a", records[:10], *EXAMPLES)
    written(tmp_path, "b", records[10:], *EXAMPLES)
    assert main(["merge", "--input", str(tmp_path), "--output-prefix", f"{tmp_path}/merged/all"]) == 0
    stream = resolved(tmp_path, data_path=tmp_path / "merged/all")[1].train
    assert Counter(one for at in range(stream.orders[0].epoch_length) for one in seen(stream[at])) == whole(records)


@pytest.mark.parametrize("keeps_text", [True, False])
def test_examples_that_join_a_run_are_whole_even_under_the_name_of_its_text(keeps_text, tmp_path):
    for folder in ("text", "examples"):
        (tmp_path / folder).mkdir()
    text = written(tmp_path / "text", "d", ["It is a truth."] * 50)
    examples = written(tmp_path / "examples", "d", numbered(20), *EXAMPLES)
    train(tmp_path / "run", **KEYS | {"split": None}, data_path=None, train_data_paths=[text], train_iters=1)
    keys = {"split": None, "data_path": None, "train_iters": 1, "allow_data_change": True}
    config, splits = resolved(tmp_path, **keys, train_data_paths=[text, examples] if keeps_text else [examples])
    assert config.data.pack_impl == "auto" and splits.train.sources[-1].labels is not None


def test_a_run_goes_on_with_the_same_samples_after_its_examples_are_moved(tmp_path):
    (tmp_path / "here").mkdir()
    keys = {"data_path": written(tmp_path / "here", "d", numbered(20), *EXAMPLES), "train_iters": 2, "exit_interval": 1}
    _, before = resolved(tmp_path, **keys)
    expected = [seen(before.train[position]) for position in range(4, 8)]
    train(tmp_path / "run", **KEYS, **keys)
    (tmp_path / "here").rename(tmp_path / "there")
    _, after = resolved(tmp_path, **keys | {"data_path": f"{tmp_path}/there/d_text_document"})
    assert [seen(after.train[position]) for position in range(4, 8)] == expected
