"""Files and --set options, as people type them."""

import argparse
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.config import yaml_text
from megatron.config.build import build_config
from megatron.config.loading import MAX_BYTES, read_settings
from megatron.messages import UserError
from megatron.paths import cache_dir, presets_dir
from megatron.run.arguments import add_config_arguments, settings_from

BLOCK = """\
num_layers: 2
hidden_size: 64
num_attention_heads: 4
max_position_embeddings: 128
no_weight_tying: true
optimizer:
  type: Adam
  params:
    lr: 0.0001
"""
BRACES = """\
# a comment
{
  "num-layers": 2,
  "hidden_size": 64,  # another
  "num_attention_heads": 4,
  "max_position_embeddings": 128,
  "no_weight_tying": True,
  "optimizer": {"type": "Adam", "params": {"lr": 1e-4,},},
}
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_file(content, name="a.yml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write_file


def config_of(*names, overrides=()):
    return build_config(read_settings(names, None, overrides))[0]


def refusal(*names, overrides=()):
    with pytest.raises(UserError) as caught:
        config_of(*names, overrides=overrides)
    return str(caught.value)


SPELLINGS = {
    "braces": BRACES,
    "tabs": BLOCK.replace("  ", "\t").replace(": ", ":\t"),
    "tabs in braces": BRACES.replace("  ", "\t"),
    "no-break spaces": BLOCK.replace(" ", "\u00a0"),
    "commas without braces": BLOCK.replace("2\n", "2,\n").replace("Adam", "Adam,").replace("true", "true,"),
    "byte-order mark": "\ufeff" + BLOCK,
    "CRLF": BRACES.replace("\n", "\r\n"),
    "UTF-16": BLOCK.encode("utf-16"),
    "UTF-16 without a mark": BLOCK.encode("utf-16-be"),
    "document markers": f"---\n{BLOCK}---\n",
    "quoted numbers": BLOCK.replace("64", '"64"').replace("0.0001", "'1e-4'"),
    "leading zero is not octal": BLOCK.replace("64", "064"),
    "whole floats": BLOCK.replace("128", "1.28e2"),
    "letter case": BLOCK.replace("true", "YES").replace("Adam", "AdamW"),
    "Python's None": BLOCK + "save: None\nnum_kv_heads: None\n",
    "a reused anchor": BLOCK.replace(": 2\n", ": &size 2\n").replace("64", "&size 64"),
    "merge keys": BLOCK.replace("lr: 0.0001", "<<: &shared {lr: 5}\n    lr: 0.0001"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_give_one_config(write, spelling):
    config = config_of(write(SPELLINGS[spelling]))
    assert config == config_of(write(BLOCK, "plain.yml"))
    assert (config.model.hidden_size, config.optimizer.optimizer.params.lr) == (64, 1e-4)


def test_text_that_looks_like_something_else_is_kept(write):
    text = 'wandb_group: 007\nsave: 2024-01-05\nwandb_run_name: 12:30\nprompt_end: "a\tb"\npos_emb: None\nsplit: 100\n'
    config = config_of(write(BLOCK + text))
    assert (config.logging.wandb_group, config.logging.wandb_run_name) == ("007", "12:30")
    assert (config.checkpoint.save, config.generation.prompt_end) == ("2024-01-05", "a\tb")
    assert (config.model.pos_emb, config.data.split) == ("none", "100")


@pytest.mark.parametrize(
    ("content", "parts"),
    [
        (BRACES.replace("64,", "64"), ["a.yml:5", "missing comma"]),
        (BRACES.removesuffix("}\n"), ["a.yml:8", "never closed"]),
        (BRACES.replace("# another", "// another"), ["a.yml:4", "start with #"]),
        (BLOCK + "save: “run”\n", ["a.yml:10", "typographic"]),
        (BLOCK + 'save: "C:\\data"\n', ["a.yml:10", "single quotes"]),
        (BLOCK.encode() + b"# caf\xe9\n", ["a.yml:10", "UTF-8"]),
        (BLOCK + "num-layers: 3\n", ["a.yml:10", "`num_layers` is set twice", "line 1"]),
        (BLOCK + "    lr: 1\n", ["a.yml:10", "`optimizer.params.lr` is set twice", "line 9"]),
        (BLOCK + "---\nseed: 1\n", ["a.yml:10", "second document"]),
        (BLOCK + "seed: !!python/name:os.getpid\n", ["a.yml:10", "tag"]),
        (BLOCK + "gradient_clipping:\n", ["a.yml:10", "has no value"]),
        (BLOCK + "wandb_group: 1.10\n", ["a.yml:10", "quotes"]),
        (BLOCK + "    eps: 1.0e_8\n", ["a.yml:10", "must be a number"]),
        (BLOCK + "    epss: 1\n", ["a.yml:10", "Did you mean `eps`"]),
        (BLOCK + "hiden_dropout: 0.1\n", ["a.yml:10", "Did you mean `hidden_dropout`"]),
        (f"```yaml\n{BLOCK}```\n", ["a.yml:1", "backticks"]),
        ("num_layers = 2\n", ["a.yml:1", "key: value"]),
        ("a: " + "[" * 5000, ["a.yml:1", "nested more than 16"]),
        ("a: &a [*a]\n", ["a.yml:1", "no anchor"]),
        ("a0: &a0 [0]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(20)), ["nested more than 16"]),
        (b"#" * (MAX_BYTES + 1), ["a.yml", "4 MiB"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_mistakes_name_the_line_and_the_cause(write, content, parts):
    message = refusal(write(content))
    assert all(part in message for part in parts), message


def test_aliases_cannot_multiply_without_bound(write):
    levels = "".join(f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 60)}]\n" for i in range(9))
    assert "200,000 values" in refusal(write("a0: &a0 [0]\n" + levels))


def test_thousands_of_shards_are_within_the_limits(write):
    paths = [f"/data/shard_{index:05}_text_document" for index in range(2000)]
    config = config_of(write(f"{BLOCK}train_data_paths: &all {json.dumps(paths)}\nvalid_data_paths: *all\n"))
    assert config.data.valid_data_paths == tuple(paths)


def test_a_key_in_two_files_names_both_places(write):
    message = refusal(write(BLOCK), write("seed: 1\nhidden-size: 8\n", "b.yml"))
    assert "b.yml:2: `hidden_size` is already set at a.yml:2" in message


def test_all_problems_come_at_once(write):
    message = refusal(write(BLOCK + "sed: 1\nreturn_logits: true\nwarmup: 500\nseq_length: true\n"))
    assert "4 problems" in message
    assert all(f"a.yml:{line}" in message for line in (10, 11, 12, 13))


def test_set_wins_reaches_into_blocks_and_unsets(write):
    name = write(BLOCK + "train_iters: 5\nfp16: {enabled: true}\nsave: run\n")
    overrides = ["optimizer.params.lr=3e-4", "hidden-size=32", "zero_optimization.stage=2", "save=null"]
    config = config_of(name, overrides=[*overrides, "train_epochs=2", "precision=bfloat16", "skip_steps=[3, [5, 7]]"])
    assert (config.optimizer.optimizer.params.lr, config.model.hidden_size) == (3e-4, 32)
    assert (config.parallel.zero_optimization.stage, config.checkpoint.save) == (2, None)
    assert (config.training.train_iters, config.training.train_epochs) == (None, 2)
    assert (config.compute.precision, config.training.skip_steps) == ("bfloat16", (3, (5, 7)))


@pytest.mark.parametrize(
    ("override", "part"),
    [
        ("seed", "key=value"),
        ("save=", "has no value"),
        ("seed=#1", "quotes"),
        ("num_layers.x=1", "not a block"),
        ("seed=[1", "never closed"),
        ("sed=1", "--set: `sed`"),
        ("sed=null", "Did you mean `seed`"),
        ("optimizer.params.lr=fast", "--set: `optimizer.params.lr` must be a number"),
    ],
)
def test_a_bad_override_is_explained(write, override, part):
    assert part in refusal(write(BLOCK), overrides=[override])


def test_files_are_found_in_the_folder_then_among_the_presets(write):
    write(BLOCK, "folder/mine.yml")
    parser = argparse.ArgumentParser()
    add_config_arguments(parser)
    found = settings_from(parser.parse_args(["-d", "folder", "mine", "-H", "hosts: 1"]))
    assert (found.files, found.values["hostfile"]) == ({"folder/mine.yml": BLOCK}, "hosts: 1")
    for name in ("pythia/70M", "pythia/70m.yml", "configs/pythia/70M.yml"):
        assert config_of(name).model.hidden_size == 512
    assert config_of(write(BLOCK, "pythia/70M.yml")).model.hidden_size == 64
    assert "Did you mean `pythia/160M`" in refusal("pithia/160M")
    assert "is a folder" in refusal("folder")


def test_paths_reach_the_presets_and_the_home_folder(write, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    config = config_of(write(BLOCK + "train_data_paths: preset:sample/austen.txt\nsave: ~/run\n"))
    assert config.data.train_data_paths == (str(presets_dir() / "sample/austen.txt"),)
    assert config.checkpoint.save == "/home/me/run"
    monkeypatch.setenv("DEEPY_CACHE", "/scratch")
    assert (str(cache_dir(None)), str(cache_dir("~/c"))) == ("/scratch", "/home/me/c")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**20), 10**20) | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(st.characters(min_codepoint=1, codec="utf-8"), max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc_", min_size=1), inner, max_size=3),
    max_leaves=8,
)  # fmt: skip


@settings(max_examples=100)
@given(value=JSON_VALUES, indent=st.sampled_from([None, 2, "\t"]))
def test_json_is_read_as_json_reads_it(value, indent):
    assert yaml_text.parse(json.dumps({"key": value}, indent=indent), "a.json")[0] == {"key": value}
