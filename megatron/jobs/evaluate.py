"""Evaluation with lm-evaluation-harness, with no export.

`HarnessModel` is a Deepy model behind the harness's `LM` interface. It answers as the harness's `hf` backend would for
the model's export. `Evaluator` runs a set of tasks on stored models. Training builds a `HarnessModel` of its own, on
the weights in memory.
"""

import fnmatch
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import jinja2
import lm_eval
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, handle_non_serializable, make_disjoint_window, make_table
from tqdm import tqdm
from transformers import PreTrainedTokenizerFast

from megatron.config.errors import suggest_closest
from megatron.infer.generation import SamplingParams, generate_tokens
from megatron.infer.likelihood import score_continuations, validate_continuation
from megatron.jobs.loading import SAMPLING_KEYS, GenerationDefaults, InferenceJob, explain_out_of_memory
from megatron.jobs.output_file import OutputFile
from megatron.messages import UserError, notice, say
from megatron.model import LanguageModel
from megatron.tokenizer.base import Tokenizer

_DEFAULT_NEW_TOKENS = 256
# The `generation_kwargs` that a task may set. Any other must be None, or have a value that changes nothing.
_GENERATION_KEYS = {"until", "max_gen_toks", "do_sample", "repetition_penalty", *SAMPLING_KEYS}
_NEUTRAL_GENERATION_VALUES = {"num_beams": 1}


@dataclass(frozen=True)
class EvalOptions:
    """The tasks, and the arguments of the harness's `simple_evaluate`."""

    task_names: Sequence[str]
    include_paths: Sequence[str]
    metadata: Mapping[str, Any]
    num_fewshot: int | None
    limit: float | None
    log_samples: bool
    apply_chat_template: bool


class Evaluator:
    """Runs the same tasks on any number of models that share a tokenizer. `open_evaluator` makes one."""

    def __init__(self, options: EvalOptions, tokenizer_folder: str) -> None:
        self._options = options
        self._tokenizer_folder = Path(tokenizer_folder)
        # Tasks such as RULER load a tokenizer by one of these names, to make prompts of a given length.
        metadata = {"pretrained": tokenizer_folder, "tokenizer": tokenizer_folder, **options.metadata}
        self._manager, self._tasks = load_tasks(options.task_names, options.include_paths, metadata)

    def evaluate(self, job: InferenceJob, output: OutputFile) -> dict[str, float]:
        """Evaluate the job's model, write and print the harness's results, and return the scores by name."""
        seed = job.config.training.seed
        model = HarnessModel(job.load(), job.tokenizer, self._tokenizer_folder, job.defaults, job.batch_size, seed)
        results = lm_eval.simple_evaluate(
            model=model,
            tasks=self._tasks,
            task_manager=self._manager,
            num_fewshot=self._options.num_fewshot,
            batch_size=job.batch_size,
            limit=self._options.limit,
            log_samples=self._options.log_samples,
            apply_chat_template=self._options.apply_chat_template,
        )
        results["config"]["model"] = job.stored.source
        _report_results(results, output)
        scores, _ = flatten_scores(results)
        return scores


@contextmanager
def open_evaluator(options: EvalOptions, tokenizer: Tokenizer) -> Iterator[Evaluator]:
    """Load the tasks. Within the context, the harness's refusals and a lack of memory become a `UserError`."""
    with tempfile.TemporaryDirectory() as folder, explain_out_of_memory():
        try:
            tokenizer.save_huggingface(Path(folder))
            yield Evaluator(options, folder)
        except (AssertionError, ValueError) as error:  # as where a task has fewer examples than --num_fewshot
            raise UserError(
                f"lm-evaluation-harness stopped: {error}\nCheck --num_fewshot and the task's file."
            ) from None


class HarnessModel(TemplateLM):
    """Answers the harness's three kinds of request: `loglikelihood`, `loglikelihood_rolling` and `generate_until`."""

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        tokenizer_folder: Path,
        defaults: GenerationDefaults,
        batch_size: int,
        seed: int,
    ) -> None:
        """`tokenizer_folder` holds the tokenizer in the format of `transformers`, whose API the harness expects."""
        super().__init__()
        self.model = model
        self.defaults = defaults
        self.batch_size = batch_size
        self.max_length = model.config.max_position_embeddings
        self.eod_id = tokenizer.eod_id
        self.generator = torch.Generator(next(model.parameters()).device).manual_seed(seed)
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(tokenizer_folder)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self._fingerprint = tokenizer.fingerprint()
        self._dropped_system_turn = False

    @property
    def eot_token_id(self) -> int:
        return self.eod_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands in for an empty context."""
        if self.tokenizer.bos_token_id is None:
            return self.eod_id
        return self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._fingerprint

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:  # a chat template may have written the BOS token already
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Render a task's prompt. If the template refuses it, try again without the system turn, as lm-eval does."""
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
            without_system = [message for message in chat_history if message["role"] != "system"]
            if without_system == chat_history:
                raise UserError(
                    f"the model's chat template refuses a task's prompt: {error}\nLeave out --apply_chat_template."
                ) from None
        text = self.apply_chat_template(without_system, add_generation_prompt)
        if not self._dropped_system_turn:
            notice("the chat template refuses a system role, so prompts lose the task's description, as in lm-eval")
            self._dropped_system_turn = True
        return text

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        # The harness moves a context's trailing white space into the continuation, which may leave the context empty.
        pairs = [(context or [self.prefix_token_id], continuation) for _, context, continuation in requests]
        num_truncated = sum(len(context) + len(continuation) > self.max_length + 1 for context, continuation in pairs)
        self._report_truncated(num_truncated, len(pairs))
        return self._score(pairs)

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        """Return each text's log-likelihood, summed over windows of the model's context that predict disjoint parts."""
        windows = []
        owners = []  # the request that each window comes from
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1):
                windows.append(make_disjoint_window(window))
                owners.append(index)
        totals = [0.0] * len(requests)
        for index, (log_prob, _is_greedy) in zip(owners, self._score(windows), strict=True):
            totals[index] += log_prob
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        """Return each prompt's continuation. Requests with equal options are batched together, the longest first."""
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True)].append(index)
        texts: dict[int, str] = {}
        with tqdm(total=len(requests), desc="Generating", disable=None) as progress:
            for indices in groups.values():
                options = self._generation_options(requests[indices[0]].args[1])
                max_prompt_length = self.max_length - options["max_gen_toks"]
                prompts = {
                    index: self.tok_encode(requests[index].args[0]) or [self.prefix_token_id] for index in indices
                }
                num_truncated = sum(len(prompt) > max_prompt_length for prompt in prompts.values())
                self._report_truncated(num_truncated, len(prompts))
                indices.sort(key=lambda index: -len(prompts[index]))
                for start in range(0, len(indices), self.batch_size):
                    batch = indices[start : start + self.batch_size]
                    outputs = self._generate([prompts[index][-max_prompt_length:] for index in batch], options)
                    texts.update(zip(batch, outputs, strict=True))
                    progress.update(len(batch))
        return [texts[index] for index in range(len(requests))]

    def _score(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        with tqdm(total=len(pairs), desc="Scoring", disable=None) as progress:
            return score_continuations(self.model, pairs, self.batch_size, progress.update)

    def _generation_options(self, generation_kwargs: dict[str, Any]) -> dict[str, Any]:
        options = dict(normalize_gen_kwargs(generation_kwargs, _DEFAULT_NEW_TOKENS))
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
        stop_strings = [stop for stop in options["until"] if stop]

        def should_stop(tokens: list[int]) -> bool:
            text = self.tokenizer.decode(tokens)
            return tokens[-1] in self.defaults.end_ids or any(stop in text for stop in stop_strings)

        outputs = generate_tokens(
            self.model,
            prompts,
            max_new_tokens=options["max_gen_toks"],
            eod_id=self.eod_id,
            vocab_size=self.model.config.vocab_rows,
            sampling=self._sampling_params(options),
            generator=self.generator,
            should_stop=should_stop,
        )
        texts = (self.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in outputs)
        return [postprocess_generated_text(text, stop_strings, None) for text in texts]

    def _sampling_params(self, options: Mapping[str, Any]) -> SamplingParams:
        """The model's generation config fills in what the task leaves open. The task always says whether to sample."""
        settings = {**self.defaults.keys, **options}
        sampling = settings if options["do_sample"] else {}
        return SamplingParams(
            temperature=sampling.get("temperature") or 0.0,
            top_k=sampling.get("top_k") or 0,
            top_p=sampling.get("top_p") or 0.0,
            min_p=sampling.get("min_p") or 0.0,
            repetition_penalty=settings.get("repetition_penalty") or 1.0,
            banned_ids=self.defaults.banned_ids,
        )

    def _report_truncated(self, count: int, total: int) -> None:
        if count:
            notice(
                f"{count} of {total} prompts lose their start, to fit the model's context of {self.max_length} tokens"
            )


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

    def _report_truncated(self, count: int, total: int) -> None:
        pass  # the first real evaluation reports it


def load_tasks(
    names: Sequence[str], include_paths: Sequence[str], metadata: Mapping[str, Any]
) -> tuple[TaskManager, list[Any]]:
    """Load tasks with their datasets, and return the harness's manager and the top-level tasks and groups.

    A name is a task, group or tag, a glob pattern of those, or a task's YAML file. `include_paths` are folders of more
    tasks. `metadata` goes to the tasks that generate their own data.
    """
    for folder in include_paths:
        if not Path(folder).is_dir():
            raise UserError(f"--include_path {folder} is not a folder.")
    manager = TaskManager(include_path=list(include_paths), include_defaults=False, metadata=dict(metadata))
    # Indexing the harness's own thousands of tasks takes a while, so it is done only if a name may be one of them.
    if not all(name in manager.all_subtasks or _is_task_file(name) for name in names):
        manager = TaskManager(include_path=list(include_paths), metadata=dict(metadata))
    matches = list(dict.fromkeys(match for name in names for match in _match_tasks(name, manager)))
    try:
        loaded = manager.load(matches)
    except Exception as error:  # a task's file, its code and its dataset can each raise anything
        reason = (str(error).strip() or "no reason given").splitlines()[0]
        raise UserError(
            f"lm-evaluation-harness could not load {', '.join(names)}: {type(error).__name__}: {reason}\n"
            "Check the task's YAML file, and that its dataset is there or can be downloaded."
        ) from None
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False):
            raise UserError(f"{name} runs code that the model writes. Export the model, and run lm-eval in a sandbox.")
    in_groups = {member for members in loaded["group_map"].values() for member in members}
    items = loaded["groups"] | loaded["tasks"]
    return manager, [item for name, item in items.items() if name not in in_groups]


def flatten_scores(results: Mapping[str, Any]) -> tuple[dict[str, float], list[str]]:
    """Return the harness's results as `eval/<task>/<metric>`, and the names of those for which higher is better."""
    scores = {}
    higher_is_better = []
    for task, values in results["results"].items():
        for key, value in values.items():
            # A score's key is `<metric>,<filter>`. Other keys, such as `alias`, have no comma.
            metric, comma, answer_filter = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, Real):
                continue
            name = f"eval/{task}/{metric}"
            if answer_filter != "none":
                name += f"/{answer_filter}"
            scores[name] = float(value)
            if results["higher_is_better"].get(task, {}).get(metric):
                higher_is_better.append(name)
    return scores, higher_is_better


def _is_task_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml")) and Path(name).is_file()


def _match_tasks(name: str, manager: TaskManager) -> list[str]:
    if _is_task_file(name):
        return [name]
    matches = fnmatch.filter(manager.all_tasks, name)
    if not matches:
        raise UserError(
            f"there is no task {name!r}.{suggest_closest(name, manager.all_tasks)}\n"
            "`lm-eval ls tasks` lists the harness's own. --include_path adds a folder of valid .yaml task files."
        )
    return matches


def _report_results(results: dict[str, Any], output: OutputFile) -> None:
    """Write the results, and print their tables even if that fails."""
    try:
        output.write_whole(json.dumps(results, indent=2, default=handle_non_serializable).encode() + b"\n")
    except OSError as error:
        raise UserError(f"the results above cannot be written to {output.path}: {error.strerror}.") from None
    finally:
        say(make_table(results))
        if results.get("groups"):
            say(make_table(results, "groups"))
    say(f"wrote {output.path}")
