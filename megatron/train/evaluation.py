"""Evaluation during training.

`Validator` measures the loss on held-out data: overall, per source, per byte and by position. `TaskEvaluator` scores
the weights that are being trained on lm-evaluation-harness's tasks, in the run's own parallel layout.
"""

import math
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron.config.schema.run import RunConfig
from megatron.data.batch import Batch, EvalSource, StepData
from megatron.engine.engine import Engine
from megatron.jobs.loading import DEFAULT_BATCH_SIZE, GenerationDefaults
from megatron.messages import UserError, import_extra, notice
from megatron.objectives.base import Terms
from megatron.parallel.mesh import HostGroup
from megatron.parallel.randomness import preserve_torch_state
from megatron.tokenizer.base import Tokenizer
from megatron.transfers import transferring

# The methods through which lm-evaluation-harness calls a model.
_REQUEST_TYPES = ("loglikelihood", "loglikelihood_rolling", "generate_until")

Fetch = Callable[[Iterator[StepData], str], StepData]
"""Takes the next step's micro-batches from a loader. The string tells the watchdog what they are for."""


class Validator:
    """Evaluates the objective's metrics on the `valid` and `test` splits."""

    def __init__(self, engine: Engine, config: RunConfig, tokenizer: Tokenizer) -> None:
        self._engine = engine
        self._config = config
        self._tokenizer = tokenizer
        self._cached_bytes: dict[str, Tensor] = {}
        """Each source's weighted byte count, for the splits that read the same samples each time."""

    def measure(self, split: EvalSource, name: str, window: int, fetch: Fetch) -> dict[str, float]:
        """Evaluate one window of a split, and return the metrics as `<name>/loss` and so on. This is a collective.

        Each metric is a weighted sum over a count, and both are all-reduced before the division.
        """
        engine = self._engine
        mesh = engine.mesh
        training = self._config.training
        length = split.seq_length
        source_weights = torch.tensor(split.sample_weights, dtype=torch.float64, device=engine.device)  # [sources]
        metrics = engine.objective.metrics

        # [metrics + 1, sources]: a row for each metric's sum, with the loss first, and last their count.
        by_source = torch.zeros(len(metrics) + 1, len(split.source_names), dtype=torch.float64, device=engine.device)
        # [2, seq]: the loss's sum and its count.
        by_position = torch.zeros(2, length, dtype=torch.float64, device=engine.device)
        byte_counts = torch.zeros_like(source_weights)
        has_bits_per_byte = engine.objective.is_cross_entropy
        # Every context rank holds the whole batch, so only the first counts its bytes.
        counts_bytes = has_bits_per_byte and name not in self._cached_bytes and mesh.context.is_first

        def add(batch: Batch, terms: Terms, weights: Tensor) -> None:
            # Terms and weights are [batch, seq / cp], or [batch, 1] where a loss belongs to a whole sample.
            weights = weights * source_weights[batch.source_ids, None]
            sums = torch.stack([*(terms[metric] * weights for metric in metrics), weights])
            by_source.index_add_(1, batch.source_ids, sums.sum(2))  # adds [metrics + 1, batch]
            if counts_bytes:
                row_bytes = self._label_bytes(batch).to(source_weights)
                byte_counts.index_add_(0, batch.source_ids, row_bytes * source_weights[batch.source_ids])
            if training.eval_position_buckets and batch.lengths is None:
                # Under document masking, the position that matters is the one within the document.
                positions = batch.positions
                if positions is None:
                    positions = torch.arange(length, device=weights.device)
                positions = mesh.context.shard(positions, -1).expand_as(weights).flatten()  # [batch * seq / cp]
                by_position.index_add_(1, positions, sums.flatten(1))

        steps = split.read(window)
        for index in range(split.num_steps):
            engine.eval_step(fetch(steps, f"{name} batch {index + 1}").batches, add)
        mesh.world.all_reduce_(by_source)

        # Each total is [2]: a numerator and a denominator.
        totals = {f"{name}/{metric}": by_source[[row, -1]].sum(1) for row, metric in enumerate(metrics)}
        per_source = {"loss": by_source[[0, -1]]}  # each [2, sources]
        if has_bits_per_byte:
            total_bytes = self._total_bytes(split, name, byte_counts)
            per_source["bits_per_byte"] = torch.stack([by_source[0] / math.log(2), total_bytes])  # nats to bits
        source_names = self._reported_sources(split, name)
        for metric, ratio in per_source.items():
            totals[f"{name}/{metric}"] = ratio.sum(1)
            for column, source in enumerate(source_names):
                totals[f"{name}/{metric}/{source}"] = ratio[:, column]

        if training.eval_position_buckets:
            mesh.world.all_reduce_(by_position)
            totals |= _sum_position_buckets(name, by_position, training.eval_position_buckets)
        return {metric: (total[0] / total[1]).item() for metric, total in totals.items() if total[1] > 0}

    def _total_bytes(self, split: EvalSource, name: str, local_bytes: Tensor) -> Tensor:
        """Return each source's bytes over all ranks. Counting means decoding, so a fixed split's are cached."""
        if name in self._cached_bytes:
            return self._cached_bytes[name]
        total_bytes = self._engine.mesh.world.all_reduce_(local_bytes)
        if split.is_fixed:
            self._cached_bytes[name] = total_bytes
        return total_bytes

    def _reported_sources(self, split: EvalSource, name: str) -> Sequence[str]:
        """Return the sources that get metrics of their own. A single source gets them only if the user named it."""
        data = self._config.data
        given_names = getattr(data, f"{data.source_split(name)}_data_names")
        if given_names:
            return given_names
        if len(split.source_names) > 1:
            return split.source_names
        return ()

    def _label_bytes(self, batch: Batch) -> Tensor:
        """Return the UTF-8 bytes of each row's unmasked labels, as [batch]. The end-of-document token has none."""
        labels = batch.labels.cpu()
        counted = (batch.loss_weights.cpu() != 0) & (labels != self._tokenizer.eod_id)
        texts = (self._tokenizer.decode(row[mask].tolist()) for row, mask in zip(labels, counted, strict=True))
        # A sample's edge can cut a character. Each piece is decoded as U+FFFD, and counts as one byte.
        return torch.tensor([len(text.replace("\ufffd", "?").encode()) for text in texts])


class TaskEvaluator:
    """Runs `eval_tasks` on the weights in the engine. All ranks make the same calls.

    Only rank 0 runs the harness. It broadcasts each list of requests, and all ranks then run the model on it together.
    The tasks get a dry run at start-up, so that a mistake in them costs no training.
    """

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
        self._engine = engine
        self._model = engine.inference_model()  # for the dry run, which is on rank 0 alone and so never calls it
        self.higher_is_better: set[str] = set()
        """The scores for which higher is better."""
        tokenizer.save_huggingface(Path(self._folder))
        problem = None
        try:
            if ranks.rank == 0:
                metadata = dict.fromkeys(("pretrained", "tokenizer"), self._folder)
                with transferring():  # the tasks' datasets are downloaded
                    self._manager, self._tasks = load_tasks(config.evaluation.task_names, (), metadata)
                self._dry_run()
        except UserError as error:
            problem = str(error)
        problem = ranks.gather(problem)[0]
        if problem:
            raise UserError(problem)

    def measure(self, should_stop: Callable[[], bool]) -> dict[str, float] | None:
        """Return the scores by name, or None if `should_stop`, which is asked before each forward pass, says so."""
        from megatron.jobs.evaluate import HarnessModel

        def before_pass() -> None:
            if should_stop():
                raise _Stopped

        training = self._config.training
        model = self._engine.inference_model(before_pass)
        batch_size = training.train_micro_batch_size_per_gpu or DEFAULT_BATCH_SIZE
        harness_model = HarnessModel(
            model, self._tokenizer, Path(self._folder), self._defaults, batch_size, training.seed
        )
        with _preserve_random_state():
            if self._ranks.rank == 0:
                outcome = self._run_as_leader(harness_model)
            else:
                outcome = self._run_as_follower(harness_model)
        self.higher_is_better = set(outcome["higher_is_better"])
        return outcome["scores"]

    def _dry_run(self) -> None:
        """Run the tasks with dummy results, to find requests that the model would refuse.

        Such a request would be refused at every interval, and the run would end without scores.
        """
        from megatron.jobs.evaluate import DryRunModel

        seed = self._config.training.seed
        harness_model = DryRunModel(
            self._model, self._tokenizer, Path(self._folder), self._defaults, DEFAULT_BATCH_SIZE, seed
        )
        try:
            with _preserve_random_state():
                self._run_harness(harness_model)
        except UserError as error:
            raise UserError(f"`eval_tasks` cannot be scored: {error}") from None
        except Exception as error:  # a task's code can raise anything
            if not harness_model.has_answered:  # a metric may fail merely because the results are dummies
                raise UserError(
                    f"`eval_tasks` cannot be scored: lm-evaluation-harness stopped: {type(error).__name__}: {error}\n"
                    "Check `eval_num_fewshot` and the task's file."
                ) from None

    def _run_harness(self, harness_model: Any) -> dict[str, Any]:
        from lm_eval import simple_evaluate

        evaluation = self._config.evaluation
        return simple_evaluate(
            model=harness_model,
            tasks=self._tasks,
            task_manager=self._manager,
            num_fewshot=evaluation.eval_num_fewshot,
            limit=evaluation.eval_tasks_limit,
            log_samples=False,
            bootstrap_iters=0,
        )

    def _run_as_leader(self, harness_model: Any) -> dict[str, Any]:
        """On rank 0: run the harness, and broadcast each list of requests and then the outcome."""
        from megatron.jobs.evaluate import flatten_scores

        def broadcast_and_answer(kind: str, answer: Callable[[Sequence[Any]], Any], requests: Sequence[Any]) -> Any:
            self._ranks.gather({"kind": kind, "requests": [request.args for request in requests]})
            return answer(requests)

        for kind in _REQUEST_TYPES:
            setattr(harness_model, kind, partial(broadcast_and_answer, kind, getattr(harness_model, kind)))
        outcome: dict[str, Any] = {"scores": {}, "higher_is_better": []}
        try:
            outcome["scores"], outcome["higher_is_better"] = flatten_scores(self._run_harness(harness_model))
        except _Stopped:
            outcome["scores"] = None
        except (UserError, AssertionError, ValueError) as error:  # such as logits that are not finite
            notice(f"warning: this step has no scores, and training goes on: {error}")
        return self._ranks.gather(outcome)[0]

    def _run_as_follower(self, harness_model: Any) -> dict[str, Any]:
        """On the other ranks: take part in rank 0's requests, until it sends the outcome."""
        while True:
            message = self._ranks.gather(None)[0]
            if "kind" not in message:
                return message
            requests = [SimpleNamespace(args=args) for args in message["requests"]]
            with suppress(UserError, AssertionError, ValueError):  # rank 0 gets the same error, and reports it
                getattr(harness_model, message["kind"])(requests)


class _Stopped(UserError):
    """Unwinds the harness when the run is asked to stop."""


def _sum_position_buckets(name: str, by_position: Tensor, num_buckets: int) -> dict[str, Tensor]:
    """Sum `by_position`, [2, seq], over equal ranges of positions. Return a [2] for each range, by its metric name."""
    length = by_position.shape[1]
    edges = [length * bucket // num_buckets for bucket in range(num_buckets + 1)]
    totals = {}
    for first, end in pairwise(edges):
        totals[f"{name}/loss_by_position/{first}-{end - 1}"] = by_position[:, first:end].sum(1)
    return totals


@contextmanager
def _preserve_random_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch on exit, because the harness reseeds them."""
    with ExitStack() as stack:
        stack.enter_context(preserve_torch_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield
