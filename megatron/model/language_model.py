"""The one model. Families are settings, not classes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.compute import ComputeConfig
from megatron.config.cost import stage_layers
from megatron.config.layers import ATTENTION, LayerSpec
from megatron.config.model import ModelConfig
from megatron.kernels.attention import choose_backend, plan_attention
from megatron.kernels.dropout import dropout
from megatron.kernels.fp8 import cast_once
from megatron.kernels.linear import lookup
from megatron.model.block import Block
from megatron.model.branch import SequenceContext
from megatron.model.head import Head
from megatron.model.init import initial_tensor
from megatron.model.kv_cache import KVCache
from megatron.model.norms import Norm
from megatron.model.positions import LearnedPositions, Rotary, alibi_slopes
from megatron.model.recompute import run_layers
from megatron.parallel.collectives import leave_tensor_region
from megatron.parallel.layers import ColumnLinear, RowLinear, VocabEmbedding
from megatron.parallel.mesh import Mesh
from megatron.parallel.randomness import DropoutSeeds
from megatron.parallel.shard import ShardedModule, ShardSpec

TensorSource = Callable[[str, ShardSpec], Tensor]
"""Gives this rank's slice of the parameter with that canonical name."""


class LanguageModel(nn.Module):
    """This rank's part of the model. It has no storage until `materialize` or `initialize` is called.

    Parameter names are canonical: a pipeline stage keeps its blocks' numbers, and a tied head is `embed.weight`.
    """

    def __init__(self, config: ModelConfig, compute: ComputeConfig | None = None, mesh: Mesh | None = None) -> None:
        super().__init__()
        self.config, self.compute, self.mesh = config, compute or ComputeConfig(), mesh or Mesh.single()
        first, last = self.mesh.pipe.is_first, self.mesh.pipe.is_last
        layers = stage_layers(config, self.mesh.pipe.size)[self.mesh.pipe.rank]
        rows_of = lookup if self.compute.fast_products else F.embedding
        self.embed = VocabEmbedding(config.vocab_rows, config.hidden_size, self.mesh, rows_of) if first else None
        self.positions = LearnedPositions(config, self.mesh) if first and config.pos_emb == "learned" else None
        self.blocks = nn.ModuleDict({str(layer): Block(config, self.compute, layer, self.mesh) for layer in layers})
        self.final_norm = Norm(config, config.hidden_size, self.mesh.sequence_parallel) if last else None
        self.head = Head(config, self.compute, self.mesh) if last else None
        self.rotary = Rotary(config) if config.rotary_width else None
        self.slopes = None
        if config.pos_emb == "alibi":
            self.slopes = self.mesh.context.share(
                self.mesh.tensor.share(alibi_slopes(config.num_attention_heads), 0), 0
            )

    @cached_property
    def _owners(self) -> dict[str, tuple[ShardedModule, str]]:
        return {name: (module, attribute) for name, module, attribute in self._declarations()}

    def shard_specs(self) -> dict[str, ShardSpec]:
        return {name: module.shard_specs[attribute] for name, module, attribute in self._declarations()}

    def canonical_parameters(self) -> dict[str, nn.Parameter]:
        return {name: module.get_parameter(attribute) for name, module, attribute in self._declarations()}

    def holds_original(self, name: str, spec: ShardSpec) -> bool:
        """False for the copies that other tensor ranks hold, and for the last stage's copy of a tied embedding."""
        mesh = self.mesh
        return (spec.dim is not None or mesh.tensor.is_first) and (name != "embed.weight" or mesh.pipe.is_first)

    def materialize(
        self,
        source: TensorSource,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        on_created: Callable[[nn.Parameter], None] | None = None,
    ) -> "LanguageModel":
        """Fill the parameters one at a time. `on_created` lets ZeRO-3 shard each before the next exists."""
        created: dict[str, nn.Parameter] = {}
        for name, module, attribute in self._declarations():
            if name not in created:
                spec = module.shard_specs[attribute]
                values = source(name, spec)
                if values.shape != spec.local_shape:
                    raise ValueError(f"{name} has shape {tuple(values.shape)}, not {spec.local_shape}")
                created[name] = nn.Parameter(torch.empty(values.shape, device=device, dtype=dtype).copy_(values))
                if on_created is not None:
                    on_created(created[name])
            module.assign(attribute, created[name])
        for buffer in self.buffers():  # only users' own modules have any
            buffer.data = buffer.to(device)
        return self

    def initialize(
        self, seed: int, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> "LanguageModel":
        return self.materialize(self.initial_weights(seed), device, dtype)

    def initial_weights(self, seed: int) -> TensorSource:
        def draw(name: str, spec: ShardSpec) -> Tensor:
            own = self.own_initial_value(name, seed)
            return initial_tensor(self.config, seed, name, spec) if own is None else spec.slice(own)

        return draw

    def own_initial_value(self, name: str, seed: int) -> Tensor | None:
        """The whole tensor, where its module rather than its role decides how it starts."""
        module, attribute = self._owners[name]
        return module.initial_value(attribute, seed)

    def compile_blocks(self, backend: str = "inductor") -> None:
        for block in self._blocks:
            block.compile_for_training(backend)

    def casting_once(self) -> AbstractContextManager[None]:
        """Around passes between which no weight changes. Under FP8 they then share one cast of the weights."""
        if not self.compute.fp8:
            return nullcontext()
        matrices = [module.weight for module in self.modules() if isinstance(module, ColumnLinear | RowLinear)]
        return cast_once(matrices, bool(self.compute.compile))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.logits(self.hidden_states(tokens))

    def hidden_states(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        segment_ids: Tensor | None = None,
        cache: KVCache | None = None,
        incoming: Tensor | None = None,
    ) -> Tensor:
        """The final norm's output for [batch, sequence] tokens, or the residual stream on an earlier pipeline stage.

        Whole sequences go in, and this rank's share of them comes out. Tokens attend only within their run of equal
        `segment_ids`. `incoming` is the previous stage's output.
        """
        index = torch.arange(tokens.shape[1], device=tokens.device).unsqueeze(0) + (cache.length if cache else 0)
        if positions is None:
            positions = index if cache is None or cache.padding is None else (index - cache.padding[:, None]).relu()
        positions = self.mesh.context.share(positions, 1)
        hidden = self._embed(self.mesh.context.share(tokens, 1), positions) if incoming is None else incoming
        specs = dict.fromkeys(block.spec for block in self._blocks)
        contexts = {spec: self._context(spec, hidden, index, positions, segment_ids, cache) for spec in specs}
        layers = [partial(block, context=contexts[block.spec]) for block in self._blocks]
        hidden = run_layers(layers, hidden, self.config, self.compute)
        if cache is not None:
            cache.length += tokens.shape[1]
        return hidden if self.final_norm is None else self.final_norm(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the padded vocabulary."""
        assert self.head is not None
        return self.head(hidden)

    def loss(
        self, hidden: Tensor, labels: Tensor, loss_weights: Tensor, z_loss: float = 0.0, final: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum to differentiate, and each token's cross-entropy, over this context rank's tokens.

        `final` promises that the sum will be differentiated once, as it is, with no factor on it.
        """
        assert self.head is not None
        share = self.mesh.context.share
        return self.head(hidden, share(labels, -1), share(loss_weights, -1), z_loss, final)

    def log_probs(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Each label's differentiable log-probability, over this context rank's tokens."""
        assert self.head is not None
        return self.head(hidden, self.mesh.context.share(labels, -1))

    def attention_backend(self, device: torch.device, dtype: torch.dtype, masked: bool) -> str:
        masked = masked or self.slopes is not None
        dropped = self.config.attention_dropout if self.training else 0.0
        requested = "plain" if torch.jit.is_tracing() else self.compute.attention_backend
        return choose_backend(requested, device, dtype, self.config.head_width, masked, dropped, self.training)

    @property
    def _blocks(self) -> list[Block]:
        return cast(list[Block], list(self.blocks.values()))

    def _declarations(self) -> list[tuple[str, ShardedModule, str]]:
        aliases = {} if self.config.no_weight_tying else {"head.weight": "embed.weight"}
        return [
            (aliases.get(f"{path}.{attribute}", f"{path}.{attribute}"), module, attribute)
            for path, module in self.named_modules()
            if isinstance(module, ShardedModule)
            for attribute in module.shard_specs
        ]

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        assert self.embed is not None
        hidden = leave_tensor_region(self.embed(tokens), self.mesh)
        if self.positions is not None:
            hidden = hidden + self.positions(positions)
        if self.training and self.config.hidden_dropout:
            hidden = dropout(hidden, self.config.hidden_dropout, DropoutSeeds.draw(self.mesh).fed)
        return hidden

    def _context(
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
