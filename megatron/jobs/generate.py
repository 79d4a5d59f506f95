"""Text generation: prompts in, completions out, and the JSON Lines file that holds them.

`TextGenerator` wraps `infer.generation` with a tokenizer and the config's keys. `generate` runs it over a list of
prompts, a batch at a time.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch

from megatron.config.schema.inference import GenerationConfig
from megatron.infer.generation import SamplingParams, generate_tokens
from megatron.jobs.loading import GenerationDefaults, InferenceJob, explain_out_of_memory
from megatron.jobs.output_file import OutputFile
from megatron.jobs.prompts import MAX_INPUT_SIZE, ChatFormat, Prompt, as_plain_text, typed_prompts, with_line_break
from megatron.kernels.linear import PackedLinear, gains_from_packing
from megatron.messages import UserError, notice
from megatron.model import KVCache, LanguageModel
from megatron.model.head import Head
from megatron.parallel.layers import SplitLinear
from megatron.text.conversations import Conversation
from megatron.text.records import to_json
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.control import encode_prompt

_MAX_BATCH_SIZE = 2**16
# Tokenising a huge prompt could exhaust the memory. One is refused unread if it has more than this many bytes for each
# token of the context, which is far above any real text's. A short one is always tokenised.
_MAX_BYTES_PER_TOKEN = 64
_ALWAYS_TOKENIZED_BYTES = 2**16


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
    """Completes prompts with a loaded model. All calls draw from one random stream, which `seed` starts."""

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        config: GenerationConfig,
        defaults: GenerationDefaults,
        seed: int,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.config = config
        self.defaults = defaults
        self.context_length = model.config.max_position_embeddings
        self._rng = torch.Generator(next(model.parameters()).device).manual_seed(seed)
        self._end_ids = defaults.end_ids
        self.chat_format: ChatFormat | None = None
        if config.apply_chat_template:
            self.chat_format = ChatFormat(tokenizer)
            self._end_ids |= self.chat_format.end_ids

    @classmethod
    def load(cls, job: InferenceJob, config: GenerationConfig, batch_size: int = 1) -> "TextGenerator":
        """Load the job's model. On a CPU its weights are prepacked for `batch_size` prompts, where that is faster."""
        job.require_lm_head()
        model = job.load()
        if job.config.compute.fast_products:
            for layer in model.modules():
                if isinstance(layer, SplitLinear | Head) and gains_from_packing(layer.weight, batch_size):
                    layer.kernel = PackedLinear(layer.weight, batch_size)
                    layer.weight = torch.nn.Parameter(layer.weight.new_empty(0))  # frees the first copy
        return cls(model, job.tokenizer, config, job.defaults, job.config.training.seed)

    def complete(self, prompts: Sequence[str | Conversation]) -> list[Completion]:
        """Complete the prompts as one batch."""
        started = time.monotonic()
        encoded = [self.encode(prompt) for prompt in prompts]
        outputs = self.generate_ids(encoded)
        seconds = time.monotonic() - started
        return [
            self._build_completion(self._prompt_text(prompt), prompt_ids, output_ids, seconds)
            for prompt, prompt_ids, output_ids in zip(prompts, encoded, outputs, strict=True)
        ]

    def encode(self, prompt: str | Conversation, label: str = "the prompt") -> list[int]:
        """Tokenise a prompt, and refuse one that fills the context. An empty prompt starts as a document would."""
        text = self._prompt_text(prompt)
        self.validate_text(text, label)
        if self.chat_format:
            self.validate_text(self.config.system_prompt or "", "the system prompt")
            if isinstance(prompt, str):
                prompt = Conversation([{"role": "user", "content": prompt}])
            tokens = self.chat_format.encode(self.config.system_prompt, prompt, label)
        else:
            tokens = encode_prompt(self.tokenizer, text) or [self.defaults.bos_id]
        if len(tokens) >= self.context_length:
            raise UserError(
                f"{label} has {len(tokens)} tokens, which fill the context of {self.context_length}. Shorten it."
            )
        return tokens

    def validate_text(self, text: str, label: str) -> None:
        """Refuse text that is not valid Unicode, or that is far too long to be worth tokenising."""
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise UserError(f"{label} is not valid UTF-8.") from None
        if size > max(_MAX_BYTES_PER_TOKEN * self.context_length, _ALWAYS_TOKENIZED_BYTES):
            raise UserError(
                f"{label} has {size:,} bytes, too many for a context of {self.context_length} tokens. Shorten it."
            )

    def generate_ids(
        self, prompts: Sequence[list[int]], cache: KVCache | None = None, on_token: Callable[[int], None] | None = None
    ) -> list[list[int]]:
        """Return each tokenised prompt's new tokens, without the one that ends it. `on_token` gets each as it comes."""

        def should_stop(output: list[int]) -> bool:
            if output[-1] in self._end_ids:
                return True
            if on_token:
                on_token(output[-1])
            return False

        config = self.config
        sampling = SamplingParams(
            temperature=config.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            min_p=config.min_p,
            repetition_penalty=config.repetition_penalty,
            banned_ids=self.defaults.banned_ids,
        )
        outputs = generate_tokens(
            self.model,
            prompts,
            max_new_tokens=config.maximum_tokens,
            eod_id=self.tokenizer.eod_id,
            vocab_size=self.tokenizer.vocab_size,
            sampling=sampling,
            generator=self._rng,
            recompute=config.recompute,
            should_stop=should_stop,
            cache=cache,
        )
        return [[token for token in output if token not in self._end_ids] for output in outputs]

    def _prompt_text(self, prompt: str | Conversation) -> str:
        text = as_plain_text(prompt)
        if self.config.prompt_line_break and not self.chat_format:
            return with_line_break(text)
        return text

    def _build_completion(
        self, prompt: str, prompt_ids: list[int], output_ids: list[int], seconds: float
    ) -> Completion:
        finished = len(output_ids) < self.config.maximum_tokens
        message = None
        if finished and len(prompt_ids) + len(output_ids) >= self.context_length:
            finished = False
            message = f"a sample ended early, where it filled the model's context of {self.context_length} tokens"
        text = self._decode(prompt, prompt_ids, output_ids)
        return Completion(prompt, text, len(output_ids), finished, message, seconds)

    def _decode(self, prompt: str, prompt_ids: list[int], output_ids: list[int]) -> str:
        if self.chat_format:
            return self.chat_format.decode(output_ids)
        # The output is decoded with its prompt, because SentencePiece drops the space before a first word.
        start = self.tokenizer.decode(prompt_ids)
        whole = self.tokenizer.decode(prompt_ids + output_ids)
        if prompt and whole.startswith(start):
            return whole.removeprefix(start)
        return self.tokenizer.decode(output_ids)


def generate(job: InferenceJob, config: GenerationConfig, prompts: Sequence[Prompt]) -> Iterator[Completion]:
    """Load the model, and yield one completion for each prompt. All prompts are validated before the first runs."""
    batch_size = min(job.batch_size, len(prompts))
    if batch_size > _MAX_BATCH_SIZE:
        raise UserError(f"a batch holds at most {_MAX_BATCH_SIZE:,} prompts. Lower --batch_size.")
    with explain_out_of_memory():
        generator = TextGenerator.load(job, config, batch_size)
        for prompt in prompts:
            generator.encode(prompt.content, prompt.label)
        for start in range(0, len(prompts), job.batch_size):
            batch = prompts[start : start + job.batch_size]
            yield from generator.complete([prompt.content for prompt in batch])


def generate_interactively(generator: TextGenerator, lines: Iterable[str]) -> Iterator[Completion]:
    """Yield a completion for each prompt as it is typed. A prompt that is refused does not end the session."""
    for prompt in typed_prompts(lines, generator.config.prompt_end):
        try:
            generator.encode(prompt)
        except UserError as error:
            notice(str(error))
        else:
            yield from generator.complete([prompt])


def write_completions(completions: Iterable[Completion], prompts: Sequence[Prompt], output: OutputFile | None) -> None:
    """Consume the completions, report each distinct `message` once, and write them as JSON Lines if there is a file.

    `prompts` is empty where they are typed. The file is opened at the first completion, so that a mistake before it
    leaves an earlier file alone.
    """
    file = None
    reported = set()
    count = 0
    with ExitStack() as stack:
        for completion in completions:
            if completion.message and completion.message not in reported:
                reported.add(completion.message)
                notice(completion.message)
            if output is None:
                continue
            line = _format_line(completion, prompts[count] if prompts else None)
            try:
                file = file or stack.enter_context(output.open())
                file.write(f"{line}\n".encode())
                file.flush()
            except OSError as error:
                raise UserError(f"the samples cannot be written to {output.path}: {error.strerror}.") from None
            count += 1
    if output is not None and count:
        notice(f"wrote {count:,} {'sample' if count == 1 else 'samples'} to {output.path}")


def is_completions_file(path: Path) -> bool:
    """Return whether every line has exactly GPT-NeoX's fields. Lines with a record's fields could be anyone's."""
    names = {field.name for field in fields(Completion)}
    try:
        with path.open("rb") as file:
            lines = iter(lambda: file.readline(MAX_INPUT_SIZE), b"")
            return all(json.loads(line).keys() == names for line in lines)
    except (OSError, ValueError, AttributeError, RecursionError):
        return False


def _format_line(completion: Completion, prompt: Prompt | None) -> str:
    if prompt is None or prompt.record is None:
        return json.dumps(asdict(completion))
    return to_json(_add_text_field(prompt.record.fields, completion.text))


def _add_text_field(record: dict[str, Any], text: str) -> dict[str, Any]:
    """Return the record with `text` added. A `text` field of its own stays, under another name."""
    new_name = "text"
    while new_name in record:
        new_name = f"input_{new_name}"
    renamed = {new_name if key == "text" else key: value for key, value in record.items()}
    return renamed | {"text": text}
