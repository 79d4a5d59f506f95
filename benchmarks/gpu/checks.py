"""Whether Deepy computes rightly on this GPU. Nothing here is timed, so the checks share the device."""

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

from benchmarks.convergence import PLAIN
from benchmarks.harness import ROOT, Job, Run, RunFailed, Training, as_flags, gist

PRESET, STEPS, FIRST_STEPS = "pythia/70M", 300, 30
ON_THE_SAMPLE = {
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
# The keys of a path, and by how much its last validation loss may differ from the plain path's in bfloat16.
PATHS: dict[str, tuple[dict[str, Any], float]] = {
    "fast bfloat16": ({}, 0.005),
    "fp16": ({"precision": "fp16"}, 0.005),
    "FP8": ({"fp8": True}, 0.01),
}
RECOMPUTE = {"checkpoint_activations": True, "checkpoint_in_cpu": True, "mlp_tile_tokens": 512}
# These compute the same step in another way, so their first losses must be the plain path's too.
SAME_STEP: dict[str, dict[str, Any]] = {
    "TF32": {"precision": "fp32", "tf32": True},
    "ZeRO-3": {"zero_optimization": {"stage": 3}, "checkpoint_activations": True},
    "offload": {**RECOMPUTE, "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}},
    "selective recomputation": {**RECOMPUTE, "recompute_granularity": "selective"},
}
LLAMA = {"activation": "swiglu", "norm": "rmsnorm", "gpt_j_residual": False, "rotary_pct": 1, "num_kv_heads": 2}
# These train another model, whose loss must fall.
OTHER_STEP: dict[str, dict[str, Any]] = {
    "Muon with document masks": {**LLAMA, "document_masking": True, "optimizer.type": "Muon"},
    "dropout": {"attention_dropout": 0.1, "hidden_dropout": 0.1},
    "experts": {**LLAMA, "moe_num_experts": 8, "moe_top_k": 2, "moe_router_type": "topk", "moe_loss_coeff": 0.01},
    "recurrent mixers": {**LLAMA, "attention_config": ["mamba", "gated_delta_net", "rwkv"]},
}
SAME_STEP_TOLERANCE, LEAST_FALL = 0.005, 0.5
SHARING = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


@dataclass(frozen=True)
class Outcome:
    passed: bool
    summary: str
    output: str = ""


def run_checks(seconds: float) -> Iterator[tuple[str, Outcome]]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        checks = _Checks(Path(folder), time.monotonic() + seconds, pool)
        names = {pool.submit(_caught, check): name for name, check in checks.by_name().items()}
        for done in as_completed(names):
            yield names[done], done.result()


def _caught(check: Callable[[], Outcome]) -> Outcome:
    try:
        return check()
    except RunFailed as error:
        return Outcome(False, gist(str(error)), str(error))
    except Exception as error:
        return Outcome(False, repr(error), traceback.format_exc())


class _Checks:
    def __init__(self, folder: Path, end: float, pool: ThreadPoolExecutor) -> None:
        self._folder, self._end = folder, end
        self._plain: Future[Run] = pool.submit(self._train, "plain", PLAIN)

    def by_name(self) -> dict[str, Callable[[], Outcome]]:
        return {
            "resume, export, generate and score": self._life_of_a_run,
            "GPU tests": self._tests,
            "quick start": self._quick_start,
            "doctor": self._doctor,
            "LoRA and DPO": self._tuning,
            **{name: partial(self._path, name, *path) for name, path in PATHS.items()},
            **{name: partial(self._same_step, name, keys) for name, keys in SAME_STEP.items()},
            **{name: partial(self._other_step, name, keys) for name, keys in OTHER_STEP.items()},
        }

    def _doctor(self) -> Outcome:
        output = self._run("megatron.run", "doctor", "--set=num_gpus=1")
        verdict = next(line for line in output.splitlines() if line.startswith("verdict"))
        return Outcome(verdict == "verdict: training works here.", verdict, output)

    def _tests(self) -> Outcome:
        folders = [ROOT / "tests/kernels", ROOT / "tests/model"]
        arguments = ["-q", "-m", "gpu", "--numprocesses", 3, "--tb=short", *folders]
        output = Job("pytest", arguments, SHARING | {"COLUMNS": "120"}).run(self._left())
        summary = output.strip().splitlines()[-1]
        return Outcome("passed" in summary, summary, output)

    def _quick_start(self) -> Outcome:
        save, export = self._folder / "tiny", self._folder / "tiny-hf"
        run = Training(save, {"save": save, "num_gpus": 1}, "tiny", SHARING).run(self._left())
        self._run("megatron.run", "export", "--input_dir", save, "--output_dir", export)
        text = self._run("megatron.run", "generate", "--model", export, "--prompt", "Elizabeth was")
        return _fell(run, "valid/loss", text)

    def _path(self, name: str, keys: dict[str, Any], tolerance: float) -> Outcome:
        return self._beside_plain(self._train(name, keys), "valid/loss", STEPS, tolerance)

    def _same_step(self, name: str, keys: dict[str, Any]) -> Outcome:
        run = self._train(name, keys | {"exit_interval": FIRST_STEPS})
        return self._beside_plain(run, "train/loss", FIRST_STEPS, SAME_STEP_TOLERANCE)

    def _other_step(self, name: str, keys: dict[str, Any]) -> Outcome:
        return _fell(self._train(name, keys | {"exit_interval": FIRST_STEPS}), "train/loss")

    def _life_of_a_run(self) -> Outcome:
        save, export, scores, samples = (self._folder / name for name in ("run", "hf", "scores", "samples.jsonl"))
        keys = {"save": save, "exit_interval": STEPS // 2}
        stopped, resumed = self._train("resumed", keys), self._train("resumed", keys)
        losses = self._beside_plain(resumed, "valid/loss", STEPS, PATHS["fast bfloat16"][1])
        texts, paragraphs = self._folder / "texts.jsonl", _paragraphs()
        texts.write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs[100:116]))
        sampling = as_flags({"sample_output_file": samples, "maximum_tokens": 32})
        jobs = [
            Job("megatron.run", arguments, SHARING)
            for arguments in (
                ["export", "--input_dir", save, "--output_dir", export],
                ["generate", "--model", save, "--prompt", "It is a truth", "--prompt", "She", *sampling],
                ["score", "--model", save, "--input", texts, "--output", scores, "--num-gpus", 1],
            )
        ]
        jobs.append(Job("benchmarks.gpu.oracle", [export, samples, scores], SHARING))
        outputs = [job.run(self._left()) for job in jobs]
        passed = losses.passed and bool(resumed.lines("resuming from"))
        summary = f"{losses.summary}; {outputs[-1].strip().splitlines()[-1]}"
        return Outcome(passed, summary, "".join([stopped.output, resumed.output, *outputs]))

    def _tuning(self) -> Outcome:
        """Adapters learn a new text, and then the whole model learns to prefer words in their order."""
        base, tuned, pairs = (self._folder / name for name in ("base", "adapted", "pairs"))
        self._train("base", {"save": base, "exit_interval": FIRST_STEPS})
        keys = {"load": base, "finetune": True, "train_iters": FIRST_STEPS, "eval_at_start": True}
        adapted = self._train("LoRA", keys | {"lora_rank": 16, "optimizer.params.lr": 3e-3, "save": tuned})
        with pairs.with_suffix(".jsonl").open("w") as file:
            for words in filter(lambda words: len(words) > 40, map(str.split, _paragraphs())):
                sides = {"prompt": words[:20], "chosen": words[20:40], "rejected": sorted(words[20:40])}
                print(json.dumps({name: " ".join(side) for name, side in sides.items()}), file=file)
        fields = [f"--{name}-field={name}" for name in ("prompt", "chosen", "rejected")]
        self._run(
            "megatron.run", "preprocess", "--input", file.name, "--vocab-file", tuned, "--output-prefix", pairs, *fields
        )
        aligned = self._train("DPO", keys | {"load": tuned, "train_impl": "dpo", "data_path": pairs, "seq_length": 128})
        outcomes = [_fell(adapted, "valid/loss", fall=0.01), _fell(aligned, "valid/loss", fall=0.1)]
        summary = "; ".join(outcome.summary for outcome in outcomes)
        return Outcome(all(outcome.passed for outcome in outcomes), summary, adapted.output + aligned.output)

    def _beside_plain(self, run: Run, name: str, step: int, tolerance: float) -> Outcome:
        ours, plain = (side.curve(name).get(step, math.nan) for side in (run, self._plain.result()))
        summary = f"{name} at step {step} is {ours:.4f}, and {plain:.4f} on the plain path ({ours / plain - 1:+.2%})"
        return _unless_it_fell_back(run, Outcome(abs(ours / plain - 1) <= tolerance, summary, run.output))

    def _train(self, name: str, keys: dict[str, Any]) -> Run:
        return Training(self._folder / name, ON_THE_SAMPLE | keys, PRESET, SHARING).run(self._left())

    def _run(self, module: str, *arguments: object) -> str:
        return Job(module, arguments, SHARING).run(self._left())

    def _left(self) -> float:
        return max(self._end - time.monotonic(), 0)


def _paragraphs() -> list[str]:
    return (ROOT / "configs/sample/austen.txt").read_text().split("\n\n")


def _fell(run: Run, name: str, more_output: str = "", fall: float = LEAST_FALL) -> Outcome:
    losses = list(run.curve(name).values()) or [math.nan]
    first, last = losses[0], losses[-1]
    passed = last < first - fall
    summary = f"{name} went from {first:.3f} to {last:.3f}"
    return _unless_it_fell_back(run, Outcome(passed, summary, run.output + more_output))


def _unless_it_fell_back(run: Run, outcome: Outcome) -> Outcome:
    """A run that leaves a faulty fast path out gets the right loss, but has not shown what was asked."""
    left_out = run.lines("note: this run does without ")
    return Outcome(False, f"it did without {left_out[0]}", outcome.output) if left_out else outcome
