"""Text in, text out: where prompts come from, and the record of each sample."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from megatron.config.inference import MOST_SAMPLES, GenerationConfig
from megatron.files import decode_text
from megatron.infer.chat_format import ChatFormat
from megatron.infer.defaults import ModelDefaults
from megatron.infer.generation import generate_tokens
from megatron.messages import UserError
from megatron.model import KVCache, LanguageModel
from megatron.tokenizer import Tokenizer

LARGEST_INPUT = 2**28
# Far above any real text's. A prompt beyond that is refused unread, because tokenising it could exhaust the memory.
_MOST_BYTES_PER_TOKEN = 64
_FEWEST_BYTES_REFUSED = 2**16


@dataclass(frozen=True)
class Sample:
    """One line of the output file. The fields are GPT-NeoX's."""

    context: str
    text: str
    length: int
    finished: bool
    """Whether the model ended the text itself."""
    message: str | None
    duration_seconds: float


class Sampler:
    def __init__(
        self, model: LanguageModel, tokenizer: Tokenizer, config: GenerationConfig, defaults: ModelDefaults, seed: int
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

    def encode(self, prompt: str, label: str = "the prompt") -> list[int]:
        """An empty prompt starts where a document would."""
        self.check_text(prompt, label)
        if self.chat_format:
            self.check_text(self.config.system_prompt or "", "the system prompt")
            tokens = self.chat_format.prompt(self.config.system_prompt, [{"role": "user", "content": prompt}])
        else:
            tokens = self.tokenizer.encode(prompt) or [self.defaults.start_id]
        if len(tokens) >= self.context:
            raise UserError(f"{label} has {len(tokens)} tokens, which fill the context of {self.context}. Shorten it.")
        return tokens

    def complete(self, prompts: Sequence[str]) -> list[Sample]:
        started, encoded = time.monotonic(), [self.encode(prompt) for prompt in prompts]
        continuations = self.continue_tokens(encoded)
        seconds = time.monotonic() - started
        return [self._sample(*row, seconds) for row in zip(prompts, encoded, continuations, strict=True)]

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
            temperature=config.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            min_p=config.min_p,
            repetition_penalty=config.repetition_penalty,
            banned_ids=self.defaults.banned_ids,
            generator=self.generator,
            recompute=config.recompute,
            should_stop=has_ended,
            cache=cache,
        )
        return [[token for token in new if token not in self._end_ids] for new in continuations]

    def _sample(self, prompt: str, given: list[int], new: list[int], seconds: float) -> Sample:
        # Decoded together, because SentencePiece drops the space before a first word.
        start, whole = self.tokenizer.decode(given), self.tokenizer.decode(given + new)
        text = whole.removeprefix(start) if prompt and whole.startswith(start) else self.tokenizer.decode(new)
        text = self.chat_format.text(new) if self.chat_format else text
        short = len(new) < self.config.maximum_tokens
        full = short and len(given) + len(new) >= self.context
        message = (
            f"a sample ended early, where it filled the model's context of {self.context} tokens" if full else None
        )
        return Sample(prompt, text, len(new), short and not full, message, seconds)


def read_prompts(path: Path, prompt_end: str) -> list[str]:
    """The file cut at each `prompt_end`. As in GPT-NeoX, prompts lose the white space around them."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_INPUT + 1)
        if len(data) > LARGEST_INPUT:
            raise UserError(f"`sample_input_file` {path} is larger than {LARGEST_INPUT >> 20} MiB. Split it.")
        text = decode_text(data)
    except OSError as error:
        raise UserError(f"`sample_input_file` {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path} holds NUL characters, so it is not UTF-8 text. Save the file as UTF-8.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if prompt_end and text.count(prompt_end) > MOST_SAMPLES:
        raise UserError(f"{path} holds more than {MOST_SAMPLES:,} prompts. Split it.")
    prompts = [part.strip() for part in (text.split(prompt_end) if prompt_end else [text]) if part.strip()]
    if not prompts:
        raise UserError(f"{path} holds no prompt. Write one per line, or set `text_gen_type: unconditional`.")
    return prompts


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
