"""Continues prompts, a batch at a time."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from megatron.config.schema.layers import ATTENTION
from megatron.messages import UserError
from megatron.model import KVCache, LanguageModel


@torch.inference_mode()
def generate_tokens(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    eod_id: int,
    vocab_size: int,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 0.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    banned_ids: Sequence[int] = (),
    generator: torch.Generator | None = None,
    recompute: bool = False,
    should_stop: Callable[[list[int]], bool] | None = None,
    cache: KVCache | None = None,
) -> list[list[int]]:
    """Each prompt's new tokens, all below `vocab_size` and none of `banned_ids`.

    A row ends before `eod_id`, at `max_new_tokens`, where it fills the model's context, or once `should_stop` says
    so of its new tokens. With `recompute`, nothing is cached from one token to the next. A `cache` holds the start
    of a lone prompt.
    """
    context = model.config.max_position_embeddings
    if not all(0 < len(prompt) <= context for prompt in prompts):
        raise ValueError(f"a prompt must have 1 to {context} tokens")
    validate_token_ids(model, prompts)
    vocab_size = min(vocab_size, model.config.vocab_rows)
    budgets = [min(max_new_tokens, context - len(prompt)) for prompt in prompts]
    results: list[list[int]] = [[] for _ in prompts]
    running = {row for row, budget in enumerate(budgets) if budget > 0}
    if not running:
        return results
    device, longest = next(model.parameters()).device, max(map(len, prompts))
    tokens = torch.tensor([[eod_id] * (longest - len(prompt)) + list(prompt) for prompt in prompts], device=device)
    padding = torch.tensor([longest - len(prompt) for prompt in prompts], device=device)
    banned = sorted({token for token in banned_ids if token < vocab_size})
    if len(banned) == vocab_size:
        raise UserError("the model's generation config bans every token. Take `suppress_tokens` out of it.")
    while running:
        # A row that has just outgrown `longrope_threshold` turns its earlier tokens anew.
        stale = any(
            len(prompt) + tokens.shape[1] - longest - 1 == model.config.longrope_threshold for prompt in prompts
        )
        if cache is None:
            cache = KVCache(longest + max(budgets), padding if padding.any() else None)
        elif recompute or stale:
            cache.length, cache.states = 0, {}
        logits = model.logits(_last_hidden_states(model, tokens, padding, cache))[:, 0, :vocab_size]
        validate_logits(logits)
        if repetition_penalty != 1:
            logits = _penalise_repeats(logits, tokens, padding, repetition_penalty)
        if banned:
            logits[:, banned] = -math.inf
        chosen = sample_tokens(logits, temperature, top_k, top_p, generator, min_p)
        tokens = torch.cat([tokens, chosen[:, None]], 1)
        for row, token in enumerate(chosen.tolist()):
            if row in running and token != eod_id:
                results[row].append(token)
                if not (should_stop and should_stop(results[row])) and len(results[row]) < budgets[row]:
                    continue
            running.discard(row)
    return results


def _last_hidden_states(model: LanguageModel, tokens: Tensor, padding: Tensor, cache: KVCache) -> Tensor:
    """[rows, 1, hidden size], once the tokens that the cache lacks have gone through the model."""
    config, positions = (
        model.config,
        torch.arange(cache.length, tokens.shape[1], device=tokens.device) - padding[:, None],
    )
    # Rows that have ended ride along, and must not run off a table of learned positions.
    real, positions = positions >= 0, positions.clamp(0, config.max_position_embeddings - 1)
    if (
        cache.length
        or cache.padding is None
        or config.longrope_threshold
        or any(s.mixer != ATTENTION for s in config.layers)
    ):
        return model.hidden_states(tokens[:, cache.length :], positions, cache=cache)[:, -1:]
    # Prompts go in end to end, which spares the model their padding.
    rows = real.nonzero()[:, 0]
    hidden = model.hidden_states(tokens[real][None], positions[real][None], rows[None], joined := KVCache(len(rows)))
    cache.take_rows(joined, real)
    return hidden[0, real.sum(1).cumsum(0) - 1, None]


def _penalise_repeats(logits: Tensor, tokens: Tensor, padding: Tensor, penalty: float) -> Tensor:
    real = torch.arange(tokens.shape[1], device=tokens.device) >= padding[:, None]
    # A row's last token stands in for its padding.
    seen, logits = tokens.where(real, tokens[:, -1:]), logits.float()
    scores = logits.gather(1, seen)
    return logits.scatter(1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))


def sample_tokens(
    logits: Tensor, temperature: float, top_k: int, top_p: float, generator: torch.Generator | None, min_p: float = 0.0
) -> Tensor:
    """One token for each row of [batch, vocabulary]. With all four settings at 0 it is the likeliest."""
    if not (temperature or top_k or top_p or min_p):
        return logits.argmax(-1)
    # In fp64 and from the maximum down, so that no temperature is small enough to overflow.
    scores = (logits.double() - logits.amax(-1, keepdim=True)) / (temperature or 1.0)
    if 0 < top_k < scores.shape[-1]:
        best, tokens = scores.topk(top_k)
        scores = torch.full_like(scores, -math.inf).scatter(-1, tokens, best)
    weights = scores.softmax(-1)
    if 0 < top_p < 1:
        ranked, order = weights.sort(descending=True)
        likelier = ranked.cumsum(-1) - ranked
        weights = weights.scatter(-1, order, ranked * (likelier < top_p))
    if min_p:
        weights = weights * (weights >= min_p * weights.amax(-1, keepdim=True))
    weights = weights if generator is None else weights.to(generator.device)
    return torch.multinomial(weights, 1, generator=generator)[:, 0].to(logits.device)


def validate_token_ids(model: LanguageModel, texts: Iterable[Sequence[int]]) -> None:
    """A model's tokenizer may have control tokens that its embedding lacks."""
    rows = model.config.vocab_rows
    if (largest := max((max(text, default=0) for text in texts), default=0)) >= rows:
        raise UserError(
            f"a text spells the control token {largest}, and the model has ids 0 to {rows - 1}. Take that token out."
        )


def validate_logits(logits: Tensor) -> None:
    if logits.numel() and not torch.stack(logits.aminmax()).isfinite().all():
        raise UserError(
            "the model's logits are not finite. If it runs in fp16, add --set precision=bf16 or fp32. "
            "Otherwise its weights are damaged: try an earlier step."
        )
