"""Keys in combination, over a loaded model, and in the batch arithmetic."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.config.build import KEYS, SECTIONS, build_config, check_trainable
from megatron.config.layout import BatchPlan, min_world_size, plan_batch
from megatron.config.loading import read_settings
from megatron.config.schema.parallel import ParallelConfig
from megatron.config.schema.training import TrainingConfig
from megatron.messages import UserError

TINY = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 128}
LOADED = TINY | {"pos_emb": "rotary", "ffn_hidden_size": 100, "padded_vocab_size": 1001, "sliding_window_width": 16}
YARN = {"rope_type": "yarn", "factor": 4}
CPU = {"device": "cpu"}


def build(**values):
    return build_config(TINY | values)[0]


@pytest.mark.parametrize(
    ("values", "pattern"),
    [
        ({"pipe_parallel_size": 2, "zero_optimization": {"stage": 2}}, "Use stage 1"),
        ({"pipe_parallel_size": 2, "zero_optimization": {"cpu_offload": True}}, "offload_optimizer.*pipe_parallel"),
        ({"optimizer": {"type": "Muon"}, "zero_optimization": {"stage": 3}}, "Muon.*stage 1 or 2"),
        ({"zero_optimization": {"stage": 2, "offload_param": CPU}}, "offload_param` needs"),
        ({"model_parallel_size": 3}, "num_attention_heads.*work: 1, 2, 4"),
        ({"model_parallel_size": 4, "num_kv_heads": 2}, r"num_kv_heads.*work: 1, 2\."),
        ({"model_parallel_size": 2, "context_parallel_size": 4}, r"2 heads.*work: 1, 2\."),
        (
            {"seq_length": 126, "model_parallel_size": 2, "sequence_parallel": True, "context_parallel_size": 2},
            "Use 124",
        ),
        ({"pipe_parallel_size": 3}, "at most 2 stages"),
        ({"fp8": True, "precision": "fp16"}, "needs `precision: bfloat16`"),
        ({"attention_backend": "flash", "document_masking": True}, "document_masking"),
        ({"attention_backend": "cudnn", "sliding_window_width": 8}, "sliding_window_width"),
        ({"attention_backend": "efficient", "pos_emb": "alibi"}, "alibi"),
        ({"pos_emb": "rotary", "rotary_pct": 0.2}, "rotates 3 of"),
        ({"hidden_dropout": 1}, "below 1"),
        ({"num_attention_heads": 5}, "head_dim"),
        ({"num_kv_heads": 3}, "must divide"),
        ({"seq_length": 129}, "max_position_embeddings"),
        ({"rope_scaling": YARN}, "pos_emb: rotary"),
        ({"pos_emb": "rotary", "rope_scaling": YARN | {"factor": 3}}, "original_max_position_embeddings"),
        ({"ffn_hidden_size": 8, "intermediate_size": 8}, "exclude each other"),
        ({"train_iters": 1, "train_epochs": 1}, "exclude each other"),
        ({"data_path": "a", "train_data_paths": ["b"]}, "exclude each other"),
        ({"train_data_paths": ["a", "b"], "train_data_weights": [1]}, "1 entries for 2"),
        ({"train_data_paths": ["a"], "train_data_weights": [0]}, "all 0"),
        ({"split": "90;10"}, "three shares"),
        ({"skip_steps": [[5, 3]]}, "first, last"),
        ({"checkpoint_factor": 1, "checkpoint_scale": "log"}, "above 1"),
        ({"checkpoint_factor": 0.5}, "whole number"),
        ({"optimizer": {"params": {"betas": [0.9, 1]}}}, "below 1"),
    ],
)
def test_what_cannot_work_is_refused(values, pattern):
    with pytest.raises(UserError, match=pattern):
        build(**values)


@pytest.mark.parametrize(
    "values",
    [
        {"model_parallel_size": 4, "ffn_hidden_size": 101, "padded_vocab_size": 1001},
        {"context_parallel_size": 4, "num_kv_heads": 1},
        {"sequence_parallel": True, "seq_length": 127},
        {"pipe_parallel_size": 1, "zero_optimization": {"stage": 3, "offload_param": CPU, "offload_optimizer": CPU}},
        {"save": "run", "train_data_paths": ["a"]},
    ],
)
def test_what_can_work_passes_in_silence(values):
    assert build_config(TINY | values)[1] == []


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ({"checkpoint_in_cpu": True}, "checkpoint_in_cpu"),
        ({"gpt_j_tied": True}, "gpt_j_tied"),
        ({"rotary_pct": 0.5}, "rotary_pct"),
        ({"optimizer": {"params": {"momentum": 0.9}}}, "momentum"),
        ({"train_data_paths": ["a"], "split": "1,1"}, "split"),
        ({"activation": "swiglu", "intermediate_size": 172}, "ffn_hidden_size"),
        ({"norm": "rmsnorm", "layernorm_epsilon": 1e-6}, "layernorm_epsilon"),
        ({"rms_norm_epsilon": 1e-6}, "rms_norm_epsilon"),
        ({"scalenorm_epsilon": 1e-6}, "scalenorm_epsilon"),
        ({"activation": "relu", "bias_gelu_fusion": True}, "bias_gelu_fusion"),
        ({"init_method": "small_init", "output_layer_init_method": "wang_init", "init_method_std": 1}, "_std"),
        ({"tokenizer_type": "HFTokenizer", "merge_file": "a"}, "merge_file"),
        ({"tokenizer_type": "CharLevelTokenizer", "vocab_file": "a"}, "vocab_file"),
        ({"data_path": "a", "weight_by_num_documents": True}, "weight_by_num_documents"),
        ({"weighted_sampler_alpha": 0.3}, "weighted_sampler_alpha"),
        ({"allow_chopped": False}, "allow_chopped"),
        ({"wsd_decay_fraction": 0.1}, "wsd_decay_fraction"),
        ({"eval_iters": 0, "eval_at_start": True}, "eval_at_start"),
        ({"checkpoint_scale": "log"}, "checkpoint_scale"),
        ({"save": "run", "finetune": True}, "finetune"),
        ({"wandb_group": "a"}, "wandb_group"),
        ({"profile_step_stop": 20}, "profile_step_stop"),
        ({"precision": "bfloat16", "fp16": {"loss_scale": 8}}, "fp16.loss_scale"),
        ({"fused_loss": False, "loss_chunk_tokens": 8}, "loss_chunk_tokens"),
        ({"zero_optimization": {"stage3_max_reuse_distance": 8}}, "stage3_max_reuse_distance"),
        ({"text_gen_type": "unconditional", "sample_input_file": "a"}, "sample_input_file"),
        ({"sample_input_file": "a", "num_samples": 2}, "num_samples"),
    ],
)
def test_a_key_that_will_not_do_what_it_seems_to_gets_a_notice(values, key):
    [notice] = build_config(TINY | values)[1]
    assert key in notice


def test_the_flat_form_spells_out_every_default_and_reads_back():
    config = build(pos_emb="rotary", rope_scaling=YARN, precision="fp16", skip_steps=[1, [2, 3]])
    flat = json.loads(json.dumps(config.to_flat()))
    assert len(flat) == len(KEYS) == sum(len(section.model_fields) for section in SECTIONS.values())
    assert (flat["init_method"], flat["output_layer_init_method"]) == ("normal", "scaled_normal")
    assert build_config(flat) == (config, [])


def test_training_names_all_that_it_lacks():
    with pytest.raises(UserError, match=r"(?s)seq_length.*train_iters.*train_batch_size.*data_path"):
        check_trainable(build())
    check_trainable(build(seq_length=8, train_epochs=1, train_batch_size=1, train_data_paths=["a"]))


def test_a_loaded_model_supplies_the_architecture():
    model = build_config({"padded_vocab_size": None, "hidden_dropout": 0.1}, LOADED)[0].model
    assert (model.mlp_width, model.padded_vocab_size, model.hidden_dropout) == (100, 1001, 0.1)
    assert build_config({"intermediate_size": 96}, LOADED)[0].model.mlp_width == 96
    unset = read_settings([], None, ["sliding_window_width=null"])
    assert build_config(unset, LOADED)[0].model.sliding_window_width is None


def test_extending_a_loaded_model_takes_a_length_and_one_key():
    def lengths(values, base):
        model = build_config(values, base)[0].model
        return model.max_position_embeddings, model.rope_scaling.original_max_position_embeddings

    longer = {"seq_length": 512, "rope_scaling": YARN}
    assert lengths(longer, LOADED) == lengths(LOADED | longer, LOADED) == (512, 128)
    assert lengths(LOADED | longer | {"max_position_embeddings": 512}, None) == (512, 128)
    extended = build_config(longer, LOADED)[0].model.model_dump(mode="json")
    assert lengths(longer, extended) == (512, 128)
    assert lengths({"seq_length": 1024, "rope_scaling": YARN | {"factor": 8}}, extended) == (1024, 128)
    with pytest.raises(UserError, match="rope_type: yarn, factor: 4"):
        build_config({"seq_length": 512}, LOADED)


def stretched(method, factor):
    keys = {"seq_length": 128 * factor, "rope_scaling": {"type": method, "factor": factor}}
    return build_config(keys, LOADED)[0].model.model_dump(mode="json")


@pytest.mark.parametrize("method", ["yarn", "linear", "llama3"])
@pytest.mark.parametrize(
    ("before", "factor", "length", "advised"), [(2, 2, 512, 4), (4, 2, 1024, 8), (4, 2, 64, 8), (2, 4, 1024, 8)]
)
def test_a_second_rope_scaling_that_falls_short_is_refused_with_the_factor_that_does_not(
    method, before, factor, length, advised
):
    base, keys = stretched(method, before), {"seq_length": length}
    with pytest.raises(UserError, match=f"already stretched from 128 .* write `factor: {advised}`"):
        build_config(keys | {"rope_scaling": {"factor": factor}}, base)
    keys["rope_scaling"] = {"factor": advised}
    config, [notice] = build_config(keys, base)
    assert config.model.rope_scaling.model_dump(mode="json") == stretched(method, advised)["rope_scaling"]
    assert f"gives {128 * advised:,}" in notice
    assert build_config(keys, config.model.model_dump(mode="json")) == (config, [])  # as on resuming


def test_a_scaling_is_taken_as_written_with_its_original_length_and_says_where_it_ends():
    written = YARN | {"factor": 2, "original_max_position_embeddings": 128}
    assert build_config({"rope_scaling": written}, stretched("yarn", 4))[0].model.rope_scaling.factor == 2
    for keys, base in (({}, stretched("yarn", 4)), ({"rope_scaling": YARN}, LOADED)):
        [notice] = build_config(keys | {"seq_length": 1024}, base)[1]
        assert "to 512, short of the 1,024 in use. A factor of 8" in notice


def test_another_method_counts_from_the_length_before_linear_scaling():
    model = build_config({"seq_length": 512, "rope_scaling": YARN}, stretched("linear", 2))[0].model
    assert model.rope_scaling.original_max_position_embeddings == 128


def batch_keys(total=None, micro=None, accumulation=None):
    return TrainingConfig(
        train_batch_size=total, train_micro_batch_size_per_gpu=micro, gradient_accumulation_steps=accumulation
    )


@pytest.mark.parametrize(
    ("keys", "ranks", "kept", "expected"),
    [
        ((None, 4, None), 4, None, (8, 4, 1, 2)),
        ((None, 4, 3), 4, None, (24, 4, 3, 2)),
        ((24, 4, None), 4, None, (24, 4, 3, 2)),
        ((24, None, 2), 4, None, (24, 6, 2, 2)),
        ((24, None, None), 4, None, (24, 12, 1, 2)),
        ((None, 4, 3), 2, 24, (24, 4, 6, 1)),
        ((None, 4, 3), 8, 24, (24, 3, 2, 4)),
        ((24, 4, 3), 2, 24, (24, 4, 6, 1)),
        ((48, 4, None), 2, 24, (48, 4, 12, 1)),
    ],
)
def test_batch_arithmetic(keys, ranks, kept, expected):
    assert plan_batch(batch_keys(*keys), ParallelConfig(model_parallel_size=2), ranks, kept) == BatchPlan(*expected)


@pytest.mark.parametrize(
    ("keys", "ranks", "pattern"),
    [
        ((8, 4, 1), 3, "multiple of 2"),
        ((9, None, None), 4, "train_batch_size: 10"),
        ((24, 5, None), 4, "_per_gpu: 4` with `gradient_accumulation_steps: 3` works"),
        ((24, 4, 1), 4, "_per_gpu: 4` with `gradient_accumulation_steps: 3` works"),
        ((None, None, 2), 2, "has no size"),
    ],
)
def test_a_batch_that_does_not_add_up_is_refused_with_one_that_does(keys, ranks, pattern):
    with pytest.raises(UserError, match=pattern):
        plan_batch(batch_keys(*keys), ParallelConfig(model_parallel_size=2), ranks)


def test_the_fewest_ranks_suit_layout_and_batch():
    parallel = ParallelConfig(model_parallel_size=2, pipe_parallel_size=3)
    assert (min_world_size(batch_keys(64, 4, 2), parallel), min_world_size(batch_keys(64, 4), parallel)) == (48, 6)


@settings(max_examples=60)
@given(share=st.integers(1, 99), ranks=st.integers(1, 9), micro=st.integers(1, 40), steps=st.none() | st.integers(1, 9))
def test_a_resumed_run_keeps_its_batch_and_never_grows_the_micro_batch(share, ranks, micro, steps):
    plan = plan_batch(batch_keys(None, micro, steps), ParallelConfig(), ranks, share * ranks)
    assert plan.global_batch == plan.micro_batch * plan.accumulation * ranks == share * ranks
    assert plan.micro_batch <= micro
