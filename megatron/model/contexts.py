"""Builds a forward pass's masks and RoPE tables, and chooses its attention kernel, once for each kind of block.

Document masks, sliding windows and left padding all become one tensor, `first_visible`: the first key that each query
may see.
"""

import torch
from torch import Tensor, nn

from megatron.config.schema.compute import CAUSAL_ONLY_BACKENDS, ComputeConfig
from megatron.config.schema.layers import ATTENTION, LayerSpec
from megatron.config.schema.model import ModelConfig
from megatron.kernels.attention import AttentionPlan, choose_backend, plan_attention
from megatron.kernels.tiled_attention import score_bias
from megatron.model.branch import SequenceContext
from megatron.model.kv_cache import KVCache
from megatron.model.positions import RelativePositions, Rotary, alibi_slopes
from megatron.parallel.mesh import Mesh


class ContextBuilder(nn.Module):
    """Holds what all blocks share for encoding positions: RoPE's frequencies, ALiBi's slopes or T5's bias."""

    def __init__(self, config: ModelConfig, compute: ComputeConfig, mesh: Mesh) -> None:
        super().__init__()
        self.config = config
        self.compute = compute
        self.rotary: Rotary | None = None
        if config.rotary_dim:
            self.rotary = Rotary(config)
        self.sliding_rotary: Rotary | None = None
        if config.sliding_rotary_emb_base:
            self.sliding_rotary = Rotary(config, sliding=True)
        self.relative: RelativePositions | None = None
        if config.relative_position_weights:
            self.relative = RelativePositions(config, mesh)
        self.slopes = None
        if config.pos_emb == "alibi":
            # The heads that reach this rank's kernel: split by tensor parallelism, and again by Ulysses.
            slopes = mesh.tensor.shard(alibi_slopes(config.num_attention_heads), 0)
            self.slopes = mesh.context.shard(slopes, 0)

    def build(
        self,
        spec: LayerSpec,
        hidden: Tensor,
        index: Tensor,
        positions: Tensor,
        segment_ids: Tensor | None,
        cache: KVCache | None,
    ) -> SequenceContext:
        """Return the context of the blocks that `spec` describes.

        `index`, [1, seq], is each token's column, counting the cached ones. `positions` is this context rank's shard.
        """
        starts = _document_starts(index, segment_ids, cache)
        if spec.mixer != ATTENTION:
            restarts = starts is not None
            if starts is None:
                starts = torch.zeros_like(index)
            return SequenceContext(cache=cache, starts=starts.expand(len(hidden), -1), restarts=restarts)

        index_in_document = index if starts is None else index - starts
        rotary = {"usual": self.rotary, "sliding": self.sliding_rotary, "none": None}[spec.rotary]
        tables = None
        if rotary:
            tables = rotary.tables(positions, index_in_document)

        is_single_cpu_row = hidden.is_cpu and len(hidden) == 1 and cache is None
        if segment_ids is not None and self.compute.attention_backend == "flash" and is_single_cpu_row:
            # Samples packed end to end, for a run that chose this kernel because they need no mask.
            lengths = segment_ids.unique_consecutive(return_counts=True)[1].tolist()
            return SequenceContext(AttentionPlan("flash", document_lengths=lengths), tables)

        first_visible = starts
        window_cuts = False
        cached_tokens = cache.end if cache else 0
        if spec.window is not None and spec.window < index.shape[1] + cached_tokens:
            window_cuts = True
            # The window moves on by `window_step` tokens at a time, counted from the document's start.
            step = spec.window_step
            first_visible = ((index_in_document // step + 1) * step - spec.window).clamp(min=0)
            if starts is not None:
                first_visible = starts + first_visible
        masked = first_visible is not None or self.config.alters_scores

        if cache is not None and index.shape[1] == 1 and hidden.is_cpu and not self.config.alters_scores:
            # Decoding one token: its mask is a single row, which all blocks of this kind share.
            bias = score_bias(hidden[:, None], 0, cache.end + 1, first_visible, None).to(hidden.dtype)
            return SequenceContext(AttentionPlan("tiled", bias=bias), tables, cache)

        if cache is not None and (cache.end > 0 or masked or self.compute.attention_backend == "flex"):
            # The causal kernels put the first query at the first key, and shapes change with every token.
            backend = "tiled"
        elif window_cuts and not self.training and self.compute.attention_backend in CAUSAL_ONLY_BACKENDS:
            # These kernels take no mask. They suit a run whose samples fit the window, but a request may be longer.
            backend = "tiled"
        else:
            backend = self.attention_backend(hidden.device, hidden.dtype, masked)

        if self.slopes is not None:
            self.slopes = self.slopes.to(hidden.device)
        if backend == "flex" and first_visible is None:
            first_visible = torch.zeros_like(index)
        relative_bias = None
        if self.relative is not None:
            relative_bias = self.relative()
        plan = plan_attention(backend, first_visible, self.slopes, relative_bias, self.config.attention_softcap)
        return SequenceContext(plan, tables, cache)

    def attention_backend(self, device: torch.device, dtype: torch.dtype, masked: bool) -> str:
        """Return the kernel for a pass over whole sequences. `masked` means a mask beyond the causal one."""
        masked = masked or self.config.alters_scores
        learned_bias = self.relative is not None
        dropout = self.config.attention_dropout if self.training else 0.0
        requested = self.compute.attention_backend
        if torch.jit.is_tracing():
            requested = "plain"
        return choose_backend(
            requested, device, dtype, self.config.qk_head_dim, masked, dropout, self.training, learned_bias
        )


def _document_starts(index: Tensor, segment_ids: Tensor | None, cache: KVCache | None) -> Tensor | None:
    """Return the column at which each token's document starts, [batch, seq], or None if that is always the first."""
    limits = []
    if segment_ids is not None:
        # A running maximum carries the index of a segment's first token through the segment.
        opens_segment = segment_ids != segment_ids.roll(1, 1)
        limits.append((index * opens_segment).cummax(1).values)
    padding = cache.padding_on(index.device) if cache else None
    if padding is not None:
        # A padding token sees itself, so that no row of scores is empty.
        limits.append(torch.minimum(padding.unsqueeze(1), index))
    if not limits:
        return None
    return torch.stack(torch.broadcast_tensors(*limits)).amax(0)
