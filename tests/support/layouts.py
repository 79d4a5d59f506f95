"""Models, parallel layouts, and the comparison of a layout's run with one process's."""

import numpy as np
import torch

from megatron.checkpoint.format import Progress
from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import WEIGHTS
from megatron.checkpoint.writer import Fragment, RunDescription, save_checkpoint
from megatron.config.build import build_config
from megatron.data.indexed import IndexedWriter
from megatron.model import LanguageModel
from megatron.parallel.mesh import HostGroup
from tests.support.ranks import FAULTS, fast_paths_of, train_in_turn
from tests.support.runs import AUSTEN, TINY, metric, tensors, train, write_config

# Adam turns a gradient of rounding noise into a full-sized update. With a large epsilon, weights can be compared.
OPTIMIZER = {"type": "Adam", "params": {"lr": 0.01, "betas": [0.9, 0.95], "eps": 1e-4}}
COMMON = {
    "optimizer": OPTIMIZER,
    "train_iters": 4,
    "train_micro_batch_size_per_gpu": None,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.3,
    "padded_vocab_size": 515,
    "eval_position_buckets": 2,
    "log_param_norm": True,
    "extra_save_iters": [0, 1],
}
TOP_K = {
    "moe_num_experts": 8,
    "moe_top_k": 3,
    "moe_router_type": "topk",
    "moe_ffn_hidden_size": 13,
    "activation": "swiglu",
}
MODELS = {
    "pythia": {"gpt_j_residual": True, "rotary_pct": 0.5, "no_weight_tying": True, "z_loss": 0.01, "num_layers": 3},
    "llama": {
        "num_attention_heads": 8,
        "num_kv_heads": 2,
        "activation": "swiglu",
        "ffn_hidden_size": 45,
        "norm": "rmsnorm",
        "use_qk_layernorm": True,
        "document_masking": True,
        "pack_impl": "pack_until_overflow",
    },
    "gpt2": {"pos_emb": "learned", "use_bias_in_head": True, "eod_mask_loss": True},
    "alibi": {"pos_emb": "alibi", "gpt_j_residual": True, "gpt_j_tied": True, "sliding_window_width": 11},
    "muon": {"optimizer": {**OPTIMIZER, "type": "Muon"}, "ffn_hidden_size": 45, "num_layers": 3},
    "qwenmoe": {
        **TOP_K,
        "moe_shared_ffn_hidden_size": 21,
        "moe_shared_expert_gate": True,
        "moe_loss_coeff": 0.5,
        "moe_z_loss_coeff": 0.05,
        "document_masking": True,
        "pack_impl": "pack_until_overflow",
    },
    "deepseek": {
        **TOP_K,
        "num_layers": 3,
        "moe_first_layer": 1,
        "moe_router_score": "sigmoid",
        "moe_renormalize": True,
        "moe_routed_scale": 2.5,
        "moe_num_groups": 4,
        "moe_top_groups": 2,
        "moe_choice_bias": True,
        "moe_bias_update_rate": 0.02,
        "moe_shared_ffn_hidden_size": 16,
    },
    "sinkhorn": {"moe_num_experts": 4, "moe_use_bias": True, "gpt_j_residual": True, "pack_impl": "unpacked"},
    "moemuon": {**TOP_K, "moe_loss_coeff": 0.5, "optimizer": {**OPTIMIZER, "type": "Muon"}},
    # All experts are chosen, so that no rounding in 16 bits can flip a choice.
    "allchosen": {**TOP_K, "moe_num_experts": 4, "moe_top_k": 4, "moe_z_loss_coeff": 0.5, "moe_choice_bias": True},
}
MODELS["starved"] = MODELS["deepseek"]  # it starts from `write_starving_weights`
OFFLOAD = {"device": "cpu"}
LAYOUTS = {
    "dp": {},
    "tp2": {"model_parallel_size": 2},
    "sp": {"sequence_parallel": True},
    "pp2": {"pipe_parallel_size": 2},
    "pp3": {"pipe_parallel_size": 3},
    "cp2": {"context_parallel_size": 2},
    "cp4": {"context_parallel_size": 4},
    "ep2": {"moe_expert_parallel_size": 2},
    "ep4": {"moe_expert_parallel_size": 4},
    "zero2": {"zero_optimization": {"stage": 2}},
    "zero3": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}},
    "offload1": {"zero_optimization": {"stage": 1, "cpu_offload": True}},
    "offload2": {"zero_optimization": {"stage": 2, "offload_optimizer": OFFLOAD}},
    "offload3": {"zero_optimization": {"stage": 3, "offload_optimizer": OFFLOAD, "offload_param": OFFLOAD}},
    "overlap": {"zero_optimization": {"stage": 1, "overlap_comm": True, "reduce_bucket_size": 5000}},
    "recompute": {"checkpoint_activations": True, "checkpoint_in_cpu": True, "mlp_tile_tokens": 24},
    "selective": {"checkpoint_activations": True, "recompute_granularity": "selective"},
    "unfused": {"fused_loss": False},
    "compiled": {"compile": True},
    "wrong": {},  # these two plant a fault in the last rank
    "failing": {},
    "bf16": {"precision": "bfloat16"},
    "fp16": {"precision": "fp16", "fp16_on_cpu": True, "fp16": {"initial_scale_power": 10}},
}
# Loss, the first step's gradient norm, later norms, and each tensor's first gradient as a share of its own norm.
# docs/scaling.md states the same bounds.
BOUNDS = {"fp32": (1e-5, 1e-5, 1e-5, 1e-4), "bf16": (2e-2, 2e-2, 0.2, 5e-2), "fp16": (2e-3, 2e-3, 2e-2, 1e-2)}
# In 16 bits, the distance from the reference's final weights as a share of how far training moved those.
WEIGHT_SHARES = {"bf16": 0.1, "fp16": 0.02}


def layout_keys(names):
    return {key: value for name in filter(None, names.split("-")) for key, value in LAYOUTS[name].items()}


def write_unevenly_masked_data(folder):
    """Short documents, of which anything from nothing to everything counts in the loss."""
    generator = np.random.default_rng(0)
    text = np.frombuffer(AUSTEN.read_bytes()[:20_000], np.uint8).astype(np.int32)
    with IndexedWriter(folder / "tokens", np.int32) as tokens, IndexedWriter(folder / "labels", np.int32) as labels:
        for start in range(0, len(text), 50):
            document = np.append(text[start : start + generator.integers(3, 30)], 0)
            tokens.add(document)
            labels.add(np.where(np.arange(len(document)) < generator.integers(len(document) + 1), -100, document))
    return {"data_path": folder / "tokens", "label_data_path": folder / "labels", "text_split": None}


def write_starving_weights(folder):
    """No token ever chooses the second half of these experts, so an expert rank gets none."""
    config = build_config({**TINY, **MODELS["starved"], "padded_vocab_size": COMMON["padded_vocab_size"]})[0]
    model = LanguageModel(config.model).initialize(0)
    for layer in ("1", "2"):
        model.blocks[layer].mlp.router.bias[4:] = -9
    weights, specs = model.canonical_parameters(), model.shard_specs()
    fragments = [Fragment(name, specs[name], 0, {WEIGHTS: value.flatten()}) for name, value in weights.items()]
    save_checkpoint(folder, fragments, Progress(0, 0, 12, 0), RunDescription(config.to_flat()), HostGroup())
    return {"load": folder, "finetune": True}


class Matrix:
    """A case is a model and its layouts joined by dashes, such as llama-tp2-sp."""

    def __init__(self, folder):
        self.folder = folder
        self.data = write_unevenly_masked_data(folder)
        self.starts = {"starved": write_starving_weights(folder / "starving")}

    def keys(self, case):
        model, _, layouts = case.partition("-")
        return {**COMMON, **self.data, **MODELS[model], **self.starts.get(model, {}), **layout_keys(layouts)}

    def run(self, ranks, cases, more_configs=()):
        configs = [write_config(self.folder / f"{ranks}-{case}", **self.keys(case)) for case in cases]
        train_in_turn(ranks, [*more_configs, *configs])

    def reference(self, model):
        folder = self.folder / model
        return folder if folder.exists() else train(folder, fused_loss=False, **self.keys(model))

    def check(self, ranks, case):
        folder, reference = self.folder / f"{ranks}-{case}", self.reference(case.split("-")[0])
        precision = next((name for name in BOUNDS if name in case), "fp32")
        loss, first_norm, norm, gradient = BOUNDS[precision]
        # A fallback would hide a fault in a fast path, so none may happen unless a fault was planted.
        problems = fast_paths_of(f"{folder}.yml")
        assert problems == fast_paths_of(f"{folder}.yml", ranks - 1)
        assert ("compiled blocks" in problems) == ("compiled" in case)
        if any(word in case for word in FAULTS):
            assert problems.pop("fast matmuls").startswith(f"on rank {ranks - 1} ")
        assert not any(problems.values())
        assert min(metric(reference, "train/grad_norm").values()) > COMMON["gradient_clipping"]
        for name in ("train/loss", "valid/loss", "valid/loss_by_position/16-31", "test/loss"):
            torch.testing.assert_close(metric(folder, name), metric(reference, name), atol=loss, rtol=0)
        norms, expected = metric(folder, "train/grad_norm"), metric(reference, "train/grad_norm")
        assert abs(norms[1] - expected[1]) <= first_norm
        torch.testing.assert_close(norms, expected, atol=norm, rtol=0)
        torch.testing.assert_close(
            metric(folder, "train/param_norm"), metric(reference, "train/param_norm"), atol=0, rtol=loss
        )
        for name in ("experts/max_load", "experts/balance_loss", "experts/z_loss", "expert_load/1/3"):
            torch.testing.assert_close(metric(folder, name), metric(reference, name), atol=0, rtol=loss)
        if case.startswith("starved"):
            assert [metric(folder, f"expert_load/2/{expert}")[4] for expert in range(4, 8)] == [0] * 4
        ours, theirs = first_gradients(folder), first_gradients(reference)
        floor = 1e-3 * flat(theirs).norm()  # some gradients are zero but for rounding
        for name, value in theirs.items():
            assert (ours[name] - value).norm() <= gradient * max(value.norm(), floor), name
        if precision == "fp32":
            torch.testing.assert_close(tensors(folder), tensors(reference), atol=1e-5, rtol=0)
        else:
            start, end = flat(tensors(reference, iteration=0)), flat(tensors(reference))
            assert (flat(tensors(folder)) - end).norm() <= WEIGHT_SHARES[precision] * (end - start).norm()


def first_gradients(folder):
    """After one step, the optimizer's momentum is a fixed multiple of the clipped gradient."""
    stored = open_model(folder, 1)
    return {
        name: stored.read(name, "exp_avg" if stored.has(name, "exp_avg") else "momentum_buffer")
        for name in LanguageModel(stored.config).trainable_specs()
    }


def flat(named):
    return torch.cat([tensor.flatten() for tensor in named.values()])
