"""What a model's generation config says about how to continue a prompt, in the terms of Deepy's keys.

Text in, text out: prompts to tokens, and the record of each sample.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import ValidationError

from megatron.checkpoint.origin import flatten_ids
from megatron.config.schema.inference import GenerationConfig
from megatron.infer.generation import generate_tokens
from megatron.infer.sampling import SamplingParams
from megatron.jobs.prompts import ChatFormat, with_line_break
from megatron.messages import UserError
from megatron.model import KVCache, LanguageModel
from megatron.text.conversations import Conversation
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.control import encode_prompt

SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")
_KEYS = {key: key for key in (*SAMPLING_KEYS, "repetition_penalty", "prompt_line_break")}
_KEYS["max_new_tokens"] = "maximum_tokens"
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50}  # those of transformers
# The other settings that change the text, each with the value at which it does not.
_LACKING: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("top_h", "penalty_alpha", "dola_layers", "exponential_decay_length_penalty", "max_time")),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config")),
    "token_healing": False,
}


@dataclass(frozen=True)
class GenerationDefaults:
    start_id: int
    end_ids: frozenset[int]
    banned_ids: tuple[int, ...]
    samples: bool
    """Whether the model's makers sample from it. If not, its sampling keys lie idle."""
    keys: Mapping[str, Any]
    unused: tuple[str, ...]
    """Settings that Deepy lacks, or whose values it cannot use."""

    @classmethod
    def read(cls, content: Mapping[str, Any], eod_id: int, rows: int) -> "GenerationDefaults":
        def ids(key: str) -> list[int]:
            return [i for i in flatten_ids(content.get(key)) if 0 <= i < rows]

        keys = dict(_SAMPLING_DEFAULTS)
        unused = [key for key, idle in _LACKING.items() if content.get(key) not in (None, [], idle)]
        for theirs in sorted(_KEYS.keys() & content.keys()):
            try:
                keys |= GenerationConfig.model_validate({_KEYS[theirs]: content[theirs]}).model_dump(exclude_unset=True)
            except ValidationError:
                unused.append(theirs)
        samples = bool(content.get("do_sample") and keys["temperature"])
        ends = frozenset({eod_id, *ids("eos_token_id")})
        return cls([*ids("bos_token_id"), eod_id][0], ends, tuple(ids("suppress_tokens")), samples, keys, tuple(unused))

    def beside(self, config: GenerationConfig, given: Collection[str]) -> dict[str, Any]:
        """The keys that hold where the user has `given` those of `config`. `temperature: 0` turns sampling off."""
        samples = self.samples and not ("temperature" in given and config.temperature == 0)
        return {
            key: value
            for key, value in self.keys.items()
            if key not in given and (samples or key not in SAMPLING_KEYS) and value != getattr(config, key)
        }


LARGEST_INPUT = 2**28
# Far above any real text's. A prompt beyond that is refused unread, because tokenising it could exhaust the memory.
_MOST_BYTES_PER_TOKEN = 64
_FEWEST_BYTES_REFUSED = 2**16


@dataclass(frozen=True)
class Completion:
    """One line of the output file. The fields are GPT-NeoX's."""

    context: str
    text: str
    length: int
    finished: bool
    """Whether the model ended the text itself."""
    message: str | None
    duration_seconds: float


class TextGenerator:
    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        config: GenerationConfig,
        defaults: GenerationDefaults,
        seed: int,
    ) -> None:
        self.model, self.tokenizer, self.config, self.defaults = model, tokenizer, config, defaults
        self.context = model.config.max_position_embeddings
        self.generator = torch.Generator(next(model.parameters()).device).manual_seed(seed)
        self.chat_format = ChatFormat(tokenizer) if config.apply_chat_template else None
        self._end_ids = defaults.end_ids | (self.chat_format.end_ids if self.chat_format else frozenset())

    def check_text(self, text: str, label: str) -> None:
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise UserError(f"{label} is not valid UTF-8.") from None
        if size > max(_MOST_BYTES_PER_TOKEN * self.context, _FEWEST_BYTES_REFUSED):
            raise UserError(f"{label} has {size:,} bytes, too many for a context of {self.context} tokens. Shorten it.")

    def encode(self, prompt: str | Conversation, label: str = "the prompt") -> list[int]:
        """An empty prompt starts where a document would."""
        self.check_text(text := self._as_given(prompt), label)
        if self.chat_format:
            self.check_text(self.config.system_prompt or "", "the system prompt")
            if isinstance(prompt, str):
                prompt = Conversation([{"role": "user", "content": prompt}])
            tokens = self.chat_format.prompt(self.config.system_prompt, prompt, label)
        else:
            tokens = encode_prompt(self.tokenizer, text) or [self.defaults.start_id]
        if len(tokens) >= self.context:
            raise UserError(f"{label} has {len(tokens)} tokens, which fill the context of {self.context}. Shorten it.")
        return tokens

    def _as_given(self, prompt: str | Conversation) -> str:
        if self.config.prompt_line_break and not self.chat_format:
            return with_line_break(as_text(prompt))
        return as_text(prompt)

    def complete(self, prompts: Sequence[str | Conversation]) -> list[Completion]:
        started, encoded = time.monotonic(), [self.encode(prompt) for prompt in prompts]
        continuations = self.continue_tokens(encoded)
        seconds = time.monotonic() - started
        rows = zip(map(self._as_given, prompts), encoded, continuations, strict=True)
        return [self._sample(*row, seconds) for row in rows]

    def continue_tokens(
        self, prompts: Sequence[list[int]], cache: KVCache | None = None, on_token: Callable[[int], None] | None = None
    ) -> list[list[int]]:
        """Without the end tokens."""

        def has_ended(new: list[int]) -> bool:
            if on_token and new[-1] not in self._end_ids:
                on_token(new[-1])
            return new[-1] in self._end_ids

        config = self.config
        continuations = generate_tokens(
            self.model,
            prompts,
            max_new_tokens=config.maximum_tokens,
            eod_id=self.tokenizer.eod_id,
            vocab_size=self.tokenizer.vocab_size,
            sampling=SamplingParams(
                config.temperature,
                config.top_k,
                config.top_p,
                config.min_p,
                config.repetition_penalty,
                self.defaults.banned_ids,
            ),
            generator=self.generator,
            recompute=config.recompute,
            should_stop=has_ended,
            cache=cache,
        )
        return [[token for token in new if token not in self._end_ids] for new in continuations]

    def _sample(self, prompt: str, given: list[int], new: list[int], seconds: float) -> Completion:
        # Decoded together, because SentencePiece drops the space before a first word.
        start, whole = self.tokenizer.decode(given), self.tokenizer.decode(given + new)
        text = whole.removeprefix(start) if prompt and whole.startswith(start) else self.tokenizer.decode(new)
        text = self.chat_format.text(new) if self.chat_format else text
        short = len(new) < self.config.maximum_tokens
        full = short and len(given) + len(new) >= self.context
        message = (
            f"a sample ended early, where it filled the model's context of {self.context} tokens" if full else None
        )
        return Completion(prompt, text, len(new), short and not full, message, seconds)


def as_text(prompt: str | Conversation) -> str:
    """Without a chat template, a blank line follows a system prompt, as in training."""
    return prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt.messages)


def typed_prompts(lines: Iterable[str], prompt_end: str) -> Iterator[str]:
    """Each prompt as soon as its `prompt_end` has been typed. Spaces count here, and empty prompts are passed over."""
    pending = ""
    for line in lines:
        pending += line
        if len(pending) > LARGEST_INPUT:
            raise UserError(
                f"the input has no `prompt_end` in its first {LARGEST_INPUT >> 20} MiB. Give shorter prompts."
            )
        *complete, pending = pending.split(prompt_end) if prompt_end else [pending]
        yield from (prompt for prompt in complete if prompt.strip())
        if complete and not pending.strip():
            pending = ""
    if pending.strip():
        yield pending.removesuffix("\n")
