"""A conversation with a model: its history, and the prefix cache that spares each turn from reading that again."""

from collections.abc import Callable, Sequence

from megatron.jobs.generate import TextGenerator
from megatron.jobs.loading import InferenceJob
from megatron.jobs.prompts import ChatFormat
from megatron.messages import UserError, notice
from megatron.model import KVCache, LanguageModel
from megatron.text.conversations import Conversation, Message

_DEFAULT_REPLY_TOKENS = 1024  # unless the user or the model sets `maximum_tokens`
# The cache starts at this size and is replaced when it is full. One for a whole long context could outgrow the model.
_MIN_CACHE_TOKENS = 2048


class Chat:
    """`messages` alternates between the user and the assistant. It and `system` may be edited between replies."""

    def __init__(self, generator: TextGenerator) -> None:
        assert generator.chat_format is not None
        self._generator = generator
        self._format = generator.chat_format
        self._prefix_cache = PrefixCache(generator.model)
        self.system = generator.config.system_prompt
        self.messages: list[Message] = []

    @classmethod
    def load(cls, job: InferenceJob, system: str | None = None) -> "Chat":
        """Load the job's model for an empty conversation. `system` overrides the key `system_prompt`."""
        ChatFormat(job.tokenizer)  # refuses a model that cannot chat, before its weights are read
        updates: dict[str, object] = {"apply_chat_template": True}
        if system is not None:
            updates["system_prompt"] = system
        if "maximum_tokens" not in job.given_keys and "maximum_tokens" not in job.defaults.keys:
            updates["maximum_tokens"] = _DEFAULT_REPLY_TOKENS
        config = job.resolve_generation_config().model_copy(update=updates)
        return cls(TextGenerator.load(job, config))

    def reply(self, text: str, on_text: Callable[[str], None]) -> str | None:
        """Answer `text`, and stream the answer to `on_text`. Return why it is unfinished, if it is.

        The answer joins the history. After a KeyboardInterrupt, so does as much of it as has been streamed.
        """
        generator = self._generator
        max_new_tokens = generator.config.maximum_tokens
        generator.validate_text(text, "the message")
        generator.validate_text(self.system or "", "the system prompt")
        question = {"role": "user", "content": text}
        history, prompt = self._fit_to_context(question)
        cache = self._prefix_cache.acquire(prompt, max_new_tokens)
        output: list[int] = []
        streamed = ""

        def on_token(token: int) -> None:
            nonlocal streamed
            output.append(token)
            # A character may take several tokens. Until its last one has come, it decodes as U+FFFD.
            piece = self._format.decode(output).rstrip("\ufffd")[len(streamed) :]
            if piece:
                streamed += piece
                on_text(piece)

        interrupted = True
        try:
            generator.generate_ids([prompt], cache, on_token)
            interrupted = False
        finally:
            self._prefix_cache.release(prompt + output, interrupted)
            if output or not interrupted:
                content = streamed if interrupted else self._format.decode(output)
                self.messages = [*history, question, {"role": "assistant", "content": content}]
        on_text(self.messages[-1]["content"][len(streamed) :])

        if len(output) == max_new_tokens:
            return f"the reply stopped at {max_new_tokens:,} tokens. --set maximum_tokens=N allows more."
        if len(prompt) + len(output) == generator.context_length:
            return f"the reply stopped where it filled the model's context of {generator.context_length:,} tokens."
        return None

    def _fit_to_context(self, question: Message) -> tuple[list[Message], list[int]]:
        """Drop the oldest turns until a reply has room. Return the history that stays, and the prompt's tokens."""
        context_length = self._generator.context_length
        reply_room = min(self._generator.config.maximum_tokens, context_length // 4)
        for dropped_turns in range(len(self.messages) // 2 + 1):
            history = self.messages[2 * dropped_turns :]
            prompt = self._format.encode(self.system, Conversation([*history, question]))
            if len(prompt) + reply_room <= context_length:
                break
        if len(prompt) >= context_length:
            raise UserError(
                f"the message takes {len(prompt):,} tokens with the template and any system prompt, which fill the "
                f"context of {context_length:,}. Shorten it."
            )
        if dropped_turns:
            turns = "turn is" if dropped_turns == 1 else f"{dropped_turns} turns are"
            notice(f"the oldest {turns} forgotten, to fit the model's context of {context_length:,} tokens.")
        return history, prompt


class PrefixCache:
    """A KV cache of one slot, with the tokens that it holds, so that the next prompt can reuse their common prefix."""

    def __init__(self, model: LanguageModel) -> None:
        self._config = model.config
        self._cache = KVCache(num_slots=1, capacity=0)
        self._tokens: list[int] = []

    def acquire(self, prompt: Sequence[int], max_new_tokens: int) -> KVCache:
        """Return a cache that holds as much of `prompt` as can be reused. Call `release` after generating with it."""
        context_length = self._config.max_position_embeddings
        needed = min(len(prompt) + max_new_tokens, context_length)
        # The prompt's last token must go through the model, which gives the first logits.
        shared = _common_prefix_length(self._tokens, prompt[:-1])
        if needed <= self._cache.capacity and self._can_reuse(shared, len(prompt)):
            self._cache.truncate(shared)
        else:
            capacity = min(max(2 * needed, _MIN_CACHE_TOKENS), context_length)
            self._cache = KVCache(num_slots=1, capacity=capacity)
        self._tokens = []
        return self._cache

    def release(self, tokens: Sequence[int], interrupted: bool = False) -> None:
        """Record the prompt and output that went into the cache."""
        # An interrupted pass leaves the keys and values valid, but some recurrent states may be a token ahead.
        if interrupted and self._cache.states:
            self._tokens = []
        else:
            self._tokens = list(tokens[: self._cache.end])

    def _can_reuse(self, shared: int, prompt_length: int) -> bool:
        if shared == 0:
            return False
        if self._cache.states and shared < self._cache.end:  # a recurrent state cannot go back
            return False
        # On the other side of LongRoPE's threshold, the cached keys have the wrong frequencies.
        threshold = self._config.longrope_threshold
        return not threshold or (self._cache.end > threshold) == (prompt_length > threshold)


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
