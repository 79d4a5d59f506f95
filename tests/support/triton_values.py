"""Runs Deepy's Triton kernels beside their twins: on a GPU, or on the CPU if TRITON_INTERPRET is set."""

import os
import sys

import torch
import torch.nn.functional as F

from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.parallel import ParallelConfig
from megatron.kernels import rope, triton_cross_entropy
from megatron.kernels.cross_entropy import torch_cross_entropy
from megatron.kernels.linear import fused_gelu
from megatron.kernels.rope import apply_rope, split_heads
from megatron.kernels.triton_grouped import grouped_mm
from megatron.parallel.mesh import Mesh
from megatron.train.fast_paths import Probe, largest_difference

DEVICE = torch.device("cpu" if os.environ.get("TRITON_INTERPRET") else "cuda")


def random(*shape):
    return torch.randn(shape, device=DEVICE)


def check_loss():
    weights = torch.tensor([1.0, 0.5, 0.0, 1.0, 1.0], device=DEVICE)
    # 9001 is read twice. The others stay in registers, with the last piece empty, part full and full.
    for width in (9001, 512, 1200, 1792):
        columns = torch.tensor([0, width - 1, 17, -4, width], device=DEVICE)
        for dtype in (torch.float32, torch.float16):
            for mode in [(None, None), (weights, None), (weights, torch.full_like(weights, 20.0))]:
                ours = (3 * random(5, width)).to(dtype)
                twin = ours.clone()
                partition = triton_cross_entropy.triton_cross_entropy(ours, columns, *mode, 0.01)
                torch.testing.assert_close((partition, ours), (torch_cross_entropy(twin, columns, *mode, 0.01), twin))


def assert_same(ours, twin, inputs, bias):
    """`ours` gets the bias added already, and gives it its gradient."""
    leaves = inputs.requires_grad_(), bias.requires_grad_()
    added = bias.view(inputs.shape[2:])
    results = ours(inputs + added.detach(), bias), twin(inputs + added)
    incoming = [random(*part.shape) for part in results[0]]
    torch.testing.assert_close(
        *[(*parts, *torch.autograd.grad(parts, leaves, incoming)) for parts in results], atol=1e-4, rtol=1e-4
    )


def check_rotary(slots, width, pairs, table_rows):
    cos, sin = random(2, table_rows, 150, 1, pairs)

    def twin(grouped):
        query, key, value = split_heads(grouped)
        return apply_rope(query, cos, sin), apply_rope(key, cos, sin), value

    grouped = random(2, 150, 2, slots, width)
    assert_same(lambda *both: rope.fused_rope(*both, cos, sin), twin, grouped, random(2 * slots * width))


def check_gelu(tanh):
    def twin(inputs):
        return [F.gelu(inputs, approximate="tanh" if tanh else "none")]

    assert_same(lambda *both: [fused_gelu(*both, tanh)], twin, 3 * random(2, 150, 140), random(140))


def check_grouped():
    """Sizes that no tile divides, and experts with no row, with one, and with more than a tile."""
    counts = [0, 70, 1, 0, 64]
    ends = torch.tensor(counts, device=DEVICE).cumsum(0).int()
    rows, others = random(135, 21), random(135, 67)
    for stack in (random(5, 21, 67), random(5, 67, 21).mT):
        expected = torch.cat([part @ matrix for part, matrix in zip(rows.split(counts), stack, strict=True)])
        torch.testing.assert_close(grouped_mm(rows, stack, ends), expected, atol=1e-4, rtol=1e-4)
    pairs = zip(others.split(counts), rows.split(counts), strict=True)
    expected = torch.stack([left.T @ right for left, right in pairs])
    torch.testing.assert_close(grouped_mm(others.T, rows, ends), expected, atol=1e-4, rtol=1e-4)


def check_model(keys, compute):
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 16}
    model = ModelConfig(**sizes, **keys, pos_emb="rotary", padded_vocab_size=48)
    probe = Probe(model, 2, 16, Mesh.single(), DEVICE, torch.float32, False, ParallelConfig(), 0.01)
    expected = probe.run(ComputeConfig(fused_kernels=False, fast_products=False, fused_loss=False))
    difference = largest_difference(probe.run(ComputeConfig(fused_kernels=True, compile=True, **compute)), expected)
    assert difference[0] < 1e-4, difference


if __name__ == "__main__":
    torch.manual_seed(0)
    if "--compiled" not in sys.argv:
        check_loss()
        for shape in [(3, 16, 2, 1), (3, 20, 10, 2), (5, 12, 3, 2)]:
            check_rotary(*shape)
        check_gelu(False)
        check_gelu(True)
        check_grouped()
    else:
        for compute in ({}, {"checkpoint_activations": True}):
            check_model({"gpt_j_residual": True, "rotary_pct": 0.5}, compute)
            check_model({"num_kv_heads": 2, "activation": "swiglu", "norm": "rmsnorm"}, compute)
