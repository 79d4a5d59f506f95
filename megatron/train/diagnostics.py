"""Optional diagnostics of a training run, each turned on by a logging key.

`Diagnostics` logs histograms, the parameter norm, generated samples, the model's graph and the embeddings.
`StepProfiler` writes a torch profiler trace of chosen steps.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from megatron.checkpoint.stored import WEIGHTS
from megatron.config.schema.run import RunConfig
from megatron.config.schema.training import LoggingConfig
from megatron.engine.engine import Engine
from megatron.jobs.prompts import with_line_break
from megatron.messages import notice
from megatron.model import LanguageModel
from megatron.parallel.mesh import HostGroup
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.control import encode_prompt
from megatron.tracking.reporter import Reporter
from megatron.tracking.trackers import Histogram

# Histogram bins are the same on every rank, so that their counts add up: 8 per decade from 1e-12 to 1e4, in both signs.
_MAGNITUDES = torch.logspace(-12, 4, 129)
_EDGES = torch.cat([-_MAGNITUDES.flip(0), _MAGNITUDES])
_CHUNK_ELEMENTS = 2**24
_NEED_WHOLE_MODEL = ("log_sample_prompts", "log_model_graph", "log_embeddings")
SAMPLE_TOKENS = 64
MAX_EMBEDDINGS = 10_000
TOP_KERNELS = 15  # rows in the profiler's printed table


class Diagnostics:
    """Sends diagnostics to the trackers. All ranks make the same calls, and only rank 0 has a reporter."""

    def __init__(
        self, config: RunConfig, engine: Engine, tokenizer: Tokenizer, ranks: HostGroup, reporter: Reporter | None
    ) -> None:
        self._config = config.logging
        self._engine = engine
        self._tokenizer = tokenizer
        self._prompts = list(config.logging.log_sample_prompts)
        if config.generation.prompt_line_break:
            self._prompts = list(map(with_line_break, self._prompts))
        self._ranks = ranks
        self._reporter = reporter
        model = engine.model
        mesh = engine.mesh
        # A rank holds the whole model under data parallelism alone, except under ZeRO-3, whose parameters are empty.
        is_data_parallel_only = mesh.world.size == mesh.data.size and mesh.expert.size == 1
        self._whole_model: LanguageModel | None = None
        if is_data_parallel_only and all(parameter.numel() for parameter in model.parameters()):
            self._whole_model = model
        else:
            ignored = [key for key in _NEED_WHOLE_MODEL if getattr(self._config, key)]
            if ignored:
                notice(f"ignored, because no rank holds the whole model in this layout: {', '.join(ignored)}.")

    @contextmanager
    def log_histograms(self, step: int) -> Iterator[None]:
        """Wrap a training step, and log histograms of its gradients and of the updated weights.

        Each rank summarises only the shards that it owns, so no tensor is gathered.
        """
        interval = self._config.log_histograms_interval
        if not interval or step % interval:
            yield
            return
        parts: list[tuple[str, list[float]]] = []
        with self._engine.observe_gradients(
            lambda name, values: parts.extend(_summarize_chunks(f"gradients/{name}", values))
        ):
            yield
        for fragment in self._engine.state.fragments(with_optimizer=False):
            parts.extend(_summarize_chunks(f"weights/{fragment.name}", fragment.tensors[WEIGHTS].float()))
        by_name: dict[str, list[list[float]]] = {}
        for rank_parts in self._ranks.gather(parts):
            for name, summary in rank_parts:
                by_name.setdefault(name, []).append(summary)
        if self._reporter:
            self._reporter.histograms(step, {name: _merge_summaries(rows) for name, rows in by_name.items()})

    def parameter_norm(self) -> dict[str, float]:
        """Return the L2 norm of the weights as a metric, if `log_param_norm` is set. This is a collective."""
        if not self._config.log_param_norm:
            return {}
        squares = torch.zeros((), dtype=torch.float64, device=self._engine.device)
        for fragment in self._engine.state.fragments(with_optimizer=False):
            squares += fragment.tensors[WEIGHTS].float().square().sum().to(squares.device)
        return {"train/param_norm": self._engine.mesh.world.all_reduce_(squares).sqrt().item()}

    def log_samples(self, step: int) -> None:
        """Log the model's continuation of each of `log_sample_prompts`."""
        if not (self._prompts and self._reporter and self._whole_model):
            return
        from megatron.infer.generation import generate_tokens

        tokenizer = self._tokenizer
        prompts = self._prompts
        context_length = self._whole_model.config.max_position_embeddings
        max_new_tokens = min(SAMPLE_TOKENS, context_length // 2)
        prompt_room = context_length - max_new_tokens
        # A long prompt keeps its end, and an empty one becomes the end-of-document token.
        encoded = [encode_prompt(tokenizer, prompt)[-prompt_room:] or [tokenizer.eod_id] for prompt in prompts]
        continuations = generate_tokens(
            self._whole_model.eval(),
            encoded,
            max_new_tokens=max_new_tokens,
            eod_id=tokenizer.eod_id,
            vocab_size=tokenizer.vocab_size,
        )
        for number, (prompt, tokens) in enumerate(zip(prompts, continuations, strict=True)):
            self._reporter.text(step, f"samples/{number}", prompt + tokenizer.decode(tokens))

    def log_graph(self) -> None:
        """Log the model's graph, traced on a short input."""
        if self._config.log_model_graph and self._reporter and self._whole_model:
            length = min(8, self._whole_model.config.max_position_embeddings)
            with torch.no_grad():
                tokens = torch.zeros(1, length, dtype=torch.int64, device=self._engine.device)
                self._reporter.graph(self._whole_model.eval(), tokens)

    def log_embeddings(self, step: int) -> None:
        """Log the first tokens' input embeddings, labelled with their text."""
        if self._config.log_embeddings and self._reporter and self._whole_model:
            count = min(self._tokenizer.vocab_size, self._whole_model.config.vocab_rows, MAX_EMBEDDINGS)
            matrix = self._whole_model.canonical_parameters()["embed.weight"][:count].detach().float().cpu()
            self._reporter.embeddings(step, matrix, [self._tokenizer.decode([token]) for token in range(count)])


class StepProfiler:
    """Profiles the steps from `profile_step_start` to `profile_step_stop`, on the rank that is given a folder."""

    def __init__(self, config: LoggingConfig, folder: Path | None, say: Callable[[str], None]) -> None:
        self._steps = range(0)
        if config.profile:
            self._steps = range(config.profile_step_start, config.profile_step_stop + 1)
        self._folder = folder
        self._say = say
        self._profile: profile | None = None

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        """Wrap a training step, starting the profiler before the first chosen step and stopping it after the last."""
        if self._folder is not None and step in self._steps and self._profile is None:
            activities = [ProfilerActivity.CPU]
            if torch.cuda.is_available():
                activities.append(ProfilerActivity.CUDA)
            self._profile = profile(activities=activities)
            self._profile.start()
        yield
        if self._steps and step == self._steps[-1]:
            self.finish()

    def finish(self) -> None:
        """If the profiler is running, stop it, write the trace, and print the most expensive kernels."""
        if self._profile is None or self._folder is None:
            return
        finished = self._profile
        self._profile = None
        finished.stop()
        self._folder.mkdir(parents=True, exist_ok=True)
        trace = self._folder / f"profile-from-step-{self._steps[0]}.json"
        finished.export_chrome_trace(str(trace))
        order = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
        self._say(finished.key_averages().table(sort_by=order, row_limit=TOP_KERNELS))
        self._say(f"wrote the trace {trace}; Perfetto and chrome://tracing open it")


def _summarize_chunks(name: str, values: Tensor) -> Iterator[tuple[str, list[float]]]:
    """Yield `name` with each chunk's summary: its minimum, maximum, sum and sum of squares, then each bin's count."""
    inner_edges = _EDGES[1:-1].to(values.device)
    for chunk in values.split(_CHUNK_ELEMENTS):
        counts = torch.bucketize(chunk, inner_edges).bincount(minlength=len(_EDGES) - 1)
        moments = torch.stack([chunk.min(), chunk.max(), chunk.sum(), chunk.square().sum()])
        yield name, [*moments.tolist(), *counts.tolist()]


def _merge_summaries(summaries: list[list[float]]) -> Histogram:
    """Merge the summaries of all chunks and ranks, and drop the empty bins at both ends."""
    table = torch.tensor(summaries, dtype=torch.float64)  # [chunks, 4 + bins]
    total, squares, *counts = table[:, 2:].sum(0).tolist()
    used = [index for index, count in enumerate(counts) if count]
    return Histogram(
        edges=_EDGES[used[0] : used[-1] + 2].tolist(),
        counts=counts[used[0] : used[-1] + 1],
        min=table[:, 0].min().item(),
        max=table[:, 1].max().item(),
        sum=total,
        sum_squares=squares,
        n=int(sum(counts)),
    )
