"""The decoder-only language model: embedding, blocks, final norm and head. Families are settings, not classes.

A forward pass has two calls. `hidden_states` runs the blocks, and `logits`, `log_probs` or `loss` then runs the head,
so that a loss never needs all logits at once. `Outputs` is the same second half as an objective sees it.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.model import TOKEN_ROWS, ModelConfig
from megatron.cost.model import stage_layers
from megatron.kernels.dropout import dropout
from megatron.kernels.fp8 import cast_once
from megatron.kernels.linear import lookup
from megatron.model.block import Block
from megatron.model.contexts import ContextBuilder
from megatron.model.head import Head, RewardHead
from megatron.model.init import initial_tensor
from megatron.model.kv_cache import KVCache
from megatron.model.lora import EmbeddingRows, HeadRows, add_adapters, freeze_parameters
from megatron.model.moe import RoutedContext, Routing
from megatron.model.norms import Norm
from megatron.model.positions import build_position_embedding
from megatron.model.recompute import run_layers
from megatron.parallel.collectives import all_gather_uneven, leave_tensor_region
from megatron.parallel.layers import ShardedModule, ShardSpec, SplitLinear, VocabEmbedding
from megatron.parallel.mesh import Mesh
from megatron.parallel.randomness import DropoutSeeds

TensorSource = Callable[[str, ShardSpec], Tensor]
"""Gives this rank's slice of the parameter with that canonical name."""
_TIED = {"head.weight": "embed.weight", f"head{TOKEN_ROWS}": f"embed{TOKEN_ROWS}"}


class LanguageModel(nn.Module):
    """This rank's part of the model. It has no storage until `materialize` or `initialize` is called.

    Parameter names are canonical: a pipeline stage keeps its blocks' numbers, and a tied head is `embed.weight`.
    """

    def __init__(self, config: ModelConfig, compute: ComputeConfig | None = None, mesh: Mesh | None = None) -> None:
        super().__init__()
        self.config = config
        self.compute = compute or ComputeConfig()
        self.mesh = mesh or Mesh.single()
        layers = stage_layers(config, self.mesh.pipe.size)[self.mesh.pipe.rank]

        self.embed: VocabEmbedding | None = None
        self.positions: nn.Module | None = None
        if self.mesh.pipe.is_first:
            embedding_kernel = lookup if self.compute.fast_products else F.embedding
            self.embed = VocabEmbedding(config.vocab_rows, config.hidden_size, self.mesh, embedding_kernel)
            self.positions = build_position_embedding(config, self.mesh)

        self.contexts = ContextBuilder(config, self.compute, self.mesh)
        self.blocks = nn.ModuleDict({str(layer): Block(config, self.compute, layer, self.mesh) for layer in layers})

        self.final_norm: Norm | None = None
        self.head: Head | None = None
        self.score: RewardHead | None = None
        if self.mesh.pipe.is_last:
            self.final_norm = Norm(config, config.hidden_size, self.mesh.sequence_parallel)
            if config.reward_head:
                self.score = RewardHead(config, self.mesh)
            else:
                self.head = Head(config, self.compute, self.mesh)

        if config.lora_rank:
            add_adapters(self, config, self.mesh.tensor)
        if config.trainable_token_ids and self.embed is not None:
            self.embed.adapter = EmbeddingRows(config.trainable_token_ids, self.embed.shard_specs["weight"])
        if config.trainable_token_ids and self.head is not None:
            self.head.adapter = HeadRows(config.trainable_token_ids, self.head.shard_specs["weight"])
        freeze_parameters(self._declarations(), config)

    @cached_property
    def _owners(self) -> dict[str, tuple[ShardedModule, str]]:
        return {name: (module, attribute) for name, module, attribute in self._declarations()}

    def shard_specs(self) -> dict[str, ShardSpec]:
        return {name: module.shard_specs[attribute] for name, module, attribute in self._declarations()}

    def trainable_specs(self) -> dict[str, ShardSpec]:
        return {name: spec for name, spec in self.shard_specs().items() if spec.trainable}

    def canonical_parameters(self) -> dict[str, nn.Parameter]:
        """Return this rank's parameters under the names that they have in a checkpoint."""
        return {name: module.get_parameter(attribute) for name, module, attribute in self._declarations()}

    def holds_original(self, name: str, spec: ShardSpec) -> bool:
        """Return false for a replica: a later tensor rank's copy, or the last stage's copy of a tied embedding."""
        if spec.dim is None and not self.mesh.tensor.is_first:
            return False
        return not self.is_tied(name) or self.mesh.pipe.is_first

    def is_tied(self, name: str) -> bool:
        """Whether the embedding and the head share this parameter."""
        return self.config.ties_head and name in _TIED.values()

    def materialize(
        self,
        source: TensorSource,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        on_created: Callable[[nn.Parameter], None] | None = None,
        shared: Mapping[str, nn.Parameter] | None = None,
    ) -> "LanguageModel":
        """Allocate and fill the parameters one at a time, except those that are `shared` with another model.

        `on_created` lets ZeRO-3 shard each before the next exists.
        """
        created = dict(shared or {})
        for name, module, attribute in self._declarations():
            if name not in created:
                spec = module.shard_specs[attribute]
                values = source(name, spec)
                if values.shape != spec.local_shape:
                    raise ValueError(f"{name} has shape {tuple(values.shape)}, not {spec.local_shape}")
                storage_dtype = torch.float32 if spec.keeps_fp32 else dtype
                storage = torch.empty(values.shape, device=device, dtype=storage_dtype)
                created[name] = nn.Parameter(storage.copy_(values), spec.trainable)
                if on_created is not None and spec.trainable:
                    on_created(created[name])
            module.assign(attribute, created[name])
        for buffer in self.buffers():
            buffer.data = buffer.to(device)
        return self

    def initialize(
        self, seed: int, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> "LanguageModel":
        return self.materialize(self.initial_weights(seed), device, dtype)

    def initial_weights(self, seed: int) -> TensorSource:
        """Return a source of random initial weights, which are the same in every parallel layout."""

        def draw(name: str, spec: ShardSpec) -> Tensor:
            full = self.own_initial_value(name, seed)
            if full is None:
                return initial_tensor(self.config, seed, name, spec)
            return spec.slice(full)

        return draw

    def own_initial_value(self, name: str, seed: int) -> Tensor | None:
        """Return a parameter's whole initial tensor if its module draws that, and None if its role decides."""
        module, attribute = self._owners[name]
        return module.initial_value(attribute, seed)

    def compile_blocks(self, backend: str = "inductor") -> None:
        for block in self._blocks:
            block.compile_for_training(backend)

    def casting_once(self) -> AbstractContextManager[None]:
        """Return a context for passes between which no weight changes. Under FP8 they share one cast of the weights."""
        if not self.compute.fp8:
            return nullcontext()
        matrices = [module.weight for module in self.modules() if isinstance(module, SplitLinear)]
        return cast_once(matrices, bool(self.compute.compile))

    def forward(self, tokens: Tensor | Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        """Return the logits that follow each id of one sequence, or of a batch of them."""
        assert self.embed is not None
        if isinstance(tokens, str):
            raise TypeError("the model takes token ids, and not text. Give it `tokenizer.encode(text)`.")
        ids = torch.as_tensor(tokens, dtype=torch.int64, device=self.embed.weight.device)
        if ids.dim() == 1:
            return self.logits(self.hidden_states(ids.unsqueeze(0)))[0]
        return self.logits(self.hidden_states(ids))

    def hidden_states(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        segment_ids: Tensor | None = None,
        cache: KVCache | None = None,
        incoming: Tensor | None = None,
        routing: Mapping[int, Routing] | None = None,
    ) -> Tensor:
        """Return the final norm's output for [batch, seq] tokens, or the residual stream on an earlier pipeline stage.

        Whole sequences go in, and this rank's shard of them comes out. Tokens attend only within their run of equal
        `segment_ids`. `incoming` is the previous stage's output. `routing`, by layer, trains the MoE routers.
        """
        cached_tokens = cache.end if cache else 0
        index = torch.arange(tokens.shape[1], device=tokens.device).unsqueeze(0) + cached_tokens  # [1, seq]
        if positions is None:
            positions = index
            padding = cache.padding_on(tokens.device) if cache else None
            if padding is not None:  # a row's positions start after its left padding
                positions = (index - padding[:, None]).relu()
        positions = self.mesh.context.shard(positions, 1)

        hidden = incoming
        if hidden is None:
            hidden = self._embed(self.mesh.context.shard(tokens, 1), positions)

        # Blocks of one kind share their masks and RoPE tables.
        specs = dict.fromkeys(block.spec for block in self._blocks)
        contexts = {spec: self.contexts.build(spec, hidden, index, positions, segment_ids, cache) for spec in specs}
        layers = []
        for layer, block in zip(map(int, self.blocks), self._blocks, strict=True):
            context = contexts[block.spec]
            if routing and layer in routing:
                context = RoutedContext(**vars(context), routing=routing[layer])
            layers.append(partial(block, context=context))
        hidden = run_layers(layers, hidden, self.config, self.compute)

        if cache is not None:
            cache.end += tokens.shape[1]
        if self.final_norm is None:
            return hidden
        return self.final_norm(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return logits over the padded vocabulary. A reward model has one for each token: its score."""
        output_layer = self.head or self.score
        assert output_layer is not None
        return output_layer(hidden)

    def loss(
        self, hidden: Tensor, labels: Tensor, loss_weights: Tensor, z_loss: float = 0.0, final: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted sum to differentiate, and each counted token's cross-entropy, on this context rank.

        `final` promises that the sum will be differentiated once, as it is, with no factor on it.
        """
        assert self.head is not None
        labels = self.mesh.context.shard(labels, -1)
        weights = self.mesh.context.shard(loss_weights, -1)
        wanted = None
        if weights.is_cpu:  # only there does the head skip masked tokens
            wanted = weights != 0
        return self.head(hidden, labels, weights, z_loss, final, wanted)

    def log_probs(self, hidden: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return each label's differentiable log-probability, on this context rank. It may be 0 where its weight is."""
        assert self.head is not None
        labels = self.mesh.context.shard(labels, -1)
        wanted = None
        if weights is not None:
            wanted = self.mesh.context.shard(weights, -1) != 0
        return self.head(hidden, labels, wanted=wanted)

    @property
    def _blocks(self) -> list[Block]:
        return cast(list[Block], list(self.blocks.values()))

    def _declarations(self) -> list[tuple[str, ShardedModule, str]]:
        """(canonical name, module, attribute) of each parameter. A tied name comes twice if this stage has both."""
        aliases = _TIED if self.config.ties_head else {}
        declarations = []
        for path, module in self.named_modules():
            if isinstance(module, ShardedModule):
                for attribute in module.shard_specs:
                    name = f"{path}.{attribute}"
                    declarations.append((aliases.get(name, name), module, attribute))
        return declarations

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        assert self.embed is not None
        # Each tensor rank looks up the tokens in its shard of the vocabulary, so the result is a partial sum.
        hidden = leave_tensor_region(self.embed(tokens), self.mesh)
        if self.config.scale_embeddings:  # Gemma was trained with the factor rounded to the model's format
            hidden = hidden * torch.tensor(self.config.hidden_size**0.5, dtype=hidden.dtype)
        if self.positions is not None:
            hidden = hidden + self.positions(positions).to(hidden.dtype)
        if self.training and self.config.hidden_dropout:
            hidden = dropout(hidden, self.config.hidden_dropout, DropoutSeeds.draw(self.mesh).mlp_out)
        return hidden


class Outputs:
    """What an objective can ask of a forward pass. All of it is differentiable, and covers whole sequences."""

    def __init__(self, model: LanguageModel, hidden: Tensor) -> None:
        self._model = model
        self._hidden = hidden
        self._mesh = model.mesh

    def log_probs(self, labels: Tensor) -> Tensor:
        """Return each label's log-probability in fp32, [batch, seq]. The logits exist only a chunk at a time."""
        return self._gather_sequence(self._model.log_probs(self._hidden, labels))

    def weighted_log_probs(self, labels: Tensor, weights: Tensor) -> Tensor:
        """Return `log_probs(labels) * weights`. The head may skip the tokens whose weight is 0."""
        return self._gather_sequence(self._model.log_probs(self._hidden, labels, weights)) * weights

    def logits(self) -> Tensor:
        """Return [batch, seq, padded vocabulary]."""
        return self._gather_sequence(self._model.logits(self._hidden))

    def hidden_states(self) -> Tensor:
        """Return the final norm's output: [batch, seq, hidden]."""
        if not self._mesh.sequence_parallel:
            return self._gather_sequence(self._hidden)
        length = self._hidden.shape[1] * self._mesh.tensor.size
        return self._gather_sequence(all_gather_uneven(self._hidden, self._mesh.tensor, 1, length))

    def _gather_sequence(self, shard: Tensor) -> Tensor:
        """[batch, seq / cp, ...] -> [batch, seq, ...]"""
        return all_gather_uneven(shard, self._mesh.context, 1, shard.shape[1] * self._mesh.context.size)
