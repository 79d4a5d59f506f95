"""Scores on lm-evaluation-harness's tasks, from the weights that are being trained.

Rank 0 runs the harness, and broadcasts each list of requests. All ranks then run the model on it together.
"""

import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from megatron.config.root import RunConfig
from megatron.engine.engine import DTYPES, Engine
from megatron.infer.stages import OnRanks
from megatron.jobs.generate import GenerationDefaults
from megatron.jobs.loading import DEFAULT_BATCH_SIZE, inference_compute_config
from megatron.messages import UserError, import_extra, notice
from megatron.model import LanguageModel
from megatron.parallel.host_group import HostGroup
from megatron.parallel.mesh import Axis
from megatron.parallel.randomness import keeping_torch_state
from megatron.tokenizer import Tokenizer
from megatron.transfers import transferring

_REQUESTS = ("loglikelihood", "loglikelihood_rolling", "generate_until")


class _Stopped(UserError):
    pass


class TaskScores:
    """All ranks make the same calls. The tasks get a dry run at start-up, so that a mistake costs no training."""

    def __init__(
        self,
        stack: ExitStack,
        config: RunConfig,
        engine: Engine,
        tokenizer: Tokenizer,
        defaults: GenerationDefaults,
        ranks: HostGroup,
    ) -> None:
        import_extra("lm_eval", "eval", "`eval_tasks_interval`")
        from megatron.jobs.evaluate import load_tasks

        self._config = config
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._ranks = ranks
        self._folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._stage = _for_any_length(engine)
        self.rising: set[str] = set()
        """The scores for which higher is better."""
        tokenizer.save_huggingface(Path(self._folder))
        problem = None
        try:
            if ranks.rank == 0:
                metadata = dict.fromkeys(("pretrained", "tokenizer"), self._folder)
                with transferring():  # the tasks' datasets are downloaded
                    self._manager, self._tasks = load_tasks(config.evaluation.task_names, (), metadata)
                self._try_requests()
        except UserError as error:
            problem = str(error)
        problem = ranks.gather(problem)[0]
        if problem:
            raise UserError(problem)

    def measure(self, must_stop: Callable[[], bool]) -> dict[str, float] | None:
        """The scores by name. None if `must_stop`, which is asked before each forward pass, says so."""
        from megatron.jobs.evaluate import HarnessModel

        def before_pass() -> None:
            if must_stop():
                raise _Stopped

        training = self._config.training
        model = OnRanks(self._stage, DTYPES[self._config.compute.precision], before_pass)
        batch_size = training.train_micro_batch_size_per_gpu or DEFAULT_BATCH_SIZE
        answers = HarnessModel(model, self._tokenizer, Path(self._folder), self._defaults, batch_size, training.seed)
        with _keeping_random_state():
            outcome = self._lead(answers) if self._ranks.rank == 0 else self._follow(answers)
        self.rising = set(outcome["rising"])
        return outcome["scores"]

    def _try_requests(self) -> None:
        """A request that is refused now would be refused at every interval, and the run would end without scores."""
        from megatron.jobs.evaluate import DryRunModel

        seed = self._config.training.seed
        answers = DryRunModel(
            self._stage, self._tokenizer, Path(self._folder), self._defaults, DEFAULT_BATCH_SIZE, seed
        )
        try:
            with _keeping_random_state():
                self._evaluate(answers)
        except UserError as error:
            raise UserError(f"`eval_tasks` cannot be scored: {error}") from None
        except Exception as error:  # a task's code can raise anything
            if not answers.has_answered:  # a metric may fail on the made-up answers alone
                raise UserError(
                    f"`eval_tasks` cannot be scored: lm-evaluation-harness stopped: {type(error).__name__}: {error}\n"
                    "Check `eval_num_fewshot` and the task's file."
                ) from None

    def _evaluate(self, answers: Any) -> dict[str, Any]:
        from lm_eval import simple_evaluate

        keys = self._config.evaluation
        return simple_evaluate(
            model=answers,
            tasks=self._tasks,
            task_manager=self._manager,
            num_fewshot=keys.eval_num_fewshot,
            limit=keys.eval_tasks_limit,
            log_samples=False,
            bootstrap_iters=0,
        )

    def _lead(self, answers: Any) -> dict[str, Any]:
        """Rank 0's side: run the harness, and broadcast each list of requests and then the outcome."""
        from megatron.jobs.evaluate import flatten_scores

        def announced(kind: str, answer: Callable[[Sequence[Any]], Any], requests: Sequence[Any]) -> Any:
            self._ranks.gather({"kind": kind, "requests": [request.args for request in requests]})
            return answer(requests)

        for kind in _REQUESTS:
            setattr(answers, kind, partial(announced, kind, getattr(answers, kind)))
        outcome: dict[str, Any] = {"scores": {}, "rising": []}
        try:
            outcome["scores"], outcome["rising"] = flatten_scores(self._evaluate(answers))
        except _Stopped:
            outcome["scores"] = None
        except (UserError, AssertionError, ValueError) as error:  # such as logits that are not finite
            notice(f"warning: this step has no scores, and training goes on: {error}")
        return self._ranks.gather(outcome)[0]

    def _follow(self, answers: Any) -> dict[str, Any]:
        """The other ranks' side: answer rank 0's requests, until it sends the outcome."""
        while True:
            message = self._ranks.gather(None)[0]
            if "kind" not in message:
                return message
            with suppress(UserError, AssertionError, ValueError):  # rank 0 meets the same, and reports it
                getattr(answers, message["kind"])([SimpleNamespace(args=args) for args in message["requests"]])


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """The harness reseeds the global generators of Python, NumPy and torch."""
    with ExitStack() as stack:
        stack.enter_context(keeping_torch_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


def _for_any_length(engine: Engine) -> LanguageModel:
    """This rank's stage on the same weights, without context and sequence parallelism, which need the full length."""
    trained = engine.model
    mesh = replace(engine.mesh, context=Axis(), sequence_parallel=False)
    model = LanguageModel(trained.config, inference_compute_config(trained.compute), mesh)
    shared = trained.canonical_parameters()
    return model.materialize(lambda name, _: shared[name], engine.device, shared=shared).eval()
