"""An export gives the run's logits in llama.cpp, or is refused."""

import json
import re
import runpy
import sys

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from megatron import api
from megatron.checkpoint.exporting import export as write
from megatron.checkpoint.huggingface.families import FAMILIES
from megatron.checkpoint.huggingface.portability import export_notices
from megatron.checkpoint.huggingface.writer import ExportOptions
from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from megatron.config.build import build_config
from megatron.config.loading import read_settings
from megatron.messages import UserError
from megatron.run.cli import main
from tests.support import llama_cpp
from tests.support.hf_models import (
    SIZES,
    edit_json,
    export,
    load_strictly,
    logit_gap,
    logits_of,
    native_checkpoint,
    qwen_tokenizer,
    random_model,
    some_tokens,
    tensors_in,
    word_tokenizer,
)
from tests.support.portable_cases import FAMILY_KEYS, VARIATIONS
from tests.support.runs import AUSTEN, ROOT

MISREAD = [
    ("qwen3_moe", "not-renormalized", "moe_renormalize: false"),
    ("olmoe", "clip", "clip_qkv: 0.7"),
    ("llama", "geglu", "activation: geglu"),
    ("llama", "window", "sliding_window_width: 5"),
    ("gemma2", "untied", "no_weight_tying: true"),
]
NO_TYING = ["gpt_neox", "olmo2", "olmo3", "olmoe", "qwen2_moe"]


def in_llama_cpp(test):
    return pytest.mark.extended(llama_cpp.needs_llama_cpp(test))


def error_in_llama_cpp(folder, model, published_tokenizer=False):
    """With the flags that the export's card gives."""
    flags = re.search(r"run it there with `(.*)`|$", (folder / "README.md").read_text())[1] or ""
    tokens, logits = llama_cpp.run(llama_cpp.convert(folder, published_tokenizer), flags=flags.split())
    return llama_cpp.relative_error(logits, logits_of(model, tokens))


@pytest.mark.parametrize(("family", "variation", "setting"), MISREAD)
def test_a_model_that_llama_cpp_misreads_needs_the_flag(family, variation, setting, tmp_path, refused):
    ours = native_checkpoint(tmp_path / "run", **FAMILY_KEYS[family] | VARIATIONS[variation])
    message = refused("export", "--model", tmp_path / "run", "--output_dir", tmp_path / "out")
    assert f"has `{setting}`" in message and "--transformers_only" in message and not (tmp_path / "out").exists()
    assert setting in export_notices(ours.config, None)[0]
    out = export(tmp_path / "run", tmp_path / "out", "--transformers_only")
    assert logit_gap(ours, load_strictly(out), some_tokens()) < 1e-4
    assert setting in (out / "README.md").read_text()


def test_what_the_source_had_is_not_refused_and_what_a_run_adds_is(tmp_path):
    random_model("mistral", num_key_value_heads=2, sliding_window=9).save_pretrained(tmp_path / "source")
    stored = open_model(export(tmp_path / "source", tmp_path / "out"))
    assert not export_notices(stored.config, None, stored.origin)
    assert export_notices(stored.config.model_copy(update={"sliding_window_width": 7}), None, stored.origin)


def test_a_window_that_hid_nothing_from_the_run_is_not_refused(tmp_path, capsys):
    keys = FAMILY_KEYS["mistral"] | {"sliding_window_width": 32}
    ours = native_checkpoint(tmp_path / "run", **keys, seq_length=32)
    assert logit_gap(ours, load_strictly(export(tmp_path / "run", tmp_path / "out")), some_tokens()) < 1e-4
    assert "right only for texts up to that length" in capsys.readouterr().err
    assert not export_notices(ours.config, None, seq_length=32)
    assert "--transformers_only" in export_notices(ours.config, None, seq_length=33)[0]


def test_a_window_that_spans_the_context_rules_out_no_family(tmp_path):
    keys = FAMILY_KEYS["llama"] | {
        "num_layers": 4,
        "use_bias_in_mlp": True,
    }  # biases as GPT-NeoX's mistral/7B.yml has them
    ours = native_checkpoint(tmp_path / "run", **keys, sliding_window_width=64)
    theirs = load_strictly(export(tmp_path / "run", tmp_path / "out"))
    assert theirs.config.model_type == "llama" and logit_gap(ours, theirs, some_tokens(64)) < 1e-4
    [advice] = export_notices(ours.config.model_copy(update={"sliding_window_width": 63}), None)
    assert "MistralForCausalLM cannot express `use_bias_in_mlp: true`" in advice


def test_gpt_neox_s_script_writes_for_transformers(tmp_path, monkeypatch, capsys):
    ours = native_checkpoint(tmp_path / "run", **FAMILY_KEYS["llama"] | VARIATIONS["window"])
    monkeypatch.setattr("sys.argv", ["", "--input_dir", str(tmp_path / "run"), "--output_dir", str(tmp_path / "out")])
    monkeypatch.setattr("sys.path", list(sys.path))
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "tools/ckpts/convert_neox_to_hf.py"), run_name="__main__")
    assert "llama.cpp overlooks" in capsys.readouterr().err
    assert logit_gap(ours, load_strictly(tmp_path / "out"), some_tokens()) < 1e-4


@pytest.mark.parametrize("family", NO_TYING)
def test_a_tied_head_is_stored_where_llama_cpp_needs_it_and_stays_tied(family, tmp_path):
    ours = native_checkpoint(tmp_path / "run", **FAMILY_KEYS[family] | VARIATIONS["tied"])
    theirs = load_strictly(out := export(tmp_path / "run", tmp_path / "out"))
    assert f"{FAMILIES[family].modules['head']}.weight" in tensors_in(out)
    assert theirs.get_output_embeddings().weight is theirs.get_input_embeddings().weight
    assert logit_gap(ours, theirs, some_tokens()) < 1e-4
    assert logit_gap(ours, load_model(open_model(out)), some_tokens()) < 1e-4


@pytest.mark.parametrize("write_tokenizer", [word_tokenizer, llama_cpp.byte_tokenizer, qwen_tokenizer])
def test_a_tokenizer_that_its_family_cannot_keep_is_warned_of(write_tokenizer, tmp_path):
    ours = native_checkpoint(tmp_path / "run", write_tokenizer(tmp_path / "words"), **FAMILY_KEYS["qwen3_5_moe_text"])
    notices = export_notices(ours.config, open_model(tmp_path / "run").tokenizer())
    status = main(["export", "--model", str(tmp_path / "run"), "--output_dir", str(tmp_path / "out")])
    assert len(notices) == status == (0 if write_tokenizer is qwen_tokenizer else 1)


@pytest.mark.parametrize("family", FAMILY_KEYS)
def test_a_family_by_its_usual_keys_is_not_refused(family):
    assert not export_notices(build_config(SIZES | FAMILY_KEYS[family])[0].model, None)


def test_no_preset_is_misread():
    presets = [path for path in (ROOT / "configs").rglob("*.yml") if "num_layers" in path.read_text()]
    assert len(presets) > 10
    for path in presets:
        model = build_config(read_settings([str(path)]))[0].model
        assert not any("llama.cpp" in text for text in export_notices(model, None)), path


def test_every_family_that_llama_cpp_has_is_compared():
    assert FAMILIES.keys() - FAMILY_KEYS.keys() == {"gptj"}


@in_llama_cpp
@pytest.mark.parametrize("family", FAMILY_KEYS)
def test_an_export_is_refused_exactly_where_llama_cpp_would_compute_another_function(family, tmp_path):
    compared = []
    for name, keys in VARIATIONS.items():
        run, out = tmp_path / name / "run", tmp_path / name / "out"
        try:
            ours = native_checkpoint(run, **FAMILY_KEYS[family] | keys)
            write(run, out, ExportOptions(FAMILIES[family], transformers_only=True))
        except UserError:
            continue  # no such model, or not in this family
        try:
            write(run, out, ExportOptions(FAMILIES[family]))
            is_refused = False
        except UserError:
            is_refused = True
        try:
            error = error_in_llama_cpp(llama_cpp.byte_tokenizer(out), ours)
        except Exception:
            continue  # llama.cpp refuses it, which misleads nobody
        assert (error > llama_cpp.TOLERANCE) == is_refused, (name, error)
        compared.append(name)
    assert "usual" in compared and len(compared) > 15


@in_llama_cpp
@pytest.mark.parametrize("family", NO_TYING)
def test_a_tied_head_runs(family, tmp_path):
    ours = native_checkpoint(tmp_path / "run", **FAMILY_KEYS[family] | VARIATIONS["tied"])
    out = llama_cpp.byte_tokenizer(export(tmp_path / "run", tmp_path / "out"))
    assert error_in_llama_cpp(out, ours) < llama_cpp.TOLERANCE


@in_llama_cpp
def test_another_family_is_chosen_where_llama_cpp_runs_that_one_correctly(tmp_path):
    ours = native_checkpoint(tmp_path / "run", **FAMILY_KEYS["qwen2"] | VARIATIONS["llama3"])
    out = llama_cpp.byte_tokenizer(api.export(tmp_path / "run", tmp_path / "out"))
    assert error_in_llama_cpp(out, ours) < llama_cpp.TOLERANCE


@in_llama_cpp
def test_a_source_s_mtp_layer_is_not_declared(tmp_path):
    ours = native_checkpoint(tmp_path / "run", **FAMILY_KEYS["qwen3_5_text"])
    source = llama_cpp.byte_tokenizer(export(tmp_path / "run", tmp_path / "source"))
    edit_json(source / "config.json", mtp_num_hidden_layers=1)
    assert error_in_llama_cpp(export(source, tmp_path / "out"), ours) < llama_cpp.TOLERANCE


@in_llama_cpp
def test_a_phi_with_a_byte_level_tokenizer_converts(tmp_path, shared):
    (source := tmp_path / "source").mkdir()
    tokenizers.Tokenizer.from_file(str(shared / "neox" / "20B_tokenizer.json")).save(str(source / "tokenizer.json"))
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|endoftext|>"}')
    (original := random_model("phi3", vocab_size=50304)).save_pretrained(source)
    assert error_in_llama_cpp(export(source, tmp_path / "out"), original, True) < llama_cpp.TOLERANCE


@in_llama_cpp
def test_tokens_that_were_added_to_a_sentencepiece_model_reach_llama_cpp(tmp_path):
    (source := tmp_path / "source").mkdir()
    settings = {"vocab_size": 400, "model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    lines = iter(AUSTEN.read_text().splitlines()[:2000])
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=source / "tokenizer", **settings)
    (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["<|im_end|>"], special_tokens=True)
    tokenizer.backend_tokenizer.save(str(source / "tokenizer.json"))
    random_model("llama", vocab_size=408).save_pretrained(source)
    model = llama_cpp.convert(export(source, tmp_path / "out"), published_tokenizer=True)
    assert llama_cpp.pieces_of(model)[400] == "<|im_end|>"
