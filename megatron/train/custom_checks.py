"""Tries users' own layers before training. One that sees later tokens would show a splendid loss, and be useless."""

import torch
from torch import Tensor

from megatron.config.model import ModelConfig
from megatron.messages import UserError
from megatron.model import LanguageModel
from megatron.model.custom import CustomBranch, CustomMixer

_TOKENS, _SECOND_DOCUMENT, _WATCHED = 32, 13, (14, 22)
_ROUNDING = 1e-4  # a share of the largest influence. A convolution by FFT leaks this little


def check_custom_layers(config: ModelConfig, device: torch.device) -> None:
    if config.custom_code:
        for module in LanguageModel(config.one_block_of_each_kind()).modules():
            if isinstance(module, CustomBranch):
                _check(module, config, device)


def _check(branch: CustomBranch, config: ModelConfig, device: torch.device) -> None:
    generator, mixes = torch.Generator().manual_seed(0), isinstance(branch, CustomMixer)
    module, length = branch.built(seed=0).float(), min(_TOKENS, config.max_position_embeddings)
    with torch.no_grad():
        for parameter in module.parameters():  # a projection that starts at zero would hide everything before it
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.02)
    hidden = torch.randn(2, length, config.hidden_size, generator=generator).to(device).requires_grad_()
    index = torch.arange(length, device=device)
    starts = (_SECOND_DOCUMENT * (index >= _SECOND_DOCUMENT)).repeat(2, 1)
    result = module.to(device)(hidden, starts) if mixes else module.to(device)(hidden)
    if not isinstance(result, Tensor) or result.shape != hidden.shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise UserError(f"{branch.name} must return a tensor of its input's shape {tuple(hidden.shape)}, not {found}.")
    for token in (min(token, max(length - 2, 0)) for token in _WATCHED):
        (gradient,) = torch.autograd.grad(result[0, token], hidden, hidden[1, token].detach(), retain_graph=True)
        influence = gradient.norm(dim=-1)
        own, other = influence > _ROUNDING * influence.max()
        seen = {"other samples": other, "later tokens": own & (index > token)}
        if mixes:
            seen["earlier documents, which lie before `starts`"] = own & (index < starts[0, token])
        else:
            seen["other tokens, which only a mixer may"] = own & (index < token)
        if problem := next((what for what, tokens in seen.items() if tokens.any()), None):
            raise UserError(f"{branch.name} lets a token see {problem}. Its loss would mean nothing, so mend that.")
    result.sum().backward()
    if idle := [path for path, parameter in module.named_parameters() if parameter.grad is None]:
        raise UserError(f"in {branch.name}, `{idle[0]}` gets no gradient. Use it in every pass, or remove it.")
