"""The newer families against `transformers`: what they compute, and their way through Deepy and back."""

import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from megatron.checkpoint import load_model, open_model
from megatron.checkpoint.huggingface.families import FAMILIES, WIDELY_READ
from megatron.infer.generation import generate_tokens
from megatron.model import KVCache
from tests.support.family_cases import NEWER_CASES
from tests.support.hf_models import (
    ROWS,
    SIZES,
    assert_same_tensors,
    export,
    load_strictly,
    logit_gap,
    logits_of,
    native_checkpoint,
    random_model,
    some_tokens,
    tensors_in,
    word_tokenizer,
)
from tests.support.runs import train

NEWER_FAMILIES = [name for name, family in FAMILIES.items() if family not in WIDELY_READ]


def saved(case, folder):
    model_type, settings = NEWER_CASES[case]
    original = random_model(model_type, **copy.deepcopy(settings))
    original.save_pretrained(word_tokenizer(folder))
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
        cache = KVCache(40, padding=torch.tensor([0, 6]))
        cached = torch.cat(
            [ours.logits(ours.hidden_states(x, cache=cache)) for x in tokens.split([24, 1, 14, 1], 1)], 1
        )
    torch.testing.assert_close(cached[:1], logits_of(original, tokens[:1]), atol=1e-4, rtol=0)
    torch.testing.assert_close(cached[1:, 6:], logits_of(original, tokens[1:, 6:]), atol=1e-4, rtol=0)
    prompts, options = [tokens[0, :14].tolist(), tokens[1, :11].tolist()], {"eod_id": 3, "vocab_size": ROWS}
    options |= {"max_new_tokens": 9, "banned_ids": [3]}
    assert generate_tokens(ours, prompts, **options) == generate_tokens(ours, prompts, recompute=True, **options)

    exported = export(tmp_path / "original", tmp_path / "exported")
    assert_same_tensors(tensors_in(exported), tensors_in(tmp_path / "original"))
    assert logit_gap(load_strictly(exported), original, tokens) == 0

    # With no config.json to start from, as for a model that was trained from scratch.
    native = native_checkpoint(tmp_path / "run", tmp_path / "original", **stored.config.model_dump(mode="json"))
    afresh = load_strictly(export(tmp_path / "run", tmp_path / "afresh"))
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
    assert logit_gap(load_model(open_model(run)), trained, tokens) < 1e-4 < 0.01 < logit_gap(original, trained, tokens)
