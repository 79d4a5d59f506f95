"""Autoregressive generation: token ids in, token ids out.

`BatchGenerator` queues requests, and gives each a slot of its KV cache as one becomes free (continuous batching).
`generate_tokens` runs one batch of prompts through it to the end. `sample_tokens` chooses each token, greedily or with
a temperature, top-k, top-p and min-p.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatron.config.schema.layers import ATTENTION
from megatron.messages import UserError
from megatron.model import KVCache, LanguageModel

StopCondition = Callable[[list[int]], bool]
"""Called with a request's output after each new token. Returning true ends the request."""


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


@dataclass(eq=False)
class Request:
    """A prompt, and the tokens generated for it so far."""

    prompt: list[int]
    max_new_tokens: int
    should_stop: StopCondition | None = None
    output: list[int] = field(default_factory=list)
    """Without the end-of-document token."""


def generate_tokens(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    eod_id: int,
    vocab_size: int,
    sampling: SamplingParams = GREEDY,
    generator: torch.Generator | None = None,
    recompute: bool = False,
    should_stop: StopCondition | None = None,
    cache: KVCache | None = None,
) -> list[list[int]]:
    """Continue the prompts as one batch, and return each one's new tokens. `BatchGenerator` explains the arguments."""
    if not prompts:
        return []
    if cache is None:
        # Enough for the shortest prompt's new tokens after the longest prompt, so that the rows never have to move.
        lengths = [len(prompt) for prompt in prompts]
        num_steps = min(max_new_tokens, model.config.max_position_embeddings - min(lengths))
        cache = KVCache(len(prompts), max(lengths) + max(num_steps, 0))
    batch = BatchGenerator(
        model, cache, eod_id=eod_id, vocab_size=vocab_size, sampling=sampling, generator=generator, recompute=recompute
    )
    requests = [batch.add_request(prompt, max_new_tokens, should_stop) for prompt in prompts]
    if any(request.max_new_tokens > 0 for request in requests):
        while batch.has_unfinished_requests:
            batch.step()
    return [request.output for request in requests]


class BatchGenerator:
    """Generates for as many requests at a time as `cache` has slots, and takes new requests between any two steps.

    A cache of one slot may already hold the start of the first prompt, which is then not computed again. Only ids below
    `vocab_size` are generated. With `recompute`, each step runs the model over whole sequences, and so reads nothing
    that an earlier step has cached.
    """

    def __init__(
        self,
        model: LanguageModel,
        cache: KVCache,
        *,
        eod_id: int,
        vocab_size: int,
        sampling: SamplingParams = GREEDY,
        generator: torch.Generator | None = None,
        recompute: bool = False,
    ) -> None:
        self.model = model
        self.cache = cache
        self.eod_id = eod_id
        self.vocab_size = min(vocab_size, model.config.vocab_rows)
        self.sampling = sampling
        self.generator = generator
        self.recompute = recompute
        self._device = next(model.parameters()).device
        self._banned_ids = sorted({token for token in sampling.banned_ids if token < self.vocab_size})
        self._waiting: deque[Request] = deque()
        self._running: dict[int, Request] = {}  # by slot
        # [slots, cache.end + 1] between steps: the token in each column of the cache, and then the next input.
        self._tokens = torch.empty(0)
        # How many of the first prompt's tokens are cached already. Freeing a slot leaves its tensors as they are.
        self._prefix_length = cache.end if cache.num_slots == 1 else 0
        for slot in range(cache.num_slots):
            cache.free(slot)

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._waiting or self._running)

    def add_request(
        self, prompt: Sequence[int], max_new_tokens: int, should_stop: StopCondition | None = None
    ) -> Request:
        """Queue a prompt, and return the request that `step` fills in.

        It ends at `eod_id`, after `max_new_tokens`, where it fills the model's context, or when `should_stop` says so.
        """
        context_length = self.model.config.max_position_embeddings
        if not 0 < len(prompt) <= context_length:
            raise ValueError(f"a prompt must have 1 to {context_length} tokens")
        validate_token_ids(self.model, [prompt])
        request = Request(list(prompt), min(max_new_tokens, context_length - len(prompt)), should_stop)
        max_length = len(prompt) + request.max_new_tokens
        if max_length > self.cache.capacity:
            raise ValueError(f"{max_length} tokens do not fit a cache of {self.cache.capacity}")
        self._waiting.append(request)
        return request

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Start waiting requests in the free slots, generate a token for every request, and return those that end."""
        if not self.has_unfinished_requests:
            return []
        hidden = None
        if self._running:
            hidden = self._decode()
        if self._waiting and self.cache.free_slots:
            hidden = self._prefill(hidden)
        assert hidden is not None
        next_ids = self._sample(hidden)
        self._tokens = torch.cat([self._tokens, next_ids[:, None]], 1)

        finished = []
        # Free slots get a token too, which is dropped.
        for slot, token in enumerate(next_ids.tolist()):
            if slot in self._running and not self._append(self._running[slot], token):
                finished.append(self._running.pop(slot))
                self.cache.free(slot)
        return finished

    def _decode(self) -> Tensor:
        """Run the last sampled tokens through the model, and return [slots, 1, hidden]."""
        if self.cache.end == self.cache.capacity:
            self.cache.compact()
            self._tokens = self._tokens[:, -(self.cache.end + 1) :]
        return self._forward(self._tokens, self.cache)

    def _prefill(self, hidden: Tensor | None) -> Tensor:
        """Move waiting requests into free slots, and return `hidden`, [slots, 1, hidden], with their rows filled in."""
        slots = self.cache.free_slots[: len(self._waiting)]
        prompts = []
        for slot in slots:
            self._running[slot] = self._waiting.popleft()
            prompts.append(self._running[slot].prompt)
        tokens = self._pad_left(prompts)
        width = tokens.shape[1]
        padding = [width - len(prompt) for prompt in prompts]

        if len(slots) == self.cache.num_slots:  # no other row is in use, so the prompts go straight into the cache
            self.cache.truncate(self._prefix_length)
            self._prefix_length = 0
            self.cache.start_batch(padding)
            self._tokens = tokens
            return self._forward(tokens, self.cache)

        # A forward pass covers all slots of its cache, so these prompts get a cache of their own and are copied in.
        prompt_cache = KVCache(len(slots), width)
        prompt_cache.start_batch(padding)
        prompt_hidden = self._forward(tokens, prompt_cache)
        self.cache.insert(slots, prompt_cache)
        rows: list[list[int]] = [[] for _ in range(self.cache.num_slots)]
        for slot, request in self._running.items():
            rows[slot] = request.prompt + request.output
        self._tokens = self._pad_left(rows)
        if hidden is None:
            hidden = prompt_hidden.new_zeros(self.cache.num_slots, *prompt_hidden.shape[1:])
        hidden[slots] = prompt_hidden
        return hidden

    def _forward(self, tokens: Tensor, cache: KVCache) -> Tensor:
        """Run the columns of `tokens`, [rows, seq], that `cache` lacks, and return the last one's hidden states."""
        config = self.model.config
        width = tokens.shape[1]
        threshold = config.longrope_threshold
        # LongRoPE changes its frequencies when a row outgrows the threshold, which makes the row's cached keys stale.
        if self.recompute or (threshold and width - 1 - threshold in cache.padding):
            cache.truncate(0)

        positions = torch.arange(cache.end, width, device=self._device).expand(len(tokens), -1)
        padding = cache.padding_on(self._device)
        if padding is not None:
            positions = positions - padding[:, None]
        # Free slots are computed too, and must not run off a table of learned positions.
        clamped = positions.clamp(0, config.max_position_embeddings - 1)
        # LongRoPE chooses its frequencies by row, and a recurrent mixer keeps one state per row, so neither can pack.
        is_padded_prefill = cache.end == 0 and padding is not None
        if is_padded_prefill and not threshold and all(spec.mixer == ATTENTION for spec in config.layers):
            return self._forward_packed(tokens, clamped, positions >= 0, cache)
        return self.model.hidden_states(tokens[:, cache.end :], clamped, cache=cache)[:, -1:]

    def _forward_packed(self, tokens: Tensor, positions: Tensor, is_token: Tensor, cache: KVCache) -> Tensor:
        """Prefill the rows as one packed sequence under a document mask, which spares the model their padding."""
        segment_ids = is_token.nonzero()[:, 0]  # [tokens]: the row that each comes from
        packed = KVCache(1, len(segment_ids))
        hidden = self.model.hidden_states(tokens[is_token][None], positions[is_token][None], segment_ids[None], packed)
        cache.unpack(packed, is_token)
        last_tokens = is_token.sum(1).cumsum(0) - 1
        return hidden[0, last_tokens, None]  # [1, tokens, hidden] -> [rows, 1, hidden]

    def _sample(self, hidden: Tensor) -> Tensor:
        """Choose each slot's next token: [slots, 1, hidden] -> [slots]."""
        if len(self._banned_ids) == self.vocab_size:
            raise UserError("the model's generation config bans every token. Take `suppress_tokens` out of it.")
        logits = self.model.logits(hidden)[:, 0, : self.vocab_size]
        validate_logits(logits)
        if self.sampling.repetition_penalty != 1:
            logits = apply_repetition_penalty(logits, self._seen_ids(), self.sampling.repetition_penalty)
        if self._banned_ids:
            logits[:, self._banned_ids] = -math.inf
        return sample_tokens(logits, self.sampling, self.generator)

    def _seen_ids(self) -> Tensor:
        """Return each row's tokens, [slots, seq], with its last token in place of its padding."""
        padding = self.cache.padding_on(self._device)
        if padding is None:
            return self._tokens
        is_token = torch.arange(self._tokens.shape[1], device=self._device) >= padding[:, None]
        return self._tokens.where(is_token, self._tokens[:, -1:])

    def _append(self, request: Request, token: int) -> bool:
        """Add a sampled token to a request, and return whether the request goes on."""
        if token == self.eod_id or request.max_new_tokens <= 0:
            return False
        request.output.append(token)
        if request.should_stop is not None and request.should_stop(request.output):
            return False
        return len(request.output) < request.max_new_tokens

    def _pad_left(self, rows: Sequence[list[int]]) -> Tensor:
        width = max(map(len, rows))
        return torch.tensor([[self.eod_id] * (width - len(row)) + row for row in rows], device=self._device)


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


def validate_token_ids(model: LanguageModel, sequences: Iterable[Sequence[int]]) -> None:
    """Refuse an id that the embedding has no row for. A model's own tokenizer may have such control tokens."""
    num_rows = model.config.vocab_rows
    largest = max((max(sequence, default=0) for sequence in sequences), default=0)
    if largest >= num_rows:
        raise UserError(
            f"a text spells the control token {largest}, and the model has ids 0 to {num_rows - 1}. "
            "Take that token out."
        )


def validate_logits(logits: Tensor) -> None:
    """Refuse logits or log-probabilities that hold a NaN or an infinity."""
    if logits.numel() and not torch.stack(logits.aminmax()).isfinite().all():
        raise UserError(
            "the model's logits are not finite. If it runs in fp16, add --set precision=bf16 or fp32. "
            "Otherwise its weights are damaged: try an earlier step."
        )
