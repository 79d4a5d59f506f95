"""muP and CompleteP against the papers' form, with multipliers in a `transformers` model."""

import math

import pytest
import torch
import torch.nn.functional as F

from megatron import api
from megatron.plan.resolve import build_run_splits, resolve_run
from megatron.plan.settings import settings_for
from tests.support.hf_models import export, load_strictly, logit_gap, native_checkpoint, some_tokens
from tests.support.layouts import layout_keys
from tests.support.ranks import train_in_turn
from tests.support.runs import assert_same_run, metric, tensors, train, train_status, write_config

LLAMA = {"activation": "swiglu", "norm": "rmsnorm", "use_bias_in_attn_linear": False, "use_bias_in_mlp": False}
BASE = {"hidden_size": 8, "num_layers": 1, "head_dim": 2}
WIDTH, DEPTH = 4, 2
# The epsilon is large enough to matter.
RATE, EPSILON, DECAY, STD = 0.01, 1e-3, 0.5, 0.2
KEYS = {
    **LLAMA,
    "init_method_std": STD,
    "output_layer_init_method": "normal",
    "weight_decay": DECAY,
    "gradient_clipping": 0,
    "lr_decay_style": "constant",
    "warmup": 0,
    "train_iters": 4,
    "extra_save_iters": [0],
    "mup_base": BASE,
}


def optimizer(kind):
    return {"type": kind, "params": {"lr": RATE, "betas": [0.9, 0.95], "eps": EPSILON}}


def in_the_papers_form(model, tied):
    """Takes the multipliers out of the weights, and applies them in the forward pass."""

    def multiply(module, factor):
        module.weight.data /= factor
        module.register_forward_hook(lambda _, __, output: output * factor)

    for block in model.model.layers:
        multiply(block.self_attn.o_proj, 1 / DEPTH)
        multiply(block.mlp.down_proj, 1 / DEPTH)
        # The export has folded the scale of the scores into the queries.
        multiply(block.self_attn.q_proj, math.sqrt(BASE["head_dim"] / 8))
    multiply(model.model.norm if tied else model.lm_head, 1 / WIDTH)


@pytest.mark.parametrize("tied", [False, True])
def test_adam_trains_as_in_the_papers(tmp_path, tied):
    run = train(tmp_path / "run", **KEYS, no_weight_tying=not tied, optimizer=optimizer("Adam"))
    export(run, tmp_path / "start", "--iteration", "0")
    in_the_papers_form(model := load_strictly(tmp_path / "start"), tied)
    groups = []
    for name, weight in model.named_parameters():
        hidden, matrix = "_proj" in name, weight.dim() == 2
        if matrix:
            assert weight.std().item() == pytest.approx(STD / math.sqrt(WIDTH) if hidden else STD, rel=0.1), name
        else:
            assert (weight == 1).all(), name
        factor, epsilon = WIDTH if hidden else 1, EPSILON / WIDTH / (DEPTH if ".layers." in name else 1)
        groups.append(
            {"params": [weight], "lr": RATE / factor, "weight_decay": matrix * DECAY * factor, "eps": epsilon}
        )
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    resolved = resolve_run(settings_for("train", [f"{run}.yml"]))
    samples, losses = build_run_splits(resolved.config, resolved.tokenizer, None, 12).train, {}
    for step in range(4):
        rows = [samples[12 * step + row] for row in range(12)]
        tokens, labels = (torch.stack([torch.as_tensor(row[part]).long() for row in rows]) for part in (0, 1))
        loss = F.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())
        loss.backward()
        adam.step()
        adam.zero_grad()
        losses[step + 1] = loss.item()
    assert metric(run, "train/loss") == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(api.load(run)[0](tokens), model(tokens).logits, atol=1e-5, rtol=0)


def test_muons_updates_keep_their_spectral_size(tmp_path):
    def largest_singular_values(name, **keys):
        keys = KEYS | {"train_iters": 1, "weight_decay": 0, "mup_base": {"hidden_size": 32, "num_layers": 2}} | keys
        run = train(tmp_path / name, **keys, optimizer=optimizer("Muon"))
        start, end = tensors(run, iteration=0), tensors(run)
        names = ("blocks.0.mlp.up.weight", "blocks.0.mlp.down.weight")
        return [torch.linalg.matrix_norm(end[name] - start[name], 2).item() for name in names]

    up, down = largest_singular_values("base")
    assert largest_singular_values("large", hidden_size=128, num_layers=4) == pytest.approx([up, down / 2], rel=0.1)


@pytest.mark.parametrize("kind", ["Adam", "Muon"])
def test_at_the_base_size_it_is_the_plain_model(tmp_path, kind):
    keys = {"optimizer": optimizer(kind), "train_iters": 2, "init_method": "small_init"}
    scaled = train(tmp_path / "scaled", **keys, mup_base={"hidden_size": 32, "num_layers": 2, "head_dim": 8})
    assert_same_run(scaled, train(tmp_path / "plain", **keys))
    assert_same_run(train(tmp_path / "off", **keys, mup_base=BASE, use_mup=False), tmp_path / "plain")


@pytest.mark.extended
def test_every_layout_takes_the_same_steps(tmp_path):
    cases = ["Adam-zero3", "Adam-offload2", "Adam-pp2", "Muon-tp2", "Muon-zero2"]
    keys = {kind: KEYS | {"optimizer": optimizer(kind), "train_iters": 3} for kind in ("Adam", "Muon")}
    train_in_turn(2, [write_config(tmp_path / case, **keys[case[:4]], **layout_keys(case[5:])) for case in cases])
    for kind, own in keys.items():
        train(tmp_path / kind, **own)
    for case in cases:
        assert_same_run(tmp_path / case, tmp_path / case[:4], 1e-5)


@pytest.mark.parametrize("keys", [{}, LLAMA | {"num_kv_heads": 2}, LLAMA | {"use_qk_layernorm": True}])
def test_an_export_folds_the_scale_of_the_scores_in(tmp_path, keys):
    model = native_checkpoint(tmp_path / "run", pos_emb="rotary", attention_scale=0.1, **keys)
    export(tmp_path / "run", tmp_path / "hf")
    assert logit_gap(model, load_strictly(tmp_path / "hf"), some_tokens()) < 1e-4


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"use_mup": True}, "needs the size"),
        ({"mup_base": BASE, "optimizer": {"type": "SGD"}}, "does not work with SGD"),
        ({"mup_base": BASE, "norm": "non_parametric_layernorm"}, "must carry its multipliers"),
    ],
)
def test_what_it_cannot_scale_is_refused(tmp_path, capsys, keys, words):
    assert train_status(tmp_path / "run", **keys) == 1
    assert words in capsys.readouterr().err
