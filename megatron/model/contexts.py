"""Works out, once for each kind of block, what it must know of a pass's sequences: masks, positions and the kernel."""

import torch
from torch import Tensor, nn

from megatron.config.compute import ComputeConfig
from megatron.config.layers import ATTENTION, LayerSpec
from megatron.config.model import ModelConfig
from megatron.kernels.attention import FUSED_BACKENDS, AttentionPlan, choose_backend, plan_attention
from megatron.kernels.masks import score_bias
from megatron.model.branch import SequenceContext
from megatron.model.kv_cache import KVCache
from megatron.model.positions import RelativePositions, Rotary, alibi_slopes
from megatron.parallel.mesh import Mesh


class Contexts(nn.Module):
    def __init__(self, config: ModelConfig, compute: ComputeConfig, mesh: Mesh) -> None:
        super().__init__()
        self.config, self.compute = config, compute
        self.rotary = Rotary(config) if config.rotary_dim else None
        self.sliding_rotary = Rotary(config, sliding=True) if config.sliding_rotary_emb_base else None
        self.relative = RelativePositions(config, mesh) if config.relative_position_weights else None
        self.slopes = None
        if config.pos_emb == "alibi":
            self.slopes = mesh.context.shard(mesh.tensor.shard(alibi_slopes(config.num_attention_heads), 0), 0)

    def of(
        self,
        spec: LayerSpec,
        hidden: Tensor,
        index: Tensor,
        positions: Tensor,
        segment_ids: Tensor | None,
        cache: KVCache | None,
    ) -> SequenceContext:
        starts = _document_starts(index, segment_ids, cache)
        if spec.mixer != ATTENTION:
            by_row = (torch.zeros_like(index) if starts is None else starts).expand(len(hidden), -1)
            return SequenceContext(cache=cache, starts=by_row, restarts=starts is not None)
        first_visible, places = starts, index if starts is None else index - starts
        rotary = {"usual": self.rotary, "sliding": self.sliding_rotary, "none": None}[spec.rotary]
        tables = rotary.tables(positions, places) if rotary else None
        lone_row = hidden.is_cpu and len(hidden) == 1 and cache is None
        if segment_ids is not None and self.compute.attention_backend == "flash" and lone_row:
            # Samples laid end to end, for a run that chose this kernel because they need no mask.
            pieces = segment_ids.unique_consecutive(return_counts=True)[1].tolist()
            return SequenceContext(AttentionPlan("flash", pieces=pieces), tables)
        window_cuts = False
        if spec.window is not None and spec.window < index.shape[1] + (cache.length if cache else 0):
            window_cuts = True
            passed = ((places // spec.window_step + 1) * spec.window_step - spec.window).clamp(min=0)
            first_visible = passed if starts is None else starts + passed
        masked = first_visible is not None or self.config.alters_scores
        if cache is not None and index.shape[1] == 1 and hidden.is_cpu and not self.config.alters_scores:
            bias = score_bias(hidden[:, None], 0, cache.length + 1, first_visible, None).to(hidden.dtype)
            return SequenceContext(AttentionPlan("tiled", bias=bias), tables, cache)
        if cache is not None and (cache.length > 0 or masked or self.compute.attention_backend == "flex"):
            # The causal kernels put the first query at the first key, and shapes change with every token.
            backend = "tiled"
        elif window_cuts and not self.training and self.compute.attention_backend in FUSED_BACKENDS:
            # These kernels take no mask. They suit a run whose samples fit the window, but a request may be longer.
            backend = "tiled"
        else:
            backend = self.attention_backend(hidden.device, hidden.dtype, masked)
        if self.slopes is not None:
            self.slopes = self.slopes.to(hidden.device)
        if backend == "flex" and first_visible is None:
            first_visible = torch.zeros_like(index)
        by_distance = None if self.relative is None else self.relative()
        plan = plan_attention(backend, first_visible, self.slopes, by_distance, self.config.attention_softcap)
        return SequenceContext(plan, tables, cache)

    def attention_backend(self, device: torch.device, dtype: torch.dtype, masked: bool) -> str:
        masked, learned = masked or self.config.alters_scores, self.relative is not None
        dropped = self.config.attention_dropout if self.training else 0.0
        requested = "plain" if torch.jit.is_tracing() else self.compute.attention_backend
        return choose_backend(
            requested, device, dtype, self.config.qk_head_dim, masked, dropped, self.training, learned
        )


def _document_starts(index: Tensor, segment_ids: Tensor | None, cache: KVCache | None) -> Tensor | None:
    """Where each token's document starts, or None where that is always at the first token."""
    limits = []
    if segment_ids is not None:
        opens_segment = segment_ids != segment_ids.roll(1, 1)
        limits.append((index * opens_segment).cummax(1).values)
    if cache is not None and cache.padding is not None:
        # A padding token sees itself, so that no row of scores is empty.
        limits.append(torch.minimum(cache.padding.unsqueeze(1), index))
    return torch.stack(torch.broadcast_tensors(*limits)).amax(0) if limits else None
