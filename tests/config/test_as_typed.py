"""Numbers and text mean what was typed, or the message says how they were read."""

import pytest

from megatron.config.build import build_config
from megatron.config.loading import read_settings
from megatron.messages import UserError

TINY = "num_layers: 2\nhidden_size: 64\nnum_attention_heads: 4\nmax_position_embeddings: 128\npos_emb: rotary\n"


@pytest.fixture
def read(tmp_path):
    def read_config(text="", *overrides):
        (tmp_path / "a.yml").write_text(f"{TINY}{text}\n", encoding="utf-8")
        config, notices = build_config(read_settings([str(tmp_path / "a.yml")], None, overrides))
        return config.to_flat(), notices

    return read_config


@pytest.fixture(params=["file", "--set"])
def typed(request, read):
    return lambda key, text: read(f"{key}: {text}") if request.param == "file" else read("", f"{key}={text}")


@pytest.mark.parametrize(
    ("key", "text", "part"),
    [
        ("train_iters", "10.000", "10 or 10000"),
        ("train_iters", '"10.000"', "10 or 10000"),
        ("checkpoint_factor", "1.000", "1 or 1000"),
        ("save_interval", "1.000", "1 or 1000"),
        ("rotary_emb_base", "500.000", "500 or 500000"),
        ("extra_save_iters", "[500, 1.000]", "1 or 1000"),
        ("skip_steps", "[[5, 2.000]]", "2 or 2000"),
        *(("train_iters", text, "thousands") for text in ("2.500", "1.000.000", "10,000", "10 000", "10'000")),
        ("train_iters", "10\u202f000", "thousands"),
        ("min_lr", "0,001", "point before decimals"),
        *(("extra_save_iters", text, "comma") for text in ("[1,000]", "[500,1,000]", "[1,00,000]", "[1,500, 3,500]")),
        ("train_data_weights", "[0,05]", "comma"),
        ("optimizer", "{params: {lr: 0,001}}", "comma before '001'"),
        ("zero_optimization", "{reduce_bucket_size: 500,000, stage: 1}", "comma before '000'"),
        ("save", '"C:\\new\\table"', "single quotes"),
        ("save", "“run”", "typographic"),
    ],
)
def test_what_could_mean_two_things_is_refused(typed, key, text, part):
    with pytest.raises(UserError, match=part):
        typed(key, text)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("gradient_clipping", "2.000", 2),
        ("train_iters", "10.0", 10),
        ("train_iters", "10_000", 10000),
        ("train_iters", "3 # short", 3),
        ("rotary_emb_base", "10000.000", 10000),
        ("extra_save_iters", "[0,1,64,128,256]", [0, 1, 64, 128, 256]),
        ("extra_save_iters", "[1, 500]", [1, 500]),
        ("extra_save_iters", "[1000,2000, 3000]", [1000, 2000, 3000]),
        ("split", "[949,50,1]", "949,50,1"),
        ("save", "runs/実験\u3000一", "runs/実験\u3000一"),
        ("save", "runs/a\u00a0b,", "runs/a\u00a0b"),
        ("save", "\u3000'it''s\u3000a'\u3000", "it's\u3000a"),
        ("train_data_paths", "[it's,\u3000&a b\u3000c,\u3000d's]", ["it's", "b\u3000c", "d's"]),
        ("log_sample_prompts", "Dear\tJohn,", ["Dear\tJohn,"]),
        ("log_sample_prompts", "['春\u3000\n  夏']", ["春\u3000 夏"]),
        ("comment", "-0", "-0"),
    ],
)
def test_what_has_one_meaning_keeps_it(typed, key, text, value):
    flat, notices = typed(key, text)
    assert (flat[key], notices) == (value, [])


@pytest.mark.parametrize(
    "text", ["runs/exp #2", "#1", "a: b", "&a b", "*a", "!a", "{run}", "%a", "1.10", "1e3", "no", "a // b", "it's", "|"]
)
def test_set_takes_text_whole(read, text):
    flat, notices = read("", f"save={text}", f"slurm_comment={text}", f"train_data_paths={text}")
    assert (flat["save"], flat["comment"], flat["train_data_paths"], notices) == (text, text, [text], [])


def test_a_separator_of_prompts_means_line_breaks_without_quotes_too(typed):
    config, notices = typed("prompt_end", r"\n\nQ")
    assert (config["prompt_end"], notices) == ("\n\nQ", [])


def test_no_break_spaces_from_a_web_page_are_spaces(read):
    assert read("save:\u00a0my\u00a0run")[0]["save"] == "my run"


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("extra_save_iters: [2,500]", "a.yml:6: the comma in '2,500'"),
        ("save: runs/exp #2", "a.yml:6: '#2' after 'runs/exp' is a comment"),
        ("split: 1,000,10", "comma"),
        ("prompt_end: \\next", "double quotes"),
        ("warmup: 1", "whole run"),
    ],
)
def test_what_is_valid_but_often_a_mistake_gets_a_notice(read, text, part):
    [notice] = read(text)[1]
    assert part in notice


@pytest.mark.parametrize(
    ("text", "override", "key", "value"),
    [
        ("save_interval: 5", "checkpoint_factor=null", "checkpoint_factor", None),
        ("train_micro_batch_size_per_gpu: 4", "batch_size=null", "train_micro_batch_size_per_gpu", None),
        ("clip_grad: 0.5\ngradient_clipping: 2", "clip_grad=null", "gradient_clipping", 2),
        ("clip_grad: 0.5\ngradient_clipping: 2", "gradient_clipping=null", "gradient_clipping", 0.5),
        ("precision: bfloat16", "bf16.enabled=false", "precision", "fp32"),
        ("precision: bfloat16", "fp16.enabled=false", "precision", "bfloat16"),
        ("communication_data_type: fp32", "fp32_allreduce=false", "communication_data_type", None),
    ],
)
def test_set_wins_over_the_same_thing_under_another_name(read, text, override, key, value):
    assert read(text, override)[0][key] == value


def test_unsetting_a_misspelt_key_of_a_block_is_refused(read):
    with pytest.raises(UserError, match="Did you mean `stage`"):
        read("zero_optimization: {stage: 2}", "zero_optimization.stag=null")
