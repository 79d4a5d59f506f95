"""Configs from earlier versions of GPT-NeoX keep their model, and advice on a key never leads to another."""

import json
import random

import pytest

from megatron.config import neox_keys
from megatron.config.build import build_config
from megatron.config.errors import did_you_mean
from megatron.config.loading import read_settings
from megatron.config.parsing import KNOWN_KEYS
from megatron.config.schema.run import KEYS
from megatron.cost.model import total_parameters
from megatron.messages import UserError
from megatron.run.cli import main

TINY = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 128}
# Layers, width, heads, tensor ranks, micro-batch, ranks, and the parameters that the model cards give.
PYTHIA = {
    "14m": (6, 128, 4, 1, 32, 32, 14_067_712),
    "31m": (6, 256, 8, 1, 32, 32, 30_494_720),
    "70m": (6, 512, 8, 1, 32, 32, 70_426_624),
    "160m": (12, 768, 12, 1, 32, 32, 162_322_944),
    "410m": (24, 1024, 16, 1, 32, 32, 405_334_016),
    "1b": (16, 2048, 8, 1, 16, 64, 1_011_781_632),
    "1.4b": (24, 2048, 16, 1, 16, 64, 1_414_647_808),
    "2.8b": (32, 2560, 32, 1, 16, 64, 2_775_208_960),
    "6.9b": (32, 4096, 32, 2, 8, 128, 6_857_302_016),
    "12b": (36, 5120, 40, 4, 8, 256, 11_846_072_320),
}


def build(**values):
    return build_config(TINY | values)


def refusal(**values):
    with pytest.raises(UserError) as caught:
        build(**values)
    return str(caught.value)


def pythia_keys(layers, width, heads, tensor, micro):
    """The keys of Pythia's files. The deduped ones differ only in their paths."""
    on = """no-weight-tying gpt-j-residual scaled-upper-triang-masked-softmax-fusion bias-gelu-fusion
        checkpoint-activations partition-activations synchronize-each-layer wall_clock_breakdown deepspeed_slurm"""
    zero = dict.fromkeys(("allgather_partitions", "overlap_comm", "reduce_scatter", "contiguous_gradients"), True)
    zero |= {"stage": 1, "allgather_bucket_size": 5 * 10**8, "reduce_bucket_size": 5 * 10**8, "cpu_offload": False}
    scale = {"loss_scale": 0, "loss_scale_window": 1000, "initial_scale_power": 12, "min_loss_scale": 1}
    small = {"gas": 1, "init_method": "small_init", "output_layer_init_method": "wang_init", "num_workers": 1}
    return {
        "num-layers": layers, "hidden-size": width, "num-attention-heads": heads, "model-parallel-size": tensor,
        **dict.fromkeys(on.split(), True),
        **dict.fromkeys(("seq-length", "max-position-embeddings"), 2048),
        **dict.fromkeys(("train-iters", "lr-decay-iters"), 143000),
        **dict.fromkeys(("eval-iters", "log-interval", "steps_per_print"), 10),
        **dict.fromkeys(("pipe-parallel-size", "checkpoint-num-layers", "gradient_clipping"), 1),
        **{f"{split}-data-paths": ["/absent/pile_text_document"] for split in ("train", "valid", "test")},
        "pos-emb": "rotary", "rotary-pct": 0.25, "attention-config": [[["flash"], layers]],
        "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "betas": [0.9, 0.95], "eps": 1e-8}}, "min_lr": 1e-4,
        "zero_optimization": zero, "fp16": {"fp16": True, "enabled": True, "hysteresis": 2, **scale},
        "weight-decay": 0.1, "hidden-dropout": 0, "attention-dropout": 0, "lr-decay-style": "cosine",
        "warmup": 0.01, "eval-interval": 40000, "extra-save-iters": [0, *(2**power for power in range(10))],
        "tokenizer-type": "HFTokenizer", "vocab-file": "/absent/tokenizer.json", "data-impl": "mmap",
        "launcher": "slurm", "distributed-backend": "nccl", "output-layer-parallelism": "column",
        **(small if tensor == 1 else {"gradient_accumulation_steps": 2, "norm": "layernorm"}),
        "train_micro_batch_size_per_gpu": micro,
    }  # fmt: skip


@pytest.mark.parametrize("saving", ["checkpoint-factor", "save-interval"])
@pytest.mark.parametrize("size", PYTHIA)
def test_pythias_configs_give_the_published_model_and_batch(size, saving, tmp_path, capsys):
    *shape, ranks, parameters = PYTHIA[size]
    (path := tmp_path / "pythia.yml").write_text(
        json.dumps(pythia_keys(*shape) | {saving: 1000}, separators=(",", ": "))
    )
    assert main(["check", "--json", str(path), "--world-size", str(ranks)]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["parameters"], found["batch"]["global_batch"]) == (parameters, 1024)
    assert found["config"]["checkpoint_factor"] == 1000
    assert any(note.endswith("): gas") for note in found["notes"]) == (shape[3] == 1)
    assert not any("comma" in note or "defaults" in note for note in found["notes"])


def test_gas_never_set_the_accumulation():
    config, [notice] = build(gas=8)
    assert config == build()[0] and "gradient_accumulation_steps" in notice


ROTARY = {"pos_emb": "rotary"}
AT_EOD = {"document_masking": True, "document_boundaries": "eod"}
MEANINGS = [
    ({"save_interval": 50}, {"checkpoint_factor": 50}),
    ({"slurm_comment": "neox"}, {"comment": "neox"}),
    (
        {"train_data_paths": ["a"], "label_data_paths": ["b"]},
        {"train_data_paths": ["a"], "train_label_data_paths": ["b"]},
    ),
    ({"out_seq_length": 9, "greedy": True}, {"maximum_tokens": 9, "top_k": 1}),
    ({"optimizer": {"params": {"max_grad_norm": 0.5}}}, {"gradient_clipping": 0.5}),
    ({"adam_eps": 1e-6}, {"optimizer": {"params": {"eps": 1e-6}}}),
    ({"cpu_optimizer": True}, {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}),
    ({"mlp_type": "regular", "num_experts": 1, "sparsity": "none", "moe_expert_parallel_size": 2}, {}),
    (
        {"mlp_type": "llama", "activation": "silu", "intermediate_size": 100},
        {"activation": "swiglu", "ffn_hidden_size": 100, "use_bias_in_mlp": False},
    ),
    ({"mlp_type": "llama"}, {"activation": "geglu", "ffn_hidden_size": 256, "use_bias_in_mlp": False}),
    (
        {"mlp_type": "llama", "activation": "relu", "llama_mlp_multiple_of": 16},
        {"activation": "reglu", "ffn_hidden_size": 176, "use_bias_in_mlp": False},
    ),
    ({"geglu": True}, {"activation": "geglu", "ffn_hidden_size": 256}),
    ({"openai_gelu": True}, {"bias_gelu_fusion": True}),
    ({"reset_attention_mask": True, "reset_position_ids": True}, AT_EOD),
    ({"reset_attention_mask": True, **ROTARY}, {**AT_EOD, **ROTARY}),
    ({"reset_position_ids": True, **ROTARY}, ROTARY),
    ({"reset_attention_mask": False, "reset_position_ids": False}, {}),
]


@pytest.mark.parametrize(("old", "new"), MEANINGS)
def test_a_retired_key_keeps_its_meaning(old, new):
    assert build(**old)[0].to_flat() == build(**new)[0].to_flat()


def test_the_old_llama_mlp_gives_llama_7b():
    shape = {"num_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "padded_vocab_size": 32000}
    kind = {"norm": "rmsnorm", "no_weight_tying": True, "use_bias_in_attn_linear": False, **ROTARY}
    config, notices = build(**shape, **kind, mlp_type="llama", activation="silu")
    assert (total_parameters(config.model), config.model.mlp_width, notices) == (6_738_415_616, 11008, [])


@pytest.mark.parametrize(
    ("values", "part"),
    [
        ({"reset_attention_mask": True}, "only together"),
        ({"reset_position_ids": True}, "only together"),
        ({"reset_attention_mask": True, "document_masking": False, **ROTARY}, "Make them agree"),
        ({"mlp_type": "llama", "activation": "mish"}, "gates no other"),
        ({"mlp_type": "llama", "bias_gelu_fusion": True}, "gates no other"),
        ({"mlp_type": "moe"}, "'regular' or 'llama'"),
        ({"geglu": True, "openai_gelu": True}, "exact GELU"),
        ({"activation": "geglu", "gas": 1}, "Set `ffn_hidden_size`"),
        ({"num_experts": 4, "moe_type": "deepspeed"}, "a mixture that Deepy does not have"),
    ],
)
def test_what_cannot_keep_its_meaning_is_refused(values, part):
    message = refusal(**values)
    assert part in message and "remove" not in message.lower()


def test_defaults_that_have_changed_since_are_named():
    [notice] = build(save_interval=5, hidden_dropout=0)[1]
    assert "`attention_dropout: 0.1`, `weight_decay: 0.01`" in notice and "hidden_dropout" not in notice


def test_every_retired_key_on_record_is_known(shared):
    rows = (shared / "neox/FORMATS.md").read_text().partition("## Retired keys")[2].splitlines()
    listed = {key for row in rows if row.startswith("| `") for key in row.split("|")[1].split("`")[1::2]}
    assert len(listed) == 11 and listed <= neox_keys.RETIRED_KEYS


@pytest.mark.parametrize(
    "key",
    """eval_batch_size max_lr weight_tying top_a lora fp4 use_sparse_attention no_gradient_clipping num_heads
    reset_attention_masks_at_eod encoder_num_layers use_bias_in_embedding rotary_interleaved""".split(),  # noqa: SIM905
)
def test_a_key_that_only_looks_like_another_is_not_sent_there(key):
    message = refusal(**{key: 1})
    assert key in message and "Did you mean" not in message and "Remove" not in message


def test_no_key_would_be_mistaken_for_another():
    names = {key for key in KNOWN_KEYS if "." not in key}
    assert {key for key in KEYS if did_you_mean(key, names - {key})} == {"label_data_path"}  # label_data_paths


def test_a_typo_of_one_letter_is_found():
    rng = random.Random(0)
    for key in ("hidden_dropout", "gradient_clipping", "rotary_emb_base", "warmup"):
        at = rng.randrange(1, 4)
        head, letter, tail = key[:at], key[at], key[at + 1 :]
        slips = (head + tail, f"{head}x{tail}", head + 2 * letter + tail, head + tail[0] + letter + tail[1:])
        for slip in {*slips, key.upper(), key.replace("_", "")} - {key}:
            assert f"Did you mean `{key}`" in refusal(**{slip: 1})


@pytest.mark.parametrize(
    ("values", "part"),
    [
        ({"betas": [0.9, 0.95]}, "`optimizer.params.betas`"),
        ({"optimizer": {"min_lr": 0.1}}, "outside the block"),
        ({"optimizer.params.lr": 0.1}, "nest the blocks"),
        ({"fp16": {"loss-scale": 1}}, "Did you mean `loss_scale`"),
    ],
)
def test_a_key_in_the_wrong_place_is_shown_the_right_one(values, part):
    assert part in refusal(**values)


def test_a_preset_of_another_size_is_not_proposed():
    for name, hint in (("pythia/170M", "--presets"), ("llama3/70B", "--presets"), ("pythia/1.4B", "`pythia/1-4B`")):
        with pytest.raises(UserError, match=hint):
            read_settings([name])
