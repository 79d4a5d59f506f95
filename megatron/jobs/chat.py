"""A conversation with a model: its history, and the cache that spares reading that again at each turn."""

from collections.abc import Callable, Sequence

from megatron.jobs.generate import TextGenerator
from megatron.messages import UserError, notice
from megatron.model import KVCache, LanguageModel
from megatron.text.conversations import Conversation, Message

_SMALLEST_CACHE = 2048  # tokens. One for a whole long context could be larger than the model.


class PrefixCache:
    """One row's cache, and the tokens that it was filled from."""

    def __init__(self, model: LanguageModel) -> None:
        self._config = model.config
        self._cache, self._tokens = KVCache(1, 0), list[int]()

    def for_prompt(self, prompt: Sequence[int], new_tokens: int) -> KVCache:
        """It holds as much of the prompt as can be used again. The caller must `keep` what then goes into it."""
        cache, context, switch = self._cache, self._config.max_position_embeddings, self._config.longrope_threshold
        pairs = enumerate(zip(self._tokens, prompt[:-1], strict=False))  # the last token must give its logits
        shared = next((i for i, (old, new) in pairs if old != new), min(len(self._tokens), len(prompt) - 1))
        needed = min(len(prompt) + new_tokens, context)
        cannot_go_back = cache.states and shared < cache.end  # a recurrent state holds all its tokens in one
        turns_otherwise = switch and (cache.end > switch) != (len(prompt) > switch)
        if needed > cache.capacity or cannot_go_back or turns_otherwise or not shared:
            self._cache = KVCache(1, min(max(2 * needed, _SMALLEST_CACHE), context))
        else:
            cache.truncate(shared)
        self._tokens = []
        return self._cache

    def keep(self, tokens: Sequence[int], interrupted: bool = False) -> None:
        """An interrupted pass leaves the keys and values sound, but some recurrent states may be a token ahead."""
        self._tokens = [] if interrupted and self._cache.states else list(tokens[: self._cache.end])


class Chat:
    def __init__(self, sampler: TextGenerator) -> None:
        assert sampler.chat_format is not None
        self._sampler, self._format, self._kept = sampler, sampler.chat_format, PrefixCache(sampler.model)
        self.system = sampler.config.system_prompt
        self.messages: list[Message] = []

    def reply(self, text: str, show: Callable[[str], None]) -> str | None:
        """Answers `text`, piece by piece through `show`. Returns why the reply is unfinished, if it is.

        The reply joins the history, also what there is of it at a KeyboardInterrupt.
        """
        sampler, most = self._sampler, self._sampler.config.maximum_tokens
        sampler.check_text(text, "the message")
        sampler.check_text(self.system or "", "the system prompt")
        asked = {"role": "user", "content": text}
        history, prompt = self._fitted(asked)
        cache = self._kept.for_prompt(prompt, most)
        new: list[int] = []
        shown, interrupted = "", True

        def on_token(token: int) -> None:
            nonlocal shown
            new.append(token)
            # A character may be spread over several tokens.
            if piece := self._format.text(new).rstrip("\ufffd")[len(shown) :]:
                shown += piece
                show(piece)

        try:
            sampler.continue_tokens([prompt], cache, on_token)
            interrupted = False
        finally:
            self._kept.keep(prompt + new, interrupted)
            if new or not interrupted:
                content = shown if interrupted else self._format.text(new)
                self.messages = [*history, asked, {"role": "assistant", "content": content}]
        show(self.messages[-1]["content"][len(shown) :])
        if len(new) == most:
            return f"the reply stopped at {most:,} tokens. --set maximum_tokens=N allows more."
        if len(prompt) + len(new) == sampler.context:
            return f"the reply stopped where it filled the model's context of {sampler.context:,} tokens."
        return None

    def _fitted(self, asked: Message) -> tuple[list[Message], list[int]]:
        """The turns that stay, and the prompt. The oldest go, until a reply has room."""
        context = self._sampler.context
        room = min(self._sampler.config.maximum_tokens, context // 4)
        for first in range(0, len(self.messages) + 1, 2):
            prompt = self._format.prompt(self.system, Conversation([*self.messages[first:], asked]))
            if len(prompt) + room <= context:
                break
        if len(prompt) >= context:
            raise UserError(
                f"the message takes {len(prompt):,} tokens with the template and any system prompt, which fill the "
                f"context of {context:,}. Shorten it."
            )
        if first:
            turns = "turn is" if first == 2 else f"{first // 2} turns are"
            notice(f"the oldest {turns} forgotten, to fit the model's context of {context:,} tokens.")
        return self.messages[first:], prompt
