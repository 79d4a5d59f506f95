"""The keys that decide how a step is computed: the precision, the kernels, and activation checkpointing.

The kernels' tile sizes and capabilities are here too, because planning needs them without importing torch.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from megatron.config.schema.base import (
    ActiveWhen,
    Affects,
    Count,
    FastPath,
    Limit,
    NonNegative,
    Positive,
    ReadBy,
    Section,
    Step,
)
from megatron.config.schema.layers import WITH_ATTENTION, WITH_MLP

Precision = Literal["fp32", "bfloat16", "fp16"]

QUERY_TILE = 512
"""The number of queries that `tiled` attention processes at a time."""

# The size of one chunk of the fused loss. Each chunk reads the LM head's weight twice and rewrites its gradient, so
# chunks must not be small.
GPU_CHUNK_LOGITS = 2**29
CPU_CHUNK_BYTES = 2**27
MIN_CHUNK_TOKENS = 128


@dataclass(frozen=True, kw_only=True)
class AttentionBackend:
    """What an attention kernel supports beyond the causal mask. `kernels/attention.py` adds what the device allows."""

    masks: bool = False
    """Document masks, sliding windows, `local` layers, ALiBi and soft-capping."""
    learned_bias: bool = False
    """T5's relative position bias, which needs a gradient."""
    dropout: bool = True
    dynamic_shapes: bool = True
    """False if it compiles a kernel for each new shape, which makes it too slow for inference."""

    def supports(self, masked: bool, dropout: float, learned_bias: bool) -> bool:
        """Return whether the kernel has all of these features. `masked` means any of those listed under `masks`."""
        if masked and not self.masks:
            return False
        if dropout and not self.dropout:
            return False
        return self.learned_bias or not learned_bias


ATTENTION_BACKENDS = {
    "cudnn": AttentionBackend(dynamic_shapes=False),
    "flash": AttentionBackend(),
    "efficient": AttentionBackend(),
    "flex": AttentionBackend(masks=True, dropout=False, dynamic_shapes=False),
    "tiled": AttentionBackend(masks=True, learned_bias=True),
    "plain": AttentionBackend(masks=True, learned_bias=True),
}
"""The values of `attention_backend` other than `auto`, the fastest first."""
CAUSAL_ONLY_BACKENDS = tuple(name for name, backend in ATTENTION_BACKENDS.items() if not backend.masks)

_WITH_FP16 = ActiveWhen(lambda compute: compute.precision == "fp16", "only fp16 needs loss scaling")
_WITH_FP32 = ActiveWhen(lambda compute: compute.precision == "fp32", "only for `precision: fp32`")
_WITH_FUSED_LOSS = ActiveWhen(lambda compute: compute.fused_loss, "`fused_loss` is off")
_WITH_CHECKPOINTING = ActiveWhen(lambda compute: compute.checkpoint_activations, "`checkpoint_activations` is off")
_WITH_FULL_RECOMPUTE = ActiveWhen(
    lambda compute: compute.recompute_granularity == "full", "only for `recompute_granularity: full`"
)
_WITH_RECURRENCE = ActiveWhen(lambda model: model.recurrent_mixers, "no block has a recurrent mixer", section="model")
_WITH_DENSE_LAYERS = ActiveWhen(lambda model: not model.is_all_moe, "experts are not run in tiles", section="model")


class LossScaling(Section):
    """The block `fp16`, which configures loss scaling."""

    shared_markers = (_WITH_FP16,)

    enabled: bool = False
    """The same as `precision: fp16`."""
    loss_scale: NonNegative = 0.0
    """A fixed loss scale. 0 selects dynamic loss scaling."""
    initial_scale_power: Annotated[Step, Limit(127)] = 16  # the scale is an fp32 number
    """The initial loss scale is 2 to this power."""
    loss_scale_window: Count = 1000
    """The number of steps without an overflow after which the loss scale doubles."""
    hysteresis: Count = 2
    """The number of overflows after which the loss scale halves."""
    min_loss_scale: Positive = 1.0
    """The minimum loss scale."""


class ComputeConfig(Section):
    """Precision, speed and memory"""

    precision: Annotated[Precision, Affects.ROUNDING, ReadBy.INFERENCE] = "fp32"
    """The dtype of weights and activations. `bf16: {enabled: true}` and `fp16: {enabled: true}` also set it."""
    fp16: Annotated[LossScaling, Affects.ROUNDING, ReadBy.INFERENCE] = LossScaling()
    """The loss scaling settings for fp16 training."""
    fp16_on_cpu: Annotated[bool, Affects.ROUNDING, ReadBy.INFERENCE] = False
    """Use real fp16 on a CPU, which is slow, to test loss scaling. Otherwise a CPU runs an fp16 config in fp32."""
    tf32: Annotated[bool, Affects.ROUNDING, ReadBy.INFERENCE, _WITH_FP32] = False
    """With fp32, let a GPU round matmul inputs to TF32's 10-bit mantissa, which is several times faster."""
    fp8: Annotated[bool, Affects.ROUNDING, FastPath.TRAINING] = False
    """Run the layers' matmuls in FP8. Needs bfloat16, and a GPU of compute capability 8.9 or later."""
    compile: Annotated[bool | None, Affects.NOTHING, FastPath.TRAINING] = None
    """Compile each layer with `torch.compile`. By default it is on with a GPU, and off without one."""
    verify_fast_paths: Annotated[bool, Affects.NOTHING] = True
    """Before the first step, compare each fast path with its reference implementation, and disable any that fails."""
    fast_products: Annotated[bool, Affects.NOTHING, FastPath.TRAINING_AND_INFERENCE] = True
    """Fuse gradient accumulation into the weight-gradient matmuls. On a CPU, also use the faster matmul library."""
    grouped_products: Annotated[bool, Affects.NOTHING, FastPath.TRAINING_AND_INFERENCE] = True
    """Run all experts of an MoE layer in one grouped matmul (grouped GEMM). The reference implementation loops over the
    experts, and synchronises with the GPU."""
    fused_kernels: Annotated[bool | None, Affects.NOTHING, FastPath.TRAINING] = None
    """Use Deepy's Triton kernels for RoPE, GELU and the loss, and for the experts if torch has no grouped matmul
    kernel. By default it is on with a GPU."""
    attention_backend: Annotated[
        Literal["auto", "cudnn", "flash", "efficient", "flex", "tiled", "plain"],
        Affects.NOTHING,
        FastPath.TRAINING_AND_INFERENCE,
        WITH_ATTENTION,
    ] = "auto"
    """The attention kernel. `flash` is FlashAttention, and `flex` is FlexAttention. `plain` is the reference
    implementation, which materialises the full attention matrix."""
    chunked_recurrence: Annotated[bool, Affects.NOTHING, FastPath.TRAINING_AND_INFERENCE, _WITH_RECURRENCE] = True
    """Run recurrent layers one chunk of tokens at a time. The reference implementation runs token by token, and is far
    slower."""
    recurrence_span_tokens: Annotated[
        Count | None, Affects.NOTHING, FastPath.TRAINING_AND_INFERENCE, _WITH_RECURRENCE
    ] = None
    """The number of tokens whose chunks a recurrent layer processes at once. By default it follows from the layer's
    sizes and the device."""
    fused_loss: Annotated[bool, Affects.NOTHING] = True
    """Compute the LM head and the cross-entropy in chunks, so that the full logits are never in memory."""
    loss_chunk_tokens: Annotated[Count | None, Affects.NOTHING, _WITH_FUSED_LOSS] = None
    """The number of tokens in each chunk of `fused_loss`. By default it follows from the vocabulary size and the
    device."""
    checkpoint_activations: Annotated[bool, Affects.NOTHING] = False
    """Activation checkpointing (gradient checkpointing): recompute activations in the backward pass instead of storing
    them."""
    checkpoint_num_layers: Annotated[Count, Affects.NOTHING, _WITH_CHECKPOINTING, _WITH_FULL_RECOMPUTE] = 1
    """The number of layers in each activation checkpointing segment."""
    recompute_granularity: Annotated[Literal["full", "selective"], Affects.NOTHING, _WITH_CHECKPOINTING] = "full"
    """What activation checkpointing recomputes. `selective` stores the attention output, which is the most expensive
    part to recompute at long context."""
    checkpoint_in_cpu: Annotated[bool, Affects.NOTHING, _WITH_CHECKPOINTING] = False
    """Offload the stored input of each activation checkpointing segment to pinned host memory."""
    mlp_tile_tokens: Annotated[Count | None, Affects.NOTHING, WITH_MLP, _WITH_DENSE_LAYERS] = None
    """Tiled MLP: run the MLP on this many tokens at a time, and recompute each tile in the backward pass."""


def chunk_tokens(max_logits: int, vocab_rows: int) -> int:
    """Return the tokens per chunk of the fused loss: the largest power of two that stays within `max_logits`."""
    max_tokens = max(max_logits // vocab_rows, MIN_CHUNK_TOKENS)
    return 1 << (max_tokens.bit_length() - 1)
