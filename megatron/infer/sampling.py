"""Chooses the next token from logits: greedily, or by sampling with a temperature, top-k, top-p and min-p."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SamplingParams:
    """How each token is chosen. As in GPT-NeoX, 0 turns a setting off, and the defaults give greedy decoding."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 0.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    banned_ids: tuple[int, ...] = ()

    @property
    def is_greedy(self) -> bool:
        return not (self.temperature or self.top_k or self.top_p or self.min_p)


GREEDY = SamplingParams()


def sample_tokens(logits: Tensor, params: SamplingParams, generator: torch.Generator | None = None) -> Tensor:
    """Choose one token for each row: [batch, vocab] -> [batch]. The filters apply in the order of `transformers`."""
    if params.is_greedy:
        return logits.argmax(-1)
    # In fp64 and with the maximum subtracted, so that no temperature is small enough to overflow.
    scores = (logits.double() - logits.amax(-1, keepdim=True)) / (params.temperature or 1.0)
    if 0 < params.top_k < scores.shape[-1]:
        top_scores, top_ids = scores.topk(params.top_k)
        scores = torch.full_like(scores, -math.inf).scatter(-1, top_ids, top_scores)
    probs = scores.softmax(-1)
    if 0 < params.top_p < 1:
        # Nucleus sampling: a token stays if the likelier ones together have less than `top_p`.
        sorted_probs, order = probs.sort(descending=True)
        mass_before = sorted_probs.cumsum(-1) - sorted_probs
        probs = probs.scatter(-1, order, sorted_probs * (mass_before < params.top_p))
    if params.min_p:
        probs = probs * (probs >= params.min_p * probs.amax(-1, keepdim=True))
    if generator is not None:
        probs = probs.to(generator.device)
    return torch.multinomial(probs, 1, generator=generator)[:, 0].to(logits.device)


def apply_repetition_penalty(logits: Tensor, seen_ids: Tensor, penalty: float) -> Tensor:
    """Return fp32 logits in which each row's `seen_ids`, [batch, seq], are less likely for a `penalty` above 1."""
    logits = logits.float()
    scores = logits.gather(1, seen_ids)
    penalized = torch.where(scores < 0, scores * penalty, scores / penalty)
    return logits.scatter(1, seen_ids, penalized)
