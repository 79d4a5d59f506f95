"""Works out, once for each kind of block, what it must know of a pass's sequences: masks, positions and the kernel."""

import torch
from torch import Tensor, nn

from megatron.config.compute import ComputeConfig
from megatron.config.layers import ATTENTION, LayerSpec
from megatron.config.model import ModelConfig
from megatron.kernels.attention import choose_backend, plan_attention
from megatron.model.branch import SequenceContext
from megatron.model.kv_cache import KVCache
from megatron.model.positions import Rotary, alibi_slopes
from megatron.parallel.mesh import Mesh


class Contexts(nn.Module):
    def __init__(self, config: ModelConfig, compute: ComputeConfig, mesh: Mesh) -> None:
        super().__init__()
        self.config, self.compute = config, compute
        self.rotary = Rotary(config) if config.rotary_width else None
        self.slopes = None
        if config.pos_emb == "alibi":
            self.slopes = mesh.context.share(mesh.tensor.share(alibi_slopes(config.num_attention_heads), 0), 0)

    def of(
        self,
        spec: LayerSpec,
        hidden: Tensor,
        index: Tensor,
        positions: Tensor,
        segment_ids: Tensor | None,
        cache: KVCache | None,
    ) -> SequenceContext:
        first_visible = _first_visible(index, segment_ids, spec.window, cache)
        if spec.mixer != ATTENTION:
            starts = torch.zeros_like(index) if first_visible is None else first_visible
            return SequenceContext(cache=cache, starts=starts.expand(len(hidden), -1))
        masks = first_visible is not None or self.slopes is not None or self.compute.attention_backend == "flex"
        if cache is not None and (cache.length > 0 or masks):
            # The causal kernels put the first query at the first key, and shapes change with every token.
            backend = "tiled"
        else:
            backend = self.attention_backend(hidden.device, hidden.dtype, masked=first_visible is not None)
        if self.slopes is not None:
            self.slopes = self.slopes.to(hidden.device)
        plan = plan_attention(backend, index.shape[1], first_visible, self.slopes)
        return SequenceContext(plan, self.rotary.tables(positions) if self.rotary else None, cache)

    def attention_backend(self, device: torch.device, dtype: torch.dtype, masked: bool) -> str:
        masked = masked or self.slopes is not None
        dropped = self.config.attention_dropout if self.training else 0.0
        requested = "plain" if torch.jit.is_tracing() else self.compute.attention_backend
        return choose_backend(requested, device, dtype, self.config.head_width, masked, dropped, self.training)


def _first_visible(
    index: Tensor, segment_ids: Tensor | None, window: int | None, cache: KVCache | None
) -> Tensor | None:
    """The earliest key that each query may see, or None where that is always the first."""
    limits = []
    if segment_ids is not None:
        opens_segment = segment_ids != segment_ids.roll(1, 1)
        limits.append((index * opens_segment).cummax(1).values)
    if window is not None and window < index.shape[1] + (cache.length if cache else 0):
        limits.append((index - window + 1).clamp(min=0))
    if cache is not None and cache.padding is not None:
        # A padding token sees itself, so that no row of scores is empty.
        limits.append(torch.minimum(cache.padding.unsqueeze(1), index))
    return torch.stack(torch.broadcast_tensors(*limits)).amax(0) if limits else None
