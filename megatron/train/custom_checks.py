"""Tries users' own code before training. A layer that sees later tokens would show a splendid loss, and be useless."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from megatron.config.model import ModelConfig
from megatron.config.root import RunConfig
from megatron.messages import UserError, notice
from megatron.model import LanguageModel
from megatron.model.custom import CustomBranch, CustomMixer

_ROUNDING = 1e-4  # a share of the largest influence. A convolution by FFT leaks this little
_Run = Callable[[Tensor], Tensor]


def check_custom_layers(config: RunConfig, device: torch.device) -> None:
    if not config.model.custom_code:
        return
    if any(name.startswith("__main__:") for name in config.model.custom_code):
        notice("a layer's class is in this script or notebook. To open the model elsewhere, move it to a file")
    for module in LanguageModel(config.model.one_block_of_each_kind()).modules():
        if isinstance(module, CustomBranch):
            _check(module, config.model, config.data.seq_length or 1, config.data.document_masking, device)


def _check(branch: CustomBranch, config: ModelConfig, length: int, documents: bool, device: torch.device) -> None:
    mixes, (module, twin) = isinstance(branch, CustomMixer), (_perturbed(branch).to(device) for _ in range(2))
    hidden = torch.randn(2, length, config.hidden_size, generator=torch.Generator().manual_seed(1)).to(device)
    index, second = torch.arange(length, device=device), length * 2 // 5
    starts = [(second * documents * (index >= second)).repeat(2, 1)] * mixes
    try:
        inspect.signature(module.forward).bind(hidden, *starts)
    except TypeError:
        raise UserError(f"{branch.name} needs the method `forward(self, hidden{', starts' * mixes})`.") from None

    def run(module: nn.Module, inputs: Tensor) -> Tensor:
        result = module(inputs.clone(), *starts)
        if not isinstance(result, Tensor) or result.shape != inputs.shape:
            found = tuple(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise UserError(
                f"{branch.name} must return a tensor of its input's shape {tuple(inputs.shape)}, not {found}."
            )
        return result

    with torch.no_grad():
        fresh, again, rebuilt = (run(one.eval(), hidden) for one in (module, module, twin))
    for training in (True, False):
        if seen := _leak(partial(run, module.train(training)), hidden, mixes, second * documents):
            when = "" if training else " outside training"
            raise UserError(f"{branch.name} lets a token see {seen}{when}. Its loss would mean nothing, so mend that.")
    with torch.no_grad():
        used = run(module, hidden)
    problems = {
        "changes from call to call outside training. Give dropout `training=self.training`, and keep no state.": again,
        "comes out otherwise each time that it is built. Draw its constants with torch, which Deepy seeds.": rebuilt,
        "has state that changes in training, and that a checkpoint would lose.": used,
    }
    for problem, result in problems.items():
        if (result - fresh).norm() > _ROUNDING * fresh.norm():
            raise UserError(f"{branch.name} {problem}")
    _check_weights(branch.name, module, run(module.train(), hidden))


def _perturbed(branch: CustomBranch) -> nn.Module:
    """A projection that starts at zero would hide everything before it."""
    module, generator = branch.built(seed=0).float(), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(0, 0.2 if parameter.dim() < 2 else parameter.shape[-1] ** -0.5, generator=generator)
    return module


def _leak(run: _Run, hidden: Tensor, mixes: bool, second_document: int) -> str | None:
    """Differentiates some of the first sample's outputs, and looks for inputs that must have had no part in them."""
    leaf = hidden.clone().requires_grad_()
    result = run(leaf)
    for what, watched in _watched(hidden.shape[1], mixes, second_document):
        weights = hidden[1] * watched.to(hidden.device)[:, None]
        (gradient,) = torch.autograd.grad(result[0], leaf, weights, retain_graph=True, materialize_grads=True)
        influence = gradient.norm(dim=-1).cpu()
        own, other = influence > _ROUNDING * influence.max()
        if other.any() or (own & ~watched).any():
            return "other samples" if other.any() else what
    return None


def _watched(length: int, mixes: bool, second_document: int) -> Iterator[tuple[str, Tensor]]:
    """Sets of tokens that may see only each other."""
    index = torch.arange(length)
    for last in sorted({0, 1, 2, length // 3, length // 2, length - 3, length - 2}):
        yield "later tokens", index <= last
    if not mixes:
        yield "other tokens, which only a mixer may", index % 3 == 2
    elif second_document:
        yield "earlier documents, which lie before `starts`", index >= second_document


def _check_weights(name: str, module: nn.Module, result: Tensor) -> None:
    reached, waiting, seen = set(), [result.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            reached.update([node.variable] if hasattr(node, "variable") else [])
            waiting += [earlier for earlier, _ in node.next_functions]
    if reached - set(module.parameters()):
        raise UserError(
            f"{name} uses a weight that torch does not list. Keep it in an nn.ModuleList or nn.ParameterList."
        )
    if idle := [path for path, parameter in module.named_parameters() if parameter not in reached]:
        raise UserError(f"in {name}, `{idle[0]}` gets no gradient. Use it in every pass, or remove it.")
