"""An export says what its source said, but for what the run changed, and transformers reads it as the run meant it."""

import json
import shutil
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from megatron.checkpoint.huggingface.config import revise_config
from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from megatron.config.schema.layers import RopeScaling
from megatron.run.cli import main
from megatron.tokenizer.pretrained import from_pretrained
from tests.support.hf_models import (
    SIZES,
    edit_json,
    export,
    load_strictly,
    logit_gap,
    native_checkpoint,
    random_model,
    some_tokens,
    word_tokenizer,
)
from tests.support.runs import ROOT, train, write_config
from tests.support.text_tools import SAMPLE_TEXT, SAMPLE_TOKENIZER

GENERATION = {
    "bos_token_id": 1,
    "eos_token_id": [9, 3],
    "pad_token_id": 5,
    "do_sample": True,
    "temperature": 0.6,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "suppress_tokens": [11, 12],
    "max_length": 64,
}
TOKENIZER = {
    "bos_token": "<s>",
    "sep_token": "<s>",
    "padding_side": "left",
    "model_max_length": 64,
    "additional_special_tokens": ["<s>"],
    "chat_template": [{"name": "default", "template": "w7"}, {"name": "tool_use", "template": "w8"}],
}
QWEN2 = {
    "pos_emb": "rotary",
    "norm": "rmsnorm",
    "activation": "swiglu",
    "use_bias_in_attn_output": False,
    "use_bias_in_mlp": False,
}
TEXT = "In 1813 they'd sold 1500 copies,  at a cafe\u0301."


def read(path):
    return json.loads(path.read_text())


def without_stamps(content):
    return {key: value for key, value in content.items() if key not in ("transformers_version", "torch_dtype")}


@pytest.fixture
def source(tmp_path):
    folder = word_tokenizer(tmp_path / "source")
    ids = {"bos_token_id": 1, "eos_token_id": 9, "pad_token_id": 5}
    settings = {"num_key_value_heads": 2, "sliding_window": None, "attention_dropout": 0.1, "initializer_range": 0.07}
    random_model("mistral", **ids, **settings, trained_by="someone").save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    edit_json(folder / "tokenizer_config.json", **TOKENIZER)
    (folder / "tokenizer.model").write_bytes(b"for other programs")
    return folder


def tune(run, source, **keys):
    text = run.with_name("text.txt")
    text.write_text(" ".join(f"w{4 + number % 90}" for number in range(400)))
    inherited = dict.fromkeys([*SIZES, "pos_emb", "tokenizer_type"])
    short = {"data_path": text, "split": "1", "eval_iters": 0, "train_iters": 1, "train_batch_size": 2}
    return train(run, **{**inherited, **short, "load": source, "finetune": True, "verify_fast_paths": False, **keys})


def test_the_source_s_files_outlive_it_through_a_resume_and_a_second_run(source, tmp_path):
    config, theirs = read(source / "config.json"), AutoTokenizer.from_pretrained(source)
    bare = shutil.copy(source / "tokenizer.json", tmp_path / "bare.json")
    keys = {"train_iters": 2, "exit_interval": 1, "tokenizer_type": "HFTokenizer", "vocab_file": bare}
    tune(tmp_path / "first", source, **keys)
    shutil.rmtree(source)
    tune(tmp_path / "first", source, **keys)
    out = export(tune(tmp_path / "second", tmp_path / "first"), tmp_path / "out")
    assert without_stamps(read(out / "generation_config.json")) == GENERATION
    assert without_stamps(config).items() <= read(out / "config.json").items()
    ours = AutoTokenizer.from_pretrained(out)
    for name in ("special_tokens_map", "all_special_ids", "padding_side", "model_max_length", "chat_template"):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert (out / "tokenizer.model").read_bytes() == b"for other programs"


def test_what_the_run_changed_replaces_what_the_source_said(source, tmp_path):
    instruct = shutil.copytree(source, tmp_path / "instruct")
    file = instruct / "tokenizer.json"
    file.write_text(file.read_text().replace('"w20"', '"<|im_end|>"').replace('"w12"', '"<|im_start|>"'))
    edit_json(instruct / "tokenizer_config.json", eos_token="<|im_end|>")
    longer = {"seq_length": 128, "rope_scaling": {"rope_type": "yarn", "factor": 2}, "attention_dropout": 0}
    run = tune(tmp_path / "run", source, tokenizer_type="HFTokenizer", vocab_file=instruct, **longer)
    out = export(run, tmp_path / "out")
    theirs = load_strictly(out)
    assert logit_gap(load_model(open_model(run)), theirs, some_tokens(120)) < 1e-4
    changes = {"eos_token_id": [20, 9, 3], "suppress_tokens": [11], "max_length": 128}
    assert without_stamps(read(out / "generation_config.json")) == GENERATION | changes
    config = theirs.config
    assert (config.eos_token_id, config.attention_dropout, config.trained_by) == ([20, 9], 0, "someone")
    assert AutoTokenizer.from_pretrained(out).model_max_length == config.max_position_embeddings == 128


def test_a_run_on_chats_stops_where_its_template_ends_a_reply(tmp_path):
    words = word_tokenizer(tmp_path / "words")
    (words / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }} <s>\n{% endfor %}")
    for name, keys, ends in (("text", {}, 3), ("chats", {"data_path": "a", "label_data_path": "b"}, [1, 3])):
        native_checkpoint(tmp_path / name, words, **keys)
        assert GenerationConfig.from_pretrained(export(tmp_path / name, tmp_path / "out")).eos_token_id == ends


def test_generation_settings_in_config_json_and_an_old_suppression_of_padding_rows(tmp_path):
    folder = word_tokenizer(tmp_path / "source", 90)
    random_model("gpt2", activation_function="gelu_fast", embd_pdrop=0.3).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", do_sample=True, top_k=7)
    theirs = load_strictly(export(folder, tmp_path / "out"))
    assert theirs.generation_config.top_k == load_strictly(folder).generation_config.top_k == 7
    assert (theirs.config.activation_function, theirs.config.embd_pdrop) == ("gelu_fast", 0.3)
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": list(range(90, 96))}))
    assert "suppress_tokens" not in read(export(folder, tmp_path / "out") / "generation_config.json")


@pytest.mark.parametrize(
    ("model_type", "changes", "stale"),
    [
        ("llama", {"rope_scaling": RopeScaling(rope_type="linear", factor=2)}, "rope_parameters"),
        ("gpt_neox", {"rotary_emb_base": 500.0}, "rope_parameters"),
        ("qwen2", {"sliding_window_width": 8}, "layer_types"),
    ],
)
def test_a_change_takes_the_keys_that_restate_it_along(model_type, changes, stale, tmp_path):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    stored = open_model(tmp_path)
    assert stale in revise_config(stored.config_json, stored.family, stored.config, "source")
    assert stale not in revise_config(stored.config_json, stored.family, stored.config.model_copy(update=changes), "")


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "GPTNeoXTokenizerFast", "LlamaTokenizer", "Qwen2Tokenizer", None])
def test_what_a_tokenizer_s_class_implies_is_written_explicitly(name, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(SAMPLE_TOKENIZER))
    backend.add_special_tokens(["<|padding|>", "<s>", "</s>", "<unk>"])
    AutoConfig.for_model("llama" if name else "gpt2").save_pretrained(tmp_path)
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name, "eos_token": "</s>"}))
    theirs = getattr(sys.modules["transformers"], name or "GPT2Tokenizer").from_pretrained(tmp_path)
    from_pretrained(str(tmp_path)).save_huggingface(tmp_path / "out")
    ours = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (ours.special_tokens_map, ours.padding_side) == (theirs.special_tokens_map, theirs.padding_side)


def sentencepiece_model(folder, **options):
    lines = iter(SAMPLE_TEXT.read_text()[:20_000].splitlines())
    options = {"vocab_size": 400, "minloglevel": 2, "model_type": "bpe", **options}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=folder / "pieces", **options)
    return folder / "pieces.model"


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_qwen2_s_shape_with_another_tokenizer_keeps_its_ids(kind, tmp_path, capsys, refused):
    file = SAMPLE_TOKENIZER if kind == "byte-level" else sentencepiece_model(tmp_path)
    ours = native_checkpoint(tmp_path / "run", padded_vocab_size=2048, **QWEN2)
    out = export(tmp_path / "run", tmp_path / "out", "--tokenizer", file)
    assert "Qwen2Tokenizer, which gives other ids" in capsys.readouterr().err
    if kind == "byte-level":
        expected = tokenizers.Tokenizer.from_file(str(file)).encode(TEXT).ids
    else:
        expected = sentencepiece.SentencePieceProcessor(str(file)).encode(TEXT)
        assert (out / "tokenizer.model").read_bytes() == file.read_bytes()
    assert AutoTokenizer.from_pretrained(out).encode(TEXT) == expected
    assert logit_gap(ours, load_strictly(out), some_tokens()) < 1e-4
    flags = ["--model", tmp_path / "run", "--tokenizer", file, "--architecture", "qwen2"]
    assert "Qwen2Tokenizer" in refused("export", *flags, "--output_dir", tmp_path / "no")
    assert not list(tmp_path.glob(".*.partial")) and not (tmp_path / "no").exists()


def test_qwen2_with_its_own_kind_of_tokenizer_stays_qwen2(tmp_path):
    from transformers import Qwen2Tokenizer

    model = read(SAMPLE_TOKENIZER)["model"]
    Qwen2Tokenizer(model["vocab"], list(map(tuple, model["merges"]))).save_pretrained(tmp_path / "qwen")
    native_checkpoint(tmp_path / "run", tmp_path / "qwen", padded_vocab_size=2048, **QWEN2)
    out = export(tmp_path / "run", tmp_path / "out")
    assert read(out / "config.json")["model_type"] == "qwen2"
    assert AutoTokenizer.from_pretrained(out).encode(TEXT) == from_pretrained(str(tmp_path / "qwen")).encode(TEXT)


def test_keys_that_other_programs_read(tmp_path):
    import transformers

    native_checkpoint(tmp_path / "run")
    config = read(export(tmp_path / "run", tmp_path / "out") / "config.json")
    assert (config["model_type"], config["n_ctx"]) == ("gpt2", 64)
    assert config["transformers_version"] == transformers.__version__


@pytest.mark.parametrize(("file", "key"), [("generation_config.json", "max_new_tokens"), ("config.json", "use_cache")])
def test_settings_that_transformers_refuses_are_named_and_left_out(file, key, source, tmp_path, capsys):
    edit_json(source / file, **{key: -1})
    theirs = load_strictly(export(source, tmp_path / "out"))
    assert key in capsys.readouterr().err
    assert (theirs.config.model_type, theirs.generation_config.eos_token_id) == ("mistral", [9, 3])


def test_a_source_s_damaged_files_are_named(source, tmp_path, refused):
    flags = ["--model", source, "--output_dir", tmp_path / "out"]
    (source / "generation_config.json").write_text('{"a": ' * 100 + "1" + "}" * 100)
    assert "64 levels" in refused("export", *flags)
    edit_json(source / "tokenizer_config.json", chat_template=["plain"])
    assert "tokenizer_config.json" in refused("export", *flags)


def test_stored_checkpoints_with_and_without_an_origin(tmp_path):
    old = export(ROOT / "tests/fixtures/checkpoint-v1/run", tmp_path / "old")
    assert load_strictly(old).generation_config.eos_token_id == 0
    out = export(ROOT / "tests/fixtures/checkpoint-v1-origin", tmp_path / "out")
    assert without_stamps(read(out / "generation_config.json")) == GENERATION


@pytest.mark.parametrize(
    ("keys", "pieces", "named"),
    [
        ({"pos_emb": "alibi"}, None, "`pos_emb: alibi`"),
        ({}, {"model_type": "word"}, "only BPE and unigram"),
        ({}, {"user_defined_symbols": ["\n"]}, "user-defined symbol"),
    ],
)
def test_check_warns_of_an_export_that_will_be_refused(keys, pieces, named, tmp_path, capsys):
    assert main(["check", str(write_config(tmp_path / "run"))]) == 0
    assert "exported" not in capsys.readouterr().err
    if pieces:
        keys = {"tokenizer_type": "SPMTokenizer", "vocab_file": sentencepiece_model(tmp_path, **pieces)}
    assert main(["check", str(write_config(tmp_path / "run", **keys))]) == 0
    [note] = [line for line in capsys.readouterr().err.splitlines() if "cannot be exported" in line]
    assert named in note


def test_training_warns_of_it_too_and_check_needs_no_torch_for_it(tmp_path, capsys):
    run = train(tmp_path / "run", pos_emb="alibi", train_iters=1, train_batch_size=2, verify_fast_paths=False)
    assert "cannot be exported" in capsys.readouterr().err
    assert main(["generate", "--model", str(run), "--prompt", "a", "--set", "maximum_tokens=1"]) == 0
    assert "exported" not in capsys.readouterr().err
    code = "import sys; from megatron.run.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "check", write_config(tmp_path / "new", pos_emb="alibi")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "cannot be exported" in result.stderr
