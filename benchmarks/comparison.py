"""Times training in Deepy and in its baselines, one run at a time and each in a process of its own.

A variant is one of the trainers that a case compares: `DEEPY`, or one of `Case.baselines`. On a GPU, the host's work is
done ahead of time so that the device stays busy: all processes start and import at once, and all variants fill their
compile caches in parallel before the first is timed.
"""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.cases import Case
from benchmarks.harness import REHEARSAL, Job, RunFailed, TrainingJob, summarize_failure, write_random_data
from benchmarks.kernel_times import KernelTime, milliseconds_by_kind, read_kernel_times
from megatron.checkpoint.huggingface.config import write_config
from megatron.checkpoint.huggingface.families import FAMILIES

DEEPY = "deepy"


@dataclass(frozen=True)
class Timing:
    """The measurements of one run. gpu-results.json stores these fields by name."""

    rates: list[float]
    """Tokens per second in each window of steps. The first window includes compilation."""
    peak_gib: float
    host_gib: float
    remarks: list[str] = field(default_factory=list)
    """The code path that ran, and any fast path that was turned off."""
    kernels: list[KernelTime] = field(default_factory=list)
    """The profile of one extra step, after the timed ones."""

    @property
    def rate(self) -> float:
        """The median tokens per second, without the first window unless it is the only one."""
        return statistics.median(self.rates[1:] or self.rates)


PreparedRun = Callable[[float | None], Timing]
"""A process that has started, but uses the device only once this is called. The argument is a timeout in seconds."""


@dataclass
class Comparison:
    """The results of one case. gpu-results.json stores these fields by name."""

    timings: dict[str, list[Timing]] = field(default_factory=dict)
    """For each variant that succeeded, one timing per run."""
    failures: dict[str, str] = field(default_factory=dict)
    """For each variant that failed, the end of its output."""

    def rate(self, variant: str) -> float:
        return statistics.median(timing.rate for timing in self.timings[variant])

    def peak_gib(self, variant: str) -> float:
        return statistics.median(timing.peak_gib for timing in self.timings[variant])

    def ratios(self) -> tuple[float, float] | None:
        """Return Deepy's speed over the fastest baseline's, and its memory over the smallest baseline's."""
        baselines = self.timings.keys() - {DEEPY}
        if DEEPY not in self.timings or not baselines:
            return None
        speed_ratio = self.rate(DEEPY) / max(map(self.rate, baselines))
        memory_ratio = self.peak_gib(DEEPY) / min(map(self.peak_gib, baselines))
        return speed_ratio, memory_ratio


def compare(
    cases: Mapping[str, Case], runs: int, gpu: bool, timeout: float | None = None
) -> Iterator[tuple[str, Comparison]]:
    """Time each variant of each case `runs` times, alternating between variants, and yield each case's results.

    A variant is recorded as failed if it crashes, or has not finished `timeout` seconds after the comparison began.
    A baseline that is the same in several cases is measured only once.
    """
    deadline = None if timeout is None else time.monotonic() + timeout

    def seconds_left() -> float | None:
        if deadline is None:
            return None
        return max(deadline - time.monotonic(), 0)

    with tempfile.TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        distinct: dict[str, tuple[Case, str]] = {}
        for case in cases.values():
            for variant in (DEEPY, *case.baselines):
                distinct[_run_key(case, variant)] = (case, variant)

        prepared: dict[str, PreparedRun] = {}
        if gpu:
            for key, (case, variant) in distinct.items():
                prepared[key] = _prepare_run(case, variant, scratch, profile=True)
            _warm_compile_caches(list(distinct.values()), scratch, seconds_left())

        timings: dict[str, list[Timing]] = {key: [] for key in distinct}
        failures: dict[str, str] = {}
        for name, case in cases.items():
            run_keys = {variant: _run_key(case, variant) for variant in (DEEPY, *case.baselines)}
            for key in list(run_keys.values()) * runs:
                if key in failures or len(timings[key]) >= runs:
                    continue
                run = prepared.pop(key, None) or _prepare_run(*distinct[key], scratch, profile=gpu)
                try:
                    timings[key].append(run(seconds_left()))
                except RunFailed as error:
                    failures[key] = str(error)

            comparison = Comparison()
            for variant, key in run_keys.items():
                if key in failures:
                    comparison.failures[variant] = failures[key]
                else:
                    comparison.timings[variant] = timings[key]
            yield name, comparison


def describe(name: str, case: Case, comparison: Comparison) -> Iterator[str]:
    """Yield the lines that report one case."""
    yield f"{name}: {case.preset}, {case.length} tokens x micro-batch {case.micro_batch} x {case.accumulation}"
    for variant, timings in comparison.timings.items():
        rate = comparison.rate(variant)
        line = f"  {variant:<28}{rate:>10,.0f} tokens/s {comparison.peak_gib(variant):>7.2f} GiB"
        if len(timings) > 1:
            run_rates = ", ".join(f"{timing.rate:,.0f}" for timing in timings)
            line += f"   ({run_rates})"
        yield line
        for remark in timings[0].remarks:
            yield f"    {remark}"
        if timings[0].kernels:
            kinds = ", ".join(f"{kind} {ms:.1f}" for kind, ms in milliseconds_by_kind(timings[0].kernels).items())
            yield f"    of a step's {1e3 * case.step_tokens / rate:.1f} ms: {kinds}"
    for variant, error in comparison.failures.items():
        yield f"  {variant}: not measured: {summarize_failure(error)}"
    ratios = comparison.ratios()
    if ratios:
        speed, memory = ratios
        target = f" (target {case.target}x)" if case.target else ""
        yield f"  {speed:.2f}x the fastest peer's speed{target}, in {memory:.2f}x the smallest one's memory"


def baseline_job(case: Case, variant: str) -> dict[str, Any]:
    """Return the JSON argument of a baseline's process. Its "config" is a Hugging Face model config."""
    config = case.config
    model = config.model
    if case.family:
        hf_config = write_config(FAMILIES[case.family], model)
    else:
        if not model.gated:
            model_type = "gpt_neox"
        elif model.use_bias_in_attn_linear:
            model_type = "qwen2"
        else:
            model_type = "llama"
        hf_config = {
            "model_type": model_type,
            "vocab_size": model.vocab_rows,
            "hidden_size": model.hidden_size,
            "intermediate_size": model.mlp_width,
            "num_hidden_layers": model.num_layers,
            "num_attention_heads": model.num_attention_heads,
            "num_key_value_heads": model.kv_heads,
            "max_position_embeddings": case.length,
            "tie_word_embeddings": not model.no_weight_tying,
        }
    return {
        "config": hf_config,
        "variant": variant,
        "length": case.length,
        "micro_batch": case.micro_batch,
        "accumulation": case.accumulation,
        "windows": case.windows,
        "window_steps": case.window_steps,
        "recompute": config.compute.checkpoint_activations,
        "bfloat16": config.compute.precision == "bfloat16",
    }


def _run_key(case: Case, variant: str) -> str:
    """Return a key that is equal for runs that do the same work."""
    if variant == DEEPY:
        return json.dumps([case.preset, case.deepy_keys])
    return json.dumps(baseline_job(case, variant))


def _prepare_run(case: Case, variant: str, scratch: Path, profile: bool) -> PreparedRun:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    env = {
        # With a shared cache, Inductor would give one variant the graph built for another's attention kernel.
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / variant),
        "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", str(scratch / "triton")),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # each worker would import torch again
    }
    if variant == DEEPY:
        return _prepare_deepy(case, folder, env, profile and REHEARSAL not in os.environ)
    return _prepare_baseline(case, variant, folder, env)


def _prepare_deepy(case: Case, folder: Path, env: dict[str, str], profile: bool) -> PreparedRun:
    keys = case.deepy_keys | write_random_data(folder, case.length, 4 * case.micro_batch * case.accumulation)
    if profile:
        extra_step = case.steps + 1
        keys |= {
            "profile": True,
            "train_iters": extra_step,
            "profile_step_start": extra_step,
            "profile_step_stop": extra_step,
        }
    job = TrainingJob(folder, keys, case.preset, env)

    def run(timeout: float | None) -> Timing:
        result = job.run(timeout)
        fallbacks = [note for note in result.lines("note: ") if "does without" in note]
        return Timing(
            rates=list(result.curve("train/tokens_per_second").values())[: case.windows],
            peak_gib=result.last("train/peak_memory_gib"),
            host_gib=result.peak_resident_gib,
            remarks=result.lines("path: ") + fallbacks,
            kernels=read_kernel_times(next(folder.glob("profile-*.json"))) if profile else [],
        )

    return run


def _prepare_baseline(case: Case, variant: str, folder: Path, env: dict[str, str]) -> PreparedRun:
    result_path = folder / "result.json"
    module = "torchtitan_baseline" if variant.startswith("torchtitan") else "transformers_baseline"
    argument = json.dumps(baseline_job(case, variant) | {"result": str(result_path)})
    job = Job(f"benchmarks.{module}", [argument], env)

    def run(timeout: float | None) -> Timing:
        job.run(timeout)
        return Timing(**json.loads(result_path.read_text()), host_gib=job.peak_resident_gib)

    return run


def _warm_compile_caches(variants: list[tuple[Case, str]], scratch: Path, timeout: float | None) -> None:
    """Compile all variants in parallel, each by one step of a one-layer model. Compiling is the host's work."""

    def compile_variant(case: Case, variant: str) -> None:
        one_layer = replace(case, accumulation=1, windows=1, window_steps=1, keys=case.keys | {"num_layers": 1})
        with suppress(RunFailed):  # the timed run then compiles for itself, or reports the error
            run = _prepare_run(one_layer, variant, scratch, profile=False)
            run(timeout)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_variant, *zip(*variants, strict=True)))
    # Discard autotuning's choices, because it timed the candidates on a shared GPU.
    for path in scratch.rglob("*.best_config"):
        path.unlink()
