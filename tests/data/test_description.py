"""A run trains with the tokenizer, template and labels that its data was made with, or says why it cannot."""

import glob
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from megatron.checkpoint.opening import open_model
from megatron.data.description import read_description
from megatron.data.position import DataPosition
from megatron.messages import UserError
from megatron.run.cli import main
from megatron.tokenizer.backends import ByteTokenizer
from megatron.tokenizer.compatibility import find_vocabulary_mismatch, sample_vocabulary
from megatron.tokenizer.pretrained import from_pretrained
from tests.support.runs import train, train_status, write_config
from tests.support.sample_data import make_splits, write_dataset
from tests.support.text_tools import (
    CHATML,
    ROOT,
    SAMPLE_TEXT,
    SAMPLE_TOKENIZER,
    chat_tokenizer,
    preprocess,
    write_jsonl,
)

PAIRS = ["--prompt-field", "q", "--response-field", "a"]
SHORT = {"train_iters": 1, "train_batch_size": 2, "eval_iters": 0, "split": "1"}


def examples(folder, name, *flags):
    source = write_jsonl(folder / "a.jsonl", [{"q": f"Is it {number}?", "a": "It is so."} for number in range(20)])
    assert preprocess(source, folder / name, *PAIRS, *flags) == 0
    return {"data_path": f"{folder / name}_text_document", "label_data_path": f"{folder / name}_text_label_document"}


def forget(prefix):
    """Makes it a dataset as GPT-NeoX and earlier versions wrote them."""
    Path(f"{prefix}.deepy.json").unlink()


def named(tokenizer):
    return {"tokenizer_type": "HFTokenizer", "vocab_file": str(tokenizer)}


@pytest.fixture(scope="module")
def unrelated(tmp_path_factory):
    """Of the sample tokenizer's kind and nearly its size, but learnt from another text."""
    folder = tmp_path_factory.mktemp("unrelated")
    (folder / "a.txt").write_text(SAMPLE_TEXT.read_text()[:100_000][::-1])
    assert main(["train-tokenizer", "--input", f"{folder}/a.txt", "--output", str(folder), "--vocab-size", "2000"]) == 0
    return folder / "tokenizer.json"


@pytest.mark.parametrize("described", [True, False])
def test_labels_that_lie_beside_the_data_are_not_forgotten(described, tmp_path, capsys):
    data = examples(tmp_path, "d")
    if not described:
        forget(data["data_path"])
    keys = {"data_path": data["data_path"], "split": "1", "train_iters": 2, "tokenizer": ByteTokenizer()}
    with pytest.raises(UserError, match=f"(?s)prompts are trained on.*label_data_path.* to {data['label_data_path']}"):
        make_splits(**keys)
    # A run that began without them resumes, and counts every token as before.
    resumed = make_splits(**keys, position=DataPosition(4), start_step=1).train
    assert "warning" in capsys.readouterr().err
    on_purpose = make_splits(**keys, label_data_path=data["data_path"]).train
    assert [resumed[n].labels.tolist() for n in range(8)] == [on_purpose[n].labels.tolist() for n in range(8)]


def test_a_merge_keeps_the_description_and_refuses_unrelated_tokenizers(unrelated, tmp_path, capsys):
    first, second, other = (
        examples(tmp_path, name, "--vocab-file", tokenizer)["data_path"]
        for name, tokenizer in (("first", SAMPLE_TOKENIZER), ("second", SAMPLE_TOKENIZER), ("other", unrelated))
    )
    assert main(["merge", "--input", first, second, "--output-prefix", f"{tmp_path}/all"]) == 0
    with pytest.raises(UserError, match=r"to .*all_label_document"):
        make_splits(data_path=f"{tmp_path}/all", train_iters=1)
    assert main(["merge", "--input", first, other, "--output-prefix", f"{tmp_path}/all"]) == 1
    assert "come from different tokenizers: id " in capsys.readouterr().err


def test_data_of_an_unrelated_tokenizer_is_refused(unrelated, tmp_path, capsys):
    assert (
        preprocess(write_jsonl(tmp_path / "a.jsonl", ["It is so."] * 99), tmp_path / "d", "--vocab-file", unrelated)
        == 0
    )
    keys = {**SHORT, **named(SAMPLE_TOKENIZER), "data_path": tmp_path / "d_text_document"}
    assert train_status(tmp_path / "run", **keys) == 1
    main(["check", str(write_config(tmp_path / "run", **keys))])
    said = "".join(capsys.readouterr())
    assert said.count("made with another tokenizer than the run's: id ") == 2 and f"`vocab_file: {unrelated}`" in said


def test_a_tokenizer_that_is_unrelated_to_the_model_is_refused(unrelated, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("It is a truth.\n\n" * 99)
    keys = {**SHORT, "data_path": tmp_path / "a.txt"}
    base = train(tmp_path / "base", **keys, **named(SAMPLE_TOKENIZER))
    keys |= {"load": base, "finetune": True, **named(unrelated)}
    assert train_status(tmp_path / "run", **keys) == 1
    assert "tokenizer is unrelated to that of" in capsys.readouterr().err
    run = train(tmp_path / "run", **keys, allow_data_change=True)
    assert open_model(run).tokenizer().vocab_size == 2000


def test_a_named_template_reaches_the_checkpoint(tmp_path, capsys):
    chat_tokenizer(tmp_path / "base", None, eos="<|endoftext|>")
    (tmp_path / "own.jinja").write_text(CHATML)
    data = examples(tmp_path, "d", "--vocab-file", tmp_path / "base", "--chat-template", tmp_path / "own.jinja")
    tokenizer = open_model(train(tmp_path / "run", **SHORT, **data, **named(tmp_path / "base"))).tokenizer()
    assert (tokenizer.chat_template, tokenizer.eod_id) == (CHATML, 0)
    assert "takes the chat template from" in capsys.readouterr().err
    # The sample tokenizer is the same but for the template's control tokens.
    assert train_status(tmp_path / "other", **SHORT, **data, **named(SAMPLE_TOKENIZER)) == 1
    assert "'<|start|>' in the data, and not in the run's" in capsys.readouterr().err


def test_undescribed_chats_that_lack_the_end_token_get_a_warning(tmp_path, capsys):
    chat_tokenizer(tmp_path / "base", None, eos="<|endoftext|>")
    chat_tokenizer(tmp_path / "instruct")
    data = examples(tmp_path, "d", "--vocab-file", tmp_path / "instruct")
    forget(data["data_path"])
    for name, warns in (("instruct", False), ("base", True)):
        make_splits(**data, train_iters=1, tokenizer=from_pretrained(str(tmp_path / name)))
        assert ("may never stop" in capsys.readouterr().err) == warns


def test_version_1_opens_and_a_stale_or_damaged_description_is_not_used(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/description_v1", tmp_path, dirs_exist_ok=True)
    prefix, file = write_dataset(tmp_path / "d", [[5, 6, 2050]]), tmp_path / ".d.deepy.json"
    description = read_description(prefix)
    assert (description.layout.end_id, description.layout.templates) == (2050, {"default": CHATML})
    assert description.needs_labels and find_vocabulary_mismatch(description.vocabulary, ByteTokenizer())
    write_dataset(prefix, [[5, 7, 2050]])
    assert read_description(prefix) is None
    for content in (json.dumps({**json.loads(file.read_bytes()), "format_version": 3}), "[" * 100_000):
        file.write_text(content)
        with pytest.raises(UserError, match="damaged, or from a newer Deepy"):
            read_description(prefix)


def test_a_copy_by_glob_keeps_the_description(tmp_path, capsys):
    chat_tokenizer(tmp_path / "instruct")
    examples(tmp_path, "d", "--vocab-file", tmp_path / "instruct")
    (tmp_path / "there").mkdir()
    copies = [shutil.copy(file, tmp_path / "there") for file in sorted(glob.glob(f"{tmp_path}/d*"))]
    assert read_description(f"{tmp_path}/there/d_text_document").layout.templates == {"default": CHATML}
    capsys.readouterr()
    assert main(["count", *copies]) == 0
    assert capsys.readouterr().out.count("d_text_document") == 1


def test_version_2_opens_and_is_compared_with_every_token(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/description_v2", tmp_path, dirs_exist_ok=True)
    tokens = np.arange(100_000) % 256
    prefix = write_dataset(tmp_path / "d", [tokens])
    description = read_description(prefix)
    assert description.holds_examples and description.difference_from(ByteTokenizer()) is None
    tokens[50_000] = 0
    assert read_description(write_dataset(prefix, [tokens])) is None


def test_two_swapped_ids_are_another_tokenizer(tmp_path, capsys):
    content = json.loads(SAMPLE_TOKENIZER.read_bytes())
    vocabulary = content["model"]["vocab"]
    one, other = (text for text, i in vocabulary.items() if i in (1501, 1502))
    vocabulary |= {one: vocabulary[other], other: vocabulary[one]}
    (tmp_path / "swapped.json").write_text(json.dumps(content))
    first = examples(tmp_path, "first", "--vocab-file", SAMPLE_TOKENIZER)["data_path"]
    second = examples(tmp_path, "second", "--vocab-file", tmp_path / "swapped.json")["data_path"]
    assert train_status(tmp_path / "run", **SHORT, **named(SAMPLE_TOKENIZER), data_path=second) == 1
    assert main(["merge", "--input", first, second, "--output-prefix", f"{tmp_path}/all"]) == 1
    assert capsys.readouterr().err.count("ids stand for different tokens") == 2


def test_two_chat_templates_are_refused_unless_allowed(tmp_path, capsys):
    chat_tokenizer(tmp_path / "instruct")
    (tmp_path / "other.jinja").write_text("Listen. " + CHATML)
    flags = ["--vocab-file", tmp_path / "instruct"]
    first = examples(tmp_path, "first", *flags)["data_path"]
    second = examples(tmp_path, "second", *flags, "--chat-template", tmp_path / "other.jinja")["data_path"]
    keys = {**SHORT, **named(tmp_path / "instruct"), "data_path": None, "train_data_paths": [first, second]}
    assert train_status(tmp_path / "run", **keys) == 1
    assert "set `allow_mixed_templates: true`" in capsys.readouterr().err
    assert open_model(train(tmp_path / "run", **keys, allow_mixed_templates=True)).tokenizer().chat_template == CHATML
    merge = ["merge", "--input", first, second, "--output-prefix", f"{tmp_path}/all"]
    assert main(merge) == 1
    assert "add --allow-mixed-templates" in capsys.readouterr().err and not list(tmp_path.glob("all*"))
    assert main([*merge, "--allow-mixed-templates"]) == 0


def test_a_tokenizer_is_compatible_with_its_conversion_and_its_extension(tmp_path):
    import sentencepiece

    from megatron.tokenizer.backends import SentencePieceTokenizer

    lines = iter(SAMPLE_TEXT.read_text()[:30_000].splitlines())
    options = {"vocab_size": 500, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=tmp_path / "m", **options)
    for number, original in enumerate([ByteTokenizer(), SentencePieceTokenizer(tmp_path / "m.model")]):
        original.save_huggingface(tmp_path / str(number))
        translation = from_pretrained(str(tmp_path / str(number)))
        assert find_vocabulary_mismatch(sample_vocabulary(original), translation) is None
        assert find_vocabulary_mismatch(sample_vocabulary(translation), original) is None
        assert find_vocabulary_mismatch(sample_vocabulary(original), from_pretrained(str(SAMPLE_TOKENIZER)))
    extended = tokenizers.Tokenizer.from_file(str(SAMPLE_TOKENIZER))
    extended.add_tokens([f"<new {number}>" for number in range(500)])
    extended.save(str(tmp_path / "extended.json"))
    sample = sample_vocabulary(from_pretrained(str(tmp_path / "extended.json")))
    assert find_vocabulary_mismatch(sample, from_pretrained(str(SAMPLE_TOKENIZER))) is None
