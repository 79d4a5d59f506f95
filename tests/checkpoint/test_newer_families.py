"""The newer families against `transformers`: what they compute, and their way through Deepy and back."""

import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from megatron.checkpoint.huggingface.config import read_config
from megatron.checkpoint.huggingface.families import FAMILIES, WIDELY_SUPPORTED
from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from megatron.config.architecture import architecture_differences
from megatron.config.build import build_config
from megatron.config.loading import read_settings
from megatron.cost.model import total_parameters
from megatron.infer.generation import SamplingParams, generate_tokens
from megatron.infer.likelihood import Scorer, score_continuations
from megatron.jobs.scoring.inputs import ScoringInput
from megatron.model import KVCache
from tests.support.family_cases import NEWER_CASES
from tests.support.hf_models import (
    ROWS,
    SIZES,
    assert_same_tensors,
    export,
    fp64_logit_gap,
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
from tests.support.runs import train

NEWER_FAMILIES = [name for name, family in FAMILIES.items() if family not in WIDELY_SUPPORTED]


def saved(case, folder):
    model_type, settings = NEWER_CASES[case]
    original = random_model(model_type, **copy.deepcopy(settings))
    tokenizer = qwen_tokenizer if model_type == "qwen3_5_moe_text" else word_tokenizer
    original.save_pretrained(tokenizer(folder))
    return original


def as_deepy_holds(tensors, original, folder):
    """Tensors under the names that `transformers` has in memory, where experts are stacked."""
    original.config.save_pretrained(folder)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return load_model(open_model(folder)).canonical_parameters()


@pytest.mark.parametrize("case", NEWER_CASES)
def test_a_family_computes_as_in_transformers_and_survives_an_export(case, tmp_path):
    original, tokens = saved(case, tmp_path / "original"), some_tokens(40)
    stored = open_model(tmp_path / "original")
    ours, labels = load_model(stored), tokens.roll(-1, 1)
    for length in (12, 40):  # on both sides of the length at which `longrope` switches
        assert logit_gap(ours, original, tokens[:, :length]) < 1e-4

    loss = ours.loss(ours.hidden_states(tokens), labels, torch.full(tokens.shape, 1 / tokens.numel()))[0]
    expected_loss = F.cross_entropy(original(tokens, use_cache=False).logits.mT, labels)
    (loss + expected_loss).backward()
    assert loss.item() == pytest.approx(expected_loss.item(), abs=1e-5)
    gradients = original.state_dict() | {name: weight.grad for name, weight in original.named_parameters()}
    if original.config.tie_word_embeddings:
        del gradients["lm_head.weight"]
    expected = as_deepy_holds(gradients, original, tmp_path / "gradients")
    for name, weight in ours.canonical_parameters().items():
        if ours.shard_specs()[name].trainable:
            assert (weight.grad - expected[name]).norm() <= 1e-4 * max(expected[name].norm(), 0.01), name

    with torch.no_grad():  # the second row is padded on the left, and its first piece is beyond `longrope`'s switch
        cache = KVCache(2, 40)
        cache.start_batch(padding=[0, 6])
        cached = torch.cat(
            [ours.logits(ours.hidden_states(x, cache=cache)) for x in tokens.split([24, 1, 14, 1], 1)], 1
        )
    torch.testing.assert_close(cached[:1], logits_of(original, tokens[:1]), atol=1e-4, rtol=0)
    torch.testing.assert_close(cached[1:, 6:], logits_of(original, tokens[1:, 6:]), atol=1e-4, rtol=0)
    prompts, options = [tokens[0, :14].tolist(), tokens[1, :11].tolist()], {"eod_id": 3, "vocab_size": ROWS}
    options |= {"max_new_tokens": 9, "sampling": SamplingParams(banned_ids=(3,))}
    assert generate_tokens(ours, prompts, **options) == generate_tokens(ours, prompts, recompute=True, **options)

    exported = export(tmp_path / "original", tmp_path / "exported")
    expected = tensors_in(tmp_path / "original")
    if original.config.model_type == "olmo2":  # it is tied, and llama.cpp needs a copy
        expected["lm_head.weight"] = expected["model.embed_tokens.weight"]
    assert_same_tensors(tensors_in(exported), expected)
    assert logit_gap(load_strictly(exported), original, tokens) == 0

    # With no config.json to start from, as for a model that was trained from scratch.
    native = native_checkpoint(tmp_path / "run", tmp_path / "original", **stored.config.model_dump(mode="json"))
    afresh = load_strictly(export(tmp_path / "run", tmp_path / "afresh", "--transformers_only"))
    assert type(afresh) is type(original) and logit_gap(afresh, native, tokens) < 1e-4


@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_a_family_is_imported_trained_and_exported(family, tmp_path):
    original, tokens = saved(family, tmp_path / "original"), some_tokens()
    (tmp_path / "text.txt").write_text(" ".join(f"w{number}" for number in [*range(4, ROWS)] * 4))
    keys = dict.fromkeys([*SIZES, "pos_emb", "tokenizer_type"]) | {"data_path": tmp_path / "text.txt", "split": "1"}
    keys |= {"eval_iters": 0, "train_iters": 2, "train_batch_size": 2, "verify_fast_paths": False}
    run = train(tmp_path / "run", load=tmp_path / "original", **keys)
    trained = load_strictly(export(run, tmp_path / "trained"))
    assert type(trained) is type(original)
    assert logit_gap(original, trained, tokens) > 0.01
    assert fp64_logit_gap(load_model(open_model(run)), trained, tokens) < 1e-4


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text", "qwen3_5_moe_text"])
def test_the_text_model_is_read_out_of_a_multimodal_one(family, tmp_path, capsys):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = random_model(family, **copy.deepcopy(NEWER_CASES[family][1])).config.to_dict()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"depth": 1, "num_heads": 2, "out_hidden_size": 48}
    config = AutoConfig.for_model(family.removesuffix("_text"), text_config=text, vision_config=vision)
    config.text_config.final_logit_softcapping = None
    whole = AutoModelForImageTextToText.from_config(config).eval()
    for weight in whole.parameters():
        weight.data.normal_(0, 0.2)
    whole.save_pretrained(tmp_path / "whole")
    assert logit_gap(load_strictly(export(tmp_path / "whole", tmp_path / "text")), whole, some_tokens()) < 1e-4
    assert "are left out" in capsys.readouterr().err


def test_deepseek_s_choice_bias_stays_in_fp32_and_its_extra_layer_is_left_out(tmp_path, capsys):
    saved("deepseek_v3", tmp_path / "original")
    tensors = tensors_in(tmp_path / "original")
    save_file(tensors | {"model.layers.2.eh_proj.weight": torch.ones(2)}, tmp_path / "original" / "model.safetensors")
    out = export(tmp_path / "original", tmp_path / "out", "--precision", "bf16", "--max_shard_size", "30KB")
    assert "model.layers.2.eh_proj.weight" in capsys.readouterr().err
    expected = {name: tensor if "e_score" in name else tensor.bfloat16() for name, tensor in tensors.items()}
    assert_same_tensors(tensors_in(out), expected)
    load_strictly(out)


def test_longrope_gives_a_short_text_the_same_scores_beside_a_long_one(tmp_path):
    saved("phi3", tmp_path)
    model, tokens = load_model(open_model(tmp_path)), some_tokens(18)[0]
    pairs = [(tokens[:length].tolist(), [5]) for length in (18, 16)]
    together, alone = ([score for score, _ in score_continuations(model, pairs, size)] for size in (2, 1))
    assert together == pytest.approx(alone, abs=1e-5)
    samples = [ScoringInput(tokens[:length].numpy(), None) for length in (17, 16)]
    together, alone = (Scorer(model, batch_size=size).score(samples).embeddings for size in (2, 1))
    assert together == pytest.approx(alone, abs=1e-5)


QWEN3_8B = {"num_hidden_layers": 36, "num_key_value_heads": 8, "intermediate_size": 12288, "rope_theta": 1e6}


@pytest.mark.parametrize(
    ("preset", "family", "settings", "count"),
    [
        ("qwen3/8B", "qwen3", QWEN3_8B, 8_190_735_360),
        ("olmoe/1B-7B", "olmoe", {"intermediate_size": 1024}, 6_919_161_856),
    ],
)
def test_a_preset_is_its_family_s_model(preset, family, settings, count):
    from transformers import AutoConfig, AutoModelForCausalLM

    ours, config = build_config(read_settings([preset]))[0].model, AutoConfig.for_model(family, **settings)
    with torch.device("meta"):
        assert total_parameters(ours) == AutoModelForCausalLM.from_config(config).num_parameters() == count
    assert not architecture_differences(ours, read_config(config.to_dict(), family)[1])
