"""A user's plain torch module in one of a block's slots."""

import threading
from collections import Counter

import torch
from torch import Tensor, nn

from megatron.config.custom import constructor
from megatron.config.schema.model import ModelConfig
from megatron.messages import UserError
from megatron.model.branch import Branch, FeedForward, Mixer, SequenceContext
from megatron.parallel.layers import Role, ShardSpec
from megatron.parallel.randomness import derive_seed

_GLOBAL_GENERATOR = threading.Lock()  # initial weights are drawn in threads, and a user's module takes no generator


class CustomBranch(Branch):
    """The module's parameters become declared ones, under `module.`, and start as its own `__init__` sets them."""

    options_key: str

    def __init__(self, name: str, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.name = name
        self.layer = layer
        options = getattr(config, self.options_key)
        self._construct = constructor(name, {"config": config, "layer": layer}, options, self.options_key)
        self._drawn: dict[tuple[str, int], Tensor] = {}
        # Not the run's seed: a buffer is never stored, so it must come out the same wherever the model is loaded.
        self.module = self.build_module(seed=0)
        _validate_storable(name, self.module)
        for path, parameter in list(self.module.named_parameters("module")):
            owner = self.get_submodule(path.rpartition(".")[0])
            self.declare(path, ShardSpec(tuple(parameter.shape), _role(owner, parameter)))

    def build_module(self, seed: int) -> nn.Module:
        """Construct the user's module, with initial weights that follow `seed` and the layer."""
        with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, self.options_key, self.layer))
            module = self._construct()
        if not isinstance(module, nn.Module):
            raise UserError(f"{self.name} must be a torch.nn.Module, and gave a {type(module).__name__}.")
        return module

    def initial_value(self, attribute: str, seed: int) -> Tensor:
        """One build of the module gives all its initial values. The others are kept until they are asked for."""
        value = self._drawn.pop((attribute, seed), None)
        if value is None:
            drawn = {(path, seed): value.detach() for path, value in self.build_module(seed).named_parameters("module")}
            value = drawn.pop((attribute, seed))
            self._drawn = drawn
        return value.float()


class CustomMixer(CustomBranch, Mixer):
    """Calls `module(hidden, starts)`, on whole sequences also in generation."""

    options_key = "mixer_options"

    def forward(
        self, hidden: Tensor, context: SequenceContext, dropout_seed: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        new_tokens = hidden.shape[1]
        starts = context.starts
        assert starts is not None
        if context.cache is not None:  # the module keeps no state, so it is given all of its inputs so far
            # The cache may move its rows, so it keeps each token's position in its document in place of `starts`.
            index = torch.arange(context.cache.end + new_tokens, device=starts.device)
            positions = index[-new_tokens:] - starts
            inputs, positions = context.cache.extend(self.layer, hidden[:, None], positions[:, None, :, None])
            hidden = inputs[:, 0]
            starts = index - positions[:, 0, :, 0]
        mixer = self.module if self.training else self._by_document
        output = mixer(hidden, starts)[:, -new_tokens:]
        if onto is None:
            return output
        return onto + output

    def _by_document(self, hidden: Tensor, starts: Tensor) -> Tensor:
        """Run the module on each document alone.

        A module that trains without document masking may ignore `starts`, and must still not see padding.
        """
        if not starts.any():
            return self.module(hidden, starts)
        rows = []
        for row, row_starts in zip(hidden, starts, strict=True):
            _, lengths = row_starts.unique_consecutive(return_counts=True)
            documents = row[None].split(lengths.tolist(), 1)  # each [1, length, hidden]
            outputs = [self.module(document, row_starts.new_zeros(document.shape[:2])) for document in documents]
            rows.append(torch.cat(outputs, 1))
        return torch.cat(rows)


class CustomFeedForward(CustomBranch, FeedForward):
    """Calls `module(hidden)`."""

    options_key = "mlp_options"

    def forward(self, hidden: Tensor, context: SequenceContext, onto: Tensor | None = None) -> Tensor:
        if onto is None:
            return self.module(hidden)
        return onto + self.module(hidden)


def _role(owner: nn.Module, parameter: Tensor) -> Role:
    if parameter.dim() < 2:
        return "bias"
    if isinstance(owner, nn.Linear):
        return "input_projection"
    return "other"


def _validate_storable(name: str, module: nn.Module) -> None:
    """Refuse a module that would not come back the same from a checkpoint."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    uses = Counter(parameters.values())
    constant = "Only a constant can stay, as a buffer with `persistent=False`."
    problems = {
        f"is state that a checkpoint would lose. {constant}": sorted(module.state_dict().keys() - parameters.keys()),
        f"is frozen. {constant}": [path for path, value in parameters.items() if not value.requires_grad],
        "has a second name. Keep one.": [path for path, value in parameters.items() if uses[value] > 1],
    }
    for problem, paths in problems.items():
        if paths:
            raise UserError(f"in {name}, `{paths[0]}` {problem}")
