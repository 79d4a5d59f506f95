"""Checks that Deepy computes correctly on this GPU. Nothing here is timed, so the checks run in parallel.

Most checks train Pythia-70M on the shipped sample, and compare its loss with that of a run on the plain path, which
uses plain attention, an unfused loss and no compilation.
"""

import json
import math
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.convergence import PLAIN_PATH
from benchmarks.harness import ROOT, Job, Run, RunFailed, TrainingJob, as_flags, summarize_failure

PRESET = "pythia/70M"
STEPS = 300
SHORT_RUN_STEPS = 30
SHORT_RUN_TOLERANCE = 0.005
MIN_LOSS_DROP = 0.5
SHARED_HOST_ENV = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
BASE_KEYS = {
    "data_path": "preset:sample/austen.txt",
    "text_split": "blank-line",
    "split": "94,6",
    "tokenizer_type": "HFTokenizer",
    "vocab_file": "preset:sample/tokenizer.json",
    "seq_length": 1024,
    "train_batch_size": 4,
    "train_micro_batch_size_per_gpu": 2,
    "train_iters": STEPS,
    "optimizer.params.lr": 3e-4,
    "min_lr": 3e-5,
    "warmup": 0.1,
    "eval_iters": 6,
    "log_interval": 10,
    "checkpoint_factor": None,
    "num_workers": 0,
    "num_gpus": 1,
}
# Each fast path's keys, and the relative tolerance of its last validation loss against the plain path in bfloat16.
FAST_PATHS: dict[str, tuple[dict[str, Any], float]] = {
    "fast bfloat16": ({}, 0.005),
    "fp16": ({"precision": "fp16"}, 0.005),
    "FP8": ({"fp8": True}, 0.01),
}
RECOMPUTE = {"checkpoint_activations": True, "checkpoint_in_cpu": True, "mlp_tile_tokens": 512}
# These compute the same step in another way, so their early losses must match the plain path's.
EQUIVALENT_CONFIGS: dict[str, dict[str, Any]] = {
    "TF32": {"precision": "fp32", "tf32": True},
    "ZeRO-3": {"zero_optimization": {"stage": 3}, "checkpoint_activations": True},
    "offload": {**RECOMPUTE, "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}},
    "selective recomputation": {**RECOMPUTE, "recompute_granularity": "selective"},
}
LLAMA = {"activation": "swiglu", "norm": "rmsnorm", "gpt_j_residual": False, "rotary_pct": 1, "num_kv_heads": 2}
# These train a different model, so their loss only has to fall.
OTHER_MODELS: dict[str, dict[str, Any]] = {
    "Muon with document masks": {**LLAMA, "document_masking": True, "optimizer.type": "Muon"},
    "dropout": {"attention_dropout": 0.1, "hidden_dropout": 0.1},
    "experts": {**LLAMA, "moe_num_experts": 8, "moe_top_k": 2, "moe_router_type": "topk", "moe_loss_coeff": 0.01},
    "recurrent mixers": {**LLAMA, "attention_config": ["mamba", "gated_delta_net", "rwkv"]},
}


@dataclass(frozen=True)
class Outcome:
    """The result of one check. gpu-results.json stores these fields by name."""

    passed: bool
    summary: str
    output: str = ""


def run_checks(timeout: float) -> Iterator[tuple[str, Outcome]]:
    """Run all checks within `timeout` seconds, and yield each one's name and outcome as it finishes."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        checks = _Checks(Path(folder), time.monotonic() + timeout, pool)
        names = {pool.submit(_run_check, check): name for name, check in checks.by_name().items()}
        for future in as_completed(names):
            yield names[future], future.result()


def _run_check(check: Callable[[], Outcome]) -> Outcome:
    """Run a check, and report any exception as a failure."""
    try:
        return check()
    except RunFailed as error:
        return Outcome(False, summarize_failure(str(error)), str(error))
    except Exception as error:
        return Outcome(False, repr(error), traceback.format_exc())


class _Checks:
    """The checks, which share a scratch folder, a deadline and one run on the plain path."""

    def __init__(self, folder: Path, deadline: float, pool: ThreadPoolExecutor) -> None:
        self._folder = folder
        self._deadline = deadline
        self._plain_run: Future[Run] = pool.submit(self._train, "plain", PLAIN_PATH)

    def by_name(self) -> dict[str, Callable[[], Outcome]]:
        checks: dict[str, Callable[[], Outcome]] = {
            "resume, export, generate and score": self._check_resume_and_inference,
            "GPU tests": self._check_gpu_tests,
            "quick start": self._check_quick_start,
            "doctor": self._check_doctor,
            "LoRA and DPO": self._check_lora_and_dpo,
        }
        for name, (keys, tolerance) in FAST_PATHS.items():
            checks[name] = partial(self._check_fast_path, name, keys, tolerance)
        for name, keys in EQUIVALENT_CONFIGS.items():
            checks[name] = partial(self._check_equivalent_config, name, keys)
        for name, keys in OTHER_MODELS.items():
            checks[name] = partial(self._check_other_model, name, keys)
        return checks

    def _check_doctor(self) -> Outcome:
        output = self._deepy("doctor", "--set=num_gpus=1")
        verdict = next(line for line in output.splitlines() if line.startswith("verdict"))
        return Outcome(verdict == "verdict: training works here.", verdict, output)

    def _check_gpu_tests(self) -> Outcome:
        folders = [ROOT / "tests/kernels", ROOT / "tests/model"]
        arguments = ["-q", "-m", "gpu", "--numprocesses", 3, "--tb=short", *folders]
        output = Job("pytest", arguments, SHARED_HOST_ENV | {"COLUMNS": "120"}).run(self._seconds_left())
        summary = output.strip().splitlines()[-1]
        return Outcome("passed" in summary, summary, output)

    def _check_quick_start(self) -> Outcome:
        save = self._folder / "tiny"
        export = self._folder / "tiny-hf"
        run = TrainingJob(save, {"save": save, "num_gpus": 1}, "tiny", SHARED_HOST_ENV).run(self._seconds_left())
        self._deepy("export", "--input_dir", save, "--output_dir", export)
        text = self._deepy("generate", "--model", export, "--prompt", "Elizabeth was")
        return _check_loss_fell(run, "valid/loss", extra_output=text)

    def _check_fast_path(self, name: str, keys: dict[str, Any], tolerance: float) -> Outcome:
        return self._compare_with_plain(self._train(name, keys), "valid/loss", STEPS, tolerance)

    def _check_equivalent_config(self, name: str, keys: dict[str, Any]) -> Outcome:
        run = self._train(name, keys | {"exit_interval": SHORT_RUN_STEPS})
        return self._compare_with_plain(run, "train/loss", SHORT_RUN_STEPS, SHORT_RUN_TOLERANCE)

    def _check_other_model(self, name: str, keys: dict[str, Any]) -> Outcome:
        run = self._train(name, keys | {"exit_interval": SHORT_RUN_STEPS})
        return _check_loss_fell(run, "train/loss")

    def _check_resume_and_inference(self) -> Outcome:
        """Stop a run halfway and resume it. Then compare its generated text and scores with `transformers`."""
        save = self._folder / "run"
        keys = {"save": save, "exit_interval": STEPS // 2}
        stopped = self._train("resumed", keys)
        resumed = self._train("resumed", keys)
        _, tolerance = FAST_PATHS["fast bfloat16"]
        loss_outcome = self._compare_with_plain(resumed, "valid/loss", STEPS, tolerance)

        export = self._folder / "hf"
        scores = self._folder / "scores"
        samples = self._folder / "samples.jsonl"
        texts = self._folder / "texts.jsonl"
        texts.write_text("".join(json.dumps({"text": text}) + "\n" for text in _sample_paragraphs()[100:116]))
        sampling_flags = as_flags({"sample_output_file": samples, "maximum_tokens": 32})
        commands: list[list[object]] = [
            ["export", "--input_dir", save, "--output_dir", export],
            ["generate", "--model", save, "--prompt", "It is a truth", "--prompt", "She", *sampling_flags],
            ["score", "--model", save, "--input", texts, "--output", scores, "--num-gpus", 1],
        ]
        # All jobs are created before the first runs, so that their imports overlap.
        jobs = [Job("megatron.run", command, SHARED_HOST_ENV) for command in commands]
        jobs.append(Job("benchmarks.gpu.reference", [export, samples, scores], SHARED_HOST_ENV))
        outputs = [job.run(self._seconds_left()) for job in jobs]

        passed = loss_outcome.passed and bool(resumed.lines("resuming from"))
        summary = f"{loss_outcome.summary}; {outputs[-1].strip().splitlines()[-1]}"
        return Outcome(passed, summary, "".join([stopped.output, resumed.output, *outputs]))

    def _check_lora_and_dpo(self) -> Outcome:
        """Train LoRA adapters on a base model, and then teach the whole model by DPO to prefer words in order."""
        base = self._folder / "base"
        adapted = self._folder / "adapted"
        self._train("base", {"save": base, "exit_interval": SHORT_RUN_STEPS})
        keys = {"load": base, "finetune": True, "train_iters": SHORT_RUN_STEPS, "eval_at_start": True}
        lora_run = self._train("LoRA", keys | {"lora_rank": 16, "optimizer.params.lr": 3e-3, "save": adapted})

        pairs = self._folder / "pairs"
        source = pairs.with_suffix(".jsonl")
        _write_preference_pairs(source)
        field_flags = ["--prompt-field=prompt", "--chosen-field=chosen", "--rejected-field=rejected"]
        self._deepy("preprocess", "--input", source, "--vocab-file", adapted, "--output-prefix", pairs, *field_flags)
        dpo_keys = {"load": adapted, "train_impl": "dpo", "data_path": pairs, "seq_length": 128}
        dpo_run = self._train("DPO", keys | dpo_keys)

        lora = _check_loss_fell(lora_run, "valid/loss", min_drop=0.01)
        dpo = _check_loss_fell(dpo_run, "valid/loss", min_drop=0.1)
        return Outcome(lora.passed and dpo.passed, f"{lora.summary}; {dpo.summary}", lora_run.output + dpo_run.output)

    def _compare_with_plain(self, run: Run, metric: str, step: int, tolerance: float) -> Outcome:
        loss = run.curve(metric).get(step, math.nan)
        plain_loss = self._plain_run.result().curve(metric).get(step, math.nan)
        difference = loss / plain_loss - 1
        summary = f"{metric} at step {step} is {loss:.4f}, and {plain_loss:.4f} on the plain path ({difference:+.2%})"
        return _fail_on_fallback(run, Outcome(abs(difference) <= tolerance, summary, run.output))

    def _train(self, name: str, keys: dict[str, Any]) -> Run:
        return TrainingJob(self._folder / name, BASE_KEYS | keys, PRESET, SHARED_HOST_ENV).run(self._seconds_left())

    def _deepy(self, *arguments: object) -> str:
        """Run a `deepy` command, and return its output."""
        return Job("megatron.run", arguments, SHARED_HOST_ENV).run(self._seconds_left())

    def _seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)


def _sample_paragraphs() -> list[str]:
    return (ROOT / "configs/sample/austen.txt").read_text().split("\n\n")


def _write_preference_pairs(path: Path) -> None:
    """Write pairs whose chosen response continues a paragraph, and whose rejected one has the same words sorted."""
    with path.open("w") as file:
        for paragraph in _sample_paragraphs():
            words = paragraph.split()
            if len(words) > 40:
                pair = {
                    "prompt": " ".join(words[:20]),
                    "chosen": " ".join(words[20:40]),
                    "rejected": " ".join(sorted(words[20:40])),
                }
                print(json.dumps(pair), file=file)


def _check_loss_fell(run: Run, metric: str, extra_output: str = "", min_drop: float = MIN_LOSS_DROP) -> Outcome:
    losses = list(run.curve(metric).values()) or [math.nan]
    passed = losses[-1] < losses[0] - min_drop
    summary = f"{metric} went from {losses[0]:.3f} to {losses[-1]:.3f}"
    return _fail_on_fallback(run, Outcome(passed, summary, run.output + extra_output))


def _fail_on_fallback(run: Run, outcome: Outcome) -> Outcome:
    """Fail a run that turned off a faulty fast path. Its loss is right, but says nothing about that path."""
    fallbacks = run.lines("note: this run does without ")
    if fallbacks:
        return Outcome(False, f"it did without {fallbacks[0]}", outcome.output)
    return outcome
