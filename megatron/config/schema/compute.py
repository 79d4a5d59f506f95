"""How a step is computed: number formats, kernels, and trading time for memory."""

from typing import Literal

from megatron.config.schema.base import Count, NonNegative, Positive, Section, Step

Precision = Literal["fp32", "bfloat16", "fp16"]
QUERY_TILE = 512  # of `tiled` attention
# Each chunk of the loss reads the head's weight twice and rewrites its gradient, so it must not be small.
GPU_CHUNK_LOGITS, CPU_CHUNK_BYTES = 2**29, 2**27
MIN_CHUNK_TOKENS = 128


def chunk_tokens(most_logits: int, vocabulary_rows: int) -> int:
    return max(MIN_CHUNK_TOKENS, 1 << max((most_logits // vocabulary_rows).bit_length() - 1, 0))


class LossScaling(Section):
    """Loss scaling under fp16."""

    enabled: bool = False
    """The same as `precision: fp16`."""
    loss_scale: NonNegative = 0.0
    """A fixed loss scale. 0 selects dynamic loss scaling."""
    initial_scale_power: Step = 16
    """The initial loss scale is 2 to this power."""
    loss_scale_window: Count = 1000
    """The number of steps without an overflow after which the loss scale doubles."""
    hysteresis: Count = 2
    """The number of overflows after which the loss scale halves."""
    min_loss_scale: Positive = 1.0
    """The minimum loss scale."""


class ComputeConfig(Section):
    """Precision, speed and memory"""

    precision: Precision = "fp32"
    """The dtype of weights and activations. `bf16: {enabled: true}` and `fp16: {enabled: true}` also set it."""
    fp16: LossScaling = LossScaling()
    """The loss scaling settings for fp16 training."""
    fp16_on_cpu: bool = False
    """Use real fp16 on a CPU, which is slow, to test loss scaling. Otherwise a CPU runs an fp16 config in fp32."""
    tf32: bool = False
    """With fp32, let a GPU round matmul inputs to TF32's 10-bit mantissa, which is several times faster."""
    fp8: bool = False
    """Run the layers' matmuls in FP8. Needs bfloat16, and a GPU of compute capability 8.9 or later."""
    compile: bool | None = None
    """Compile each layer with `torch.compile`. By default it is on with a GPU, and off without one."""
    verify_fast_paths: bool = True
    """Before the first step, compare each fast path with its reference implementation, and disable any that fails."""
    fast_products: bool = True
    """Fuse gradient accumulation into the weight-gradient matmuls. On a CPU, also use the faster matmul library."""
    grouped_products: bool = True
    """Run all experts of an MoE layer in one grouped matmul (grouped GEMM). The reference implementation loops over the
    experts, and synchronises with the GPU."""
    fused_kernels: bool | None = None
    """Use Deepy's Triton kernels for RoPE, GELU and the loss, and for the experts if torch has no grouped matmul
    kernel. By default it is on with a GPU."""
    attention_backend: Literal["auto", "cudnn", "flash", "efficient", "flex", "tiled", "plain"] = "auto"
    """The attention kernel. `flash` is FlashAttention, and `flex` is FlexAttention. `plain` is the reference
    implementation, which materialises the full attention matrix."""
    chunked_recurrence: bool = True
    """Run recurrent layers one chunk of tokens at a time. The reference implementation runs token by token, and is far
    slower."""
    recurrence_span_tokens: Count | None = None
    """The number of tokens whose chunks a recurrent layer processes at once. By default it follows from the layer's
    sizes and the device."""
    fused_loss: bool = True
    """Compute the LM head and the cross-entropy in chunks, so that the full logits are never in memory."""
    loss_chunk_tokens: Count | None = None
    """The number of tokens in each chunk of `fused_loss`. By default it follows from the vocabulary size and the
    device."""
    checkpoint_activations: bool = False
    """Activation checkpointing (gradient checkpointing): recompute activations in the backward pass instead of storing
    them."""
    checkpoint_num_layers: Count = 1
    """The number of layers in each activation checkpointing segment."""
    recompute_granularity: Literal["full", "selective"] = "full"
    """What activation checkpointing recomputes. `selective` stores the attention output, which is the most expensive
    part to recompute at long context."""
    checkpoint_in_cpu: bool = False
    """Offload the stored input of each activation checkpointing segment to pinned host memory."""
    mlp_tile_tokens: Count | None = None
    """Tiled MLP: run the MLP on this many tokens at a time, and recompute each tile in the backward pass."""
