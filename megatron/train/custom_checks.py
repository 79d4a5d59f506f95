"""Tests a user's own layers before training.

A layer that is not causal would show a very low loss and be useless, and one with hidden state would not survive a
resume. Each layer is therefore run alone, with random weights, on two random samples. Causality is tested through
autograd: an output that has a gradient with respect to an input can see that input.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from megatron.config.schema.model import ModelConfig
from megatron.config.schema.run import RunConfig
from megatron.messages import UserError, notice
from megatron.model import LanguageModel
from megatron.model.custom import CustomBranch, CustomMixer

# Relative to the largest gradient, or to the output's norm. Rounding in an FFT convolution leaks less than this.
_TOLERANCE = 1e-4

_Forward = Callable[[Tensor], Tensor]


def check_custom_layers(config: RunConfig, device: torch.device) -> None:
    """Raise a `UserError` if one of the model's custom layers is unsafe to train."""
    if not config.model.custom_code:
        return
    if any(name.startswith("__main__:") for name in config.model.custom_code):
        notice("a layer's class is in this script or notebook. To open the model elsewhere, move it to a file")
    for module in LanguageModel(config.model.one_block_of_each_kind()).modules():
        if isinstance(module, CustomBranch):
            _check_layer(module, config.model, config.data.seq_length or 1, config.data.document_masking, device)


def _check_layer(
    branch: CustomBranch, config: ModelConfig, length: int, has_documents: bool, device: torch.device
) -> None:
    """Check one layer's signature, output shape, causality, determinism and gradients."""
    is_mixer = isinstance(branch, CustomMixer)
    module = _with_random_weights(branch).to(device)
    second_build = _with_random_weights(branch).to(device)
    hidden = torch.randn(2, length, config.hidden_size, generator=torch.Generator().manual_seed(1)).to(device)
    # Where the second document starts. Without document masking, each sample is a single one.
    second_document = 0
    if has_documents:
        second_document = length * 2 // 5
    extra_args = []
    signature = "forward(self, hidden)"
    if is_mixer:
        # [batch, seq]: the first position that each token may see.
        in_second_document = torch.arange(length, device=device) >= second_document
        extra_args.append(torch.where(in_second_document, second_document, 0).repeat(2, 1))
        signature = "forward(self, hidden, starts)"
    try:
        inspect.signature(module.forward).bind(hidden, *extra_args)
    except TypeError:
        raise UserError(f"{branch.name} needs the method `{signature}`.") from None

    def run(module: nn.Module, inputs: Tensor) -> Tensor:
        result = module(inputs.clone(), *extra_args)
        if not isinstance(result, Tensor):
            found = f"a {type(result).__name__}"
        elif result.shape != inputs.shape:
            found = str(tuple(result.shape))
        else:
            return result
        raise UserError(f"{branch.name} must return a tensor of its input's shape {tuple(inputs.shape)}, not {found}.")

    with torch.no_grad():
        fresh = run(module.eval(), hidden)
        again = run(module.eval(), hidden)
        rebuilt = run(second_build.eval(), hidden)
    for training in (True, False):
        leak = _find_leak(partial(run, module.train(training)), hidden, is_mixer, second_document)
        if leak:
            when = "" if training else " outside training"
            raise UserError(f"{branch.name} lets a token see {leak}{when}. Its loss would mean nothing, so fix that.")
    with torch.no_grad():
        used = run(module, hidden)
    # Each of these outputs must equal `fresh`.
    problems = {
        "changes from call to call outside training. Give dropout `training=self.training`, and keep no state.": again,
        "comes out otherwise each time that it is built. Draw its constants with torch, which Deepy seeds.": rebuilt,
        "has state that changes in training, and that a checkpoint would lose.": used,
    }
    for problem, result in problems.items():
        if (result - fresh).norm() > _TOLERANCE * fresh.norm():
            raise UserError(f"{branch.name} {problem}")
    _check_gradients(branch.name, module, run(module.train(), hidden))


def _with_random_weights(branch: CustomBranch) -> nn.Module:
    """Build the layer with random weights, because a zero-initialised projection would hide everything before it."""
    module = branch.build_module(seed=0).float()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            std = 0.2 if parameter.dim() < 2 else parameter.shape[-1] ** -0.5
            parameter.normal_(0, std, generator=generator)
    return module


def _find_leak(run: _Forward, hidden: Tensor, is_mixer: bool, second_document: int) -> str | None:
    """Return a description of what a token sees and must not, or None.

    This backpropagates from some of the first sample's outputs, and looks for a gradient on inputs that must have none.
    """
    leaf = hidden.clone().requires_grad_()
    result = run(leaf)
    for what, visible in _visibility_masks(hidden.shape[1], is_mixer, second_document):
        grad_output = hidden[1] * visible.to(hidden.device)[:, None]  # [seq, hidden]: random, and 0 outside the mask
        (gradient,) = torch.autograd.grad(result[0], leaf, grad_output, retain_graph=True, materialize_grads=True)
        influence = gradient.norm(dim=-1).cpu()  # [2, seq, hidden] -> [2, seq]
        own_sample, other_sample = influence > _TOLERANCE * influence.max()
        if other_sample.any():
            return "other samples"
        if (own_sample & ~visible).any():
            return what
    return None


def _visibility_masks(length: int, is_mixer: bool, second_document: int) -> Iterator[tuple[str, Tensor]]:
    """Yield [seq] masks of tokens that may see only each other, each with a description of the tokens outside it."""
    index = torch.arange(length)
    for last in sorted({0, 1, 2, length // 3, length // 2, length - 3, length - 2}):
        yield "later tokens", index <= last
    if not is_mixer:
        yield "other tokens, which only a mixer may", index % 3 == 2
    elif second_document:
        yield "earlier documents, which lie before `starts`", index >= second_document


def _check_gradients(name: str, module: nn.Module, result: Tensor) -> None:
    """Walk the autograd graph. Its leaves must be exactly the module's registered parameters."""
    reached = set()
    seen = set()
    stack = [result.grad_fn]
    while stack:
        node = stack.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):  # AccumulateGrad, the node of a leaf
            reached.add(node.variable)
        stack += [parent for parent, _ in node.next_functions]

    if reached - set(module.parameters()):
        raise UserError(
            f"{name} uses a weight that torch does not list. Keep it in an nn.ModuleList or nn.ParameterList."
        )
    unused = [path for path, parameter in module.named_parameters() if parameter not in reached]
    if unused:
        raise UserError(f"in {name}, `{unused[0]}` gets no gradient. Use it in every pass, or remove it.")
