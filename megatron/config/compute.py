"""How a step is computed: number formats, kernels, and trading time for memory."""

from typing import Literal

from megatron.config.section import Count, NonNegative, Positive, Section, Step

Precision = Literal["fp32", "bfloat16", "fp16"]
QUERY_TILE = 512  # of `tiled` attention
# Each chunk of the loss reads the head's weight twice and rewrites its gradient, so it must not be small.
GPU_CHUNK_LOGITS, CPU_CHUNK_BYTES = 2**29, 2**27
FEWEST_CHUNK_TOKENS = 128


def chunk_tokens(most_logits: int, vocabulary_rows: int) -> int:
    return max(FEWEST_CHUNK_TOKENS, 1 << max((most_logits // vocabulary_rows).bit_length() - 1, 0))


class LossScaling(Section):
    """Loss scaling under fp16."""

    enabled: bool = False
    """The same as `precision: fp16`."""
    loss_scale: NonNegative = 0.0
    """A fixed scale. 0 adapts it."""
    initial_scale_power: Step = 16
    """The first scale is 2 to this power."""
    loss_scale_window: Count = 1000
    """Good steps before the scale doubles."""
    hysteresis: Count = 2
    """Overflows before the scale halves."""
    min_loss_scale: Positive = 1.0
    """The smallest scale."""


class ComputeConfig(Section):
    """Precision, speed and memory"""

    precision: Precision = "fp32"
    """The format of weights and activations. `bf16: {enabled: true}` and `fp16: {enabled: true}` set it too."""
    fp16: LossScaling = LossScaling()
    """Loss scaling under fp16."""
    fp16_on_cpu: bool = False
    """Keep fp16 on a CPU, where it is slow, to rehearse loss scaling. Otherwise a CPU runs it as fp32."""
    tf32: bool = False
    """Under fp32, let a GPU round the factors of matrix products to TF32's 10 bits, which is several times faster."""
    fp8: bool = False
    """Run the blocks' matrix products in FP8. Needs bfloat16 and a GPU of compute capability 8.9 or later."""
    compile: bool | None = None
    """Compile each block. By default on with a GPU and off without."""
    verify_fast_paths: bool = True
    """Before the first step, compare each fast path with its plain twin, and do without any that fails."""
    fast_products: bool = True
    """Add each weight's gradient to its sum inside the product, and on a CPU use the faster library for products
    and shorter forms of RMSNorm, SwiGLU and the rotary turn."""
    grouped_products: bool = True
    """Run all experts of a layer in one grouped product. A loop over them is the reference, and waits for the GPU."""
    fused_kernels: bool | None = None
    """Use Deepy's Triton kernels for rotary positions, GELU, the loss, and experts where torch has no grouped kernel.
    By default on with a GPU."""
    attention_backend: Literal["auto", "cudnn", "flash", "efficient", "flex", "tiled", "plain"] = "auto"
    """The attention kernel. `plain` is the reference, and holds a square of scores."""
    chunked_recurrence: bool = True
    """Run recurrent mixers a chunk of tokens at a time. Token by token is the reference, and far slower."""
    recurrence_span_tokens: Count | None = None
    """Tokens whose chunks a recurrent mixer works on together. By default it follows from its sizes and the device."""
    fused_loss: bool = True
    """Compute head and loss in chunks, never holding all logits."""
    loss_chunk_tokens: Count | None = None
    """Tokens per such chunk. By default it follows from the vocabulary and the device."""
    checkpoint_activations: bool = False
    """Recompute activations in the backward pass instead of storing them."""
    checkpoint_num_layers: Count = 1
    """Blocks per recomputed stretch."""
    recompute_granularity: Literal["full", "selective"] = "full"
    """`selective` keeps attention's result, the part that is dearest to recompute at long context."""
    checkpoint_in_cpu: bool = False
    """Keep the inputs of recomputed stretches in pinned host memory."""
    mlp_tile_tokens: Count | None = None
    """Run the MLP on this many tokens at a time, and recompute each tile in the backward pass."""
