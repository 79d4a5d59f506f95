import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron.config.schema.model import ModelConfig
from megatron.cost.model import flops_per_token
from megatron.kernels.device import gpu_peak_flops, peak_flops

SHAPE = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 64}


def test_flops_are_those_that_torch_counts_in_a_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    theirs = LlamaConfig(num_hidden_layers=2, intermediate_size=40, vocab_size=96, attn_implementation="eager", **sizes)
    model = LlamaForCausalLM(theirs)
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 64, dtype=torch.long)).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    rotary_angles = sum(counter.get_flop_counts().get("LlamaForCausalLM.model.rotary_emb", {}).values())
    # Eager attention computes the whole square of scores, of which the causal half counts.
    expected = counts[torch.ops.aten.mm] + (counts[torch.ops.aten.bmm] - rotary_angles) / 2
    ours = ModelConfig(
        **SHAPE, num_kv_heads=2, head_dim=16, ffn_hidden_size=40, activation="swiglu", padded_vocab_size=96
    )
    assert flops_per_token(ours, 64) * 64 == expected


def test_pythia_160m_by_hand():
    shape = {"num_layers": 12, "hidden_size": 768, "num_attention_heads": 12, "max_position_embeddings": 2048}
    weights = 12 * 12 * 768**2 + 768 * 50304
    assert flops_per_token(ModelConfig(**shape, padded_vocab_size=50304), 2048) == 6 * weights + 6 * 12 * 768 * 2048


@pytest.mark.parametrize("window", [1, 16, 63, 64, 1000])
def test_a_window_saves_the_scores_that_its_mask_hides(window):
    full = ModelConfig(**SHAPE, padded_vocab_size=96)
    windowed = full.model_copy(update={"sliding_window_width": window})
    # As in the causal triangle, scores on the edge count half.
    hidden = torch.ones(64, 64).tril(-window)
    saved = 12 * 2 * 32 * (hidden.sum() - hidden.diagonal(-window).sum() / 2) / 64
    assert flops_per_token(full, 64) - flops_per_token(windowed, 64) == saved


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_gpus_are_known_by_whole_words(name, tflops):
    assert gpu_peak_flops(name, "bfloat16") == (tflops and tflops * 1e12)


def test_a_cpu_is_measured_unless_a_peak_is_configured():
    state = torch.get_rng_state()
    assert peak_flops(torch.device("cpu"), "fp32", None) > 0
    assert torch.equal(state, torch.get_rng_state())
    assert peak_flops(torch.device("cpu"), "fp32", 2.5) == 2.5e12
