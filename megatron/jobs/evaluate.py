"""A Deepy model as lm-evaluation-harness sees one. It answers as the harness's `hf` backend would for its export.

Finds and loads the tasks of lm-evaluation-harness.
"""

import fnmatch
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import jinja2
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm
from transformers import PreTrainedTokenizerFast

from megatron.config.errors import suggest_closest
from megatron.infer.generation import generate_tokens
from megatron.infer.likelihood import score_continuations, validate_continuation
from megatron.infer.sampling import SamplingParams
from megatron.jobs.generate import SAMPLING_KEYS, GenerationDefaults
from megatron.messages import UserError, notice
from megatron.model import LanguageModel
from megatron.tokenizer.base import Tokenizer

_DEFAULT_NEW_TOKENS = 256
_GENERATION_KEYS = {"until", "max_gen_toks", "do_sample", "repetition_penalty", *SAMPLING_KEYS}
_NEUTRAL_GENERATION_VALUES = {"num_beams": 1}


class HarnessModel(TemplateLM):
    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        folder: Path,
        defaults: GenerationDefaults,
        batch_size: int,
        seed: int,
    ) -> None:
        """`folder` holds the tokenizer in the form of transformers, in whose terms the harness speaks."""
        super().__init__()
        self.model, self.defaults, self.batch_size = model, defaults, batch_size
        self.max_length, self.eod_id = model.config.max_position_embeddings, tokenizer.eod_id
        self.generator = torch.Generator(next(model.parameters()).device).manual_seed(seed)
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self._fingerprint = tokenizer.fingerprint()
        self._dropped_system_turn = False

    @property
    def eot_token_id(self) -> int:
        return self.eod_id

    @property
    def prefix_token_id(self) -> int:
        return self.eod_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._fingerprint

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if not self.tokenizer.chat_template:
            raise UserError("the model's tokenizer has no chat template. Leave out --apply_chat_template.")
        try:
            return self.tokenizer.apply_chat_template(
                chat_history,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
            )
        except jinja2.TemplateError as error:
            others = [message for message in chat_history if message["role"] != "system"]
            if others == chat_history:
                raise UserError(
                    f"the model's chat template refuses a task's prompt: {error}\nLeave out --apply_chat_template."
                ) from None
        text = self.apply_chat_template(others, add_generation_prompt)
        if not self._dropped_system_turn:
            notice("the chat template refuses a system role, so prompts lose the task's description, as in lm-eval")
            self._dropped_system_turn = True
        return text

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        # A context of white space alone has moved into the continuation.
        pairs = [(context or [self.prefix_token_id], continuation) for _, context, continuation in requests]
        self._report_cut(sum(len(context) + len(answer) > self.max_length + 1 for context, answer in pairs), len(pairs))
        return self._score(pairs)

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        windows = [
            (number, make_disjoint_window(window))
            for number, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, context_len=1
            )
        ]
        totals = [0.0] * len(requests)
        for (number, _pair), (score, _greedy) in zip(windows, self._score([pair for _, pair in windows]), strict=True):
            totals[number] += score
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        alike = defaultdict(list)
        for number, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(number)
        texts: dict[int, str] = {}
        with tqdm(total=len(requests), desc="Generating", disable=None) as progress:
            for numbers in alike.values():
                options = self._generation_options(requests[numbers[0]].args[1])
                room = self.max_length - options["max_gen_toks"]
                prompts = {n: self.tok_encode(requests[n].args[0]) or [self.prefix_token_id] for n in numbers}
                self._report_cut(sum(len(prompt) > room for prompt in prompts.values()), len(prompts))
                numbers.sort(key=lambda number: -len(prompts[number]))
                for start in range(0, len(numbers), self.batch_size):
                    batch = numbers[start : start + self.batch_size]
                    texts.update(zip(batch, self._generate([prompts[n][-room:] for n in batch], options), strict=True))
                    progress.update(len(batch))
        return [texts[number] for number in range(len(requests))]

    def _score(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        with tqdm(total=len(pairs), desc="Scoring", disable=None) as progress:
            return score_continuations(self.model, pairs, self.batch_size, progress.update)

    def _generation_options(self, given: dict[str, Any]) -> dict[str, Any]:
        options = dict(normalize_gen_kwargs(given, _DEFAULT_NEW_TOKENS))
        for key in options.keys() - _GENERATION_KEYS:
            if options[key] not in (None, _NEUTRAL_GENERATION_VALUES.get(key)):
                raise UserError(f"a task's `generation_kwargs` has `{key}`, which Deepy lacks. Evaluate an export.")
        if options["max_gen_toks"] >= self.max_length:
            raise UserError(
                f"a task generates up to {options['max_gen_toks']} tokens, which leaves no room for its prompt in the "
                f"model's context of {self.max_length}. Lower `max_gen_toks` in the task's `generation_kwargs`."
            )
        return options

    def _generate(self, prompts: list[list[int]], options: Mapping[str, Any]) -> list[str]:
        stops = [stop for stop in options["until"] if stop]

        def should_stop(tokens: list[int]) -> bool:
            text = self.tokenizer.decode(tokens)
            return tokens[-1] in self.defaults.end_ids or any(stop in text for stop in stops)

        # The model's generation config fills in what the task leaves open. Whether to sample, the task always says.
        settings = {**self.defaults.keys, **options}
        sampling = settings if options["do_sample"] else {}
        continuations = generate_tokens(
            self.model,
            prompts,
            max_new_tokens=options["max_gen_toks"],
            eod_id=self.eod_id,
            vocab_size=self.model.config.vocab_rows,
            sampling=SamplingParams(
                temperature=sampling.get("temperature") or 0.0,
                top_k=sampling.get("top_k") or 0,
                top_p=sampling.get("top_p") or 0.0,
                min_p=sampling.get("min_p") or 0.0,
                repetition_penalty=settings.get("repetition_penalty") or 1.0,
                banned_ids=self.defaults.banned_ids,
            ),
            generator=self.generator,
            should_stop=should_stop,
        )
        texts = (self.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in continuations)
        return [postprocess_generated_text(text, stops, None) for text in texts]

    def _report_cut(self, cut: int, total: int) -> None:
        if cut:
            notice(f"{cut} of {total} prompts lose their start, to fit the model's context of {self.max_length} tokens")


class DryRunModel(HarnessModel):
    """Refuses the requests that `HarnessModel` would refuse, without running the model. Its answers mean nothing."""

    has_answered = False

    def _score(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        for _, continuation in pairs:
            validate_continuation(continuation, self.max_length)
        self.has_answered = True
        return [(-1.0, False)] * len(pairs)

    def _generate(self, prompts: list[list[int]], options: Mapping[str, Any]) -> list[str]:
        self.has_answered = True
        return [""] * len(prompts)

    def _report_cut(self, cut: int, total: int) -> None:
        pass  # the first scores report it


def load_tasks(
    names: Sequence[str], folders: Sequence[str], metadata: Mapping[str, Any]
) -> tuple[TaskManager, list[Any]]:
    """A name is a task, group or tag, a pattern of those, or a task's YAML file. `folders` hold more tasks.

    `metadata` goes to the tasks that make their own data.
    """
    for folder in folders:
        if not Path(folder).is_dir():
            raise UserError(f"--include_path {folder} is not a folder.")
    manager = TaskManager(include_path=list(folders), include_defaults=False, metadata=dict(metadata))
    # Indexing the harness's own thousands of tasks takes a while, so it is done only where they may be meant.
    if not all(name in manager.all_subtasks or _is_file(name) for name in names):
        manager = TaskManager(include_path=list(folders), metadata=dict(metadata))
    found = list(dict.fromkeys(match for name in names for match in _matches(name, manager)))
    try:
        loaded = manager.load(found)
    except Exception as error:  # a task's file, its code and its dataset can each raise anything
        reason = (str(error).strip() or "no reason given").splitlines()[0]
        raise UserError(
            f"lm-evaluation-harness could not load {', '.join(names)}: {type(error).__name__}: {reason}\n"
            "Check the task's YAML file, and that its dataset is there or can be downloaded."
        ) from None
    if unsafe := [name for name, task in loaded["tasks"].items() if getattr(task, "UNSAFE_CODE", False)]:
        raise UserError(f"{unsafe[0]} runs code that the model writes. Export the model, and run lm-eval in a sandbox.")
    members = {member for children in loaded["group_map"].values() for member in children}
    return manager, [item for name, item in (loaded["groups"] | loaded["tasks"]).items() if name not in members]


def _is_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml")) and Path(name).is_file()


def _matches(name: str, manager: TaskManager) -> list[str]:
    if matches := [name] if _is_file(name) else fnmatch.filter(manager.all_tasks, name):
        return matches
    raise UserError(
        f"there is no task {name!r}.{suggest_closest(name, manager.all_tasks)}\n"
        "`lm-eval ls tasks` lists the harness's own. --include_path adds a folder of valid .yaml task files."
    )


def flatten_scores(results: Mapping[str, Any]) -> tuple[dict[str, float], list[str]]:
    """The harness's results as `eval/<task>/<metric>`, and those of the names of which more is better."""
    scores, rising = {}, []
    for task, values in results["results"].items():
        for key, value in values.items():
            metric, comma, answer_filter = key.partition(",")
            if comma and not metric.endswith("_stderr") and isinstance(value, Real):
                name = f"eval/{task}/{metric}" + f"/{answer_filter}" * (answer_filter != "none")
                scores[name] = float(value)
                rising += [name] * bool(results["higher_is_better"].get(task, {}).get(metric))
    return scores, rising
