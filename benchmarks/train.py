"""Times the real `deepy train` loop beside tuned `transformers` baselines, on one GPU or on the CPU.

    python -m benchmarks.train [CASE ...] [--peers VARIANT ...] [--runs N] [--set key=value ...]

Each run has a process of its own, and the sides take turns. A run's rate is the median over windows of steps, after
the first window, which holds the compilation. A side's figure is the median of its runs.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import yaml

from benchmarks.harness import ROOT, RunFailed, random_data, train
from megatron.config.loading import read_settings
from megatron.config.root import build_config
from megatron.run.trainer.capabilities import has_bfloat16

COMPILED = ("compiled", "compiled+cudnn", "compiled+cudnn+fp32-sum")
CPU_PEERS = ("compiled", "compiled+no-engine")
SIX_SMOLLM2_BLOCKS = {
    "num_layers": 6,
    "hidden_size": 576,
    "num_attention_heads": 9,
    "num_kv_heads": 3,
    "ffn_hidden_size": 1536,
    "padded_vocab_size": 50304,
    "no_weight_tying": False,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-4, "betas": [0.9, 0.95]}},
}
LIGER = ("liger", "liger+cudnn")
RECOMPUTE = {"checkpoint_activations": True, "mlp_tile_tokens": 16384}
OFFLOAD = {
    **RECOMPUTE,
    "checkpoint_in_cpu": True,
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": False}},
}


@dataclass(frozen=True)
class Case:
    preset: str
    length: int
    micro_batch: int
    accumulation: int
    peers: tuple[str, ...]
    keys: dict[str, Any] = field(default_factory=dict)
    windows: int = 4
    window_steps: int = 3


CASES = {
    "cpu": Case("pythia/14M", 512, 4, 2, CPU_PEERS, {"precision": "fp32"}, 4, 1),
    "cpu-bf16": Case("pythia/14M", 512, 4, 2, CPU_PEERS, {"precision": "bfloat16"}, 4, 1),
    "cpu-smol": Case("modern", 512, 4, 1, CPU_PEERS, {**SIX_SMOLLM2_BLOCKS, "precision": "fp32"}, 4, 1),
    "cpu-smol-bf16": Case("modern", 512, 4, 1, CPU_PEERS, {**SIX_SMOLLM2_BLOCKS, "precision": "bfloat16"}, 4, 1),
    "160m": Case("pythia/160M", 2048, 32, 1, COMPILED, window_steps=10),
    "1.4b": Case("pythia/1-4B", 2048, 8, 4, COMPILED),
    "1.4b-fp8": Case("pythia/1-4B", 2048, 8, 4, COMPILED, {"fp8": True}),
    "qwen2-1.5b": Case("qwen2/1-5B", 4096, 2, 8, COMPILED + LIGER),
    "qwen2-1.5b-128k": Case("qwen2/1-5B", 131072, 1, 1, LIGER, RECOMPUTE, 3, 1),
    "qwen2-1.5b-128k-offload": Case("qwen2/1-5B", 131072, 1, 1, (), OFFLOAD, 2, 1),
    "qwen2-7b-32k": Case("qwen2/7B", 32768, 1, 1, (), OFFLOAD, 2, 1),
}


def deepy_keys(case: Case) -> dict[str, Any]:
    return {
        "seq_length": case.length,
        "max_position_embeddings": case.length,
        "train_batch_size": None,
        "train_micro_batch_size_per_gpu": case.micro_batch,
        "gradient_accumulation_steps": case.accumulation,
        "train_iters": case.windows * case.window_steps,
        "log_interval": case.window_steps,
        "checkpoint_factor": None,
        "model_parallel_size": 1,
        "pipe_parallel_size": 1,
        "zero_optimization": {"stage": 1},
        "checkpoint_activations": False,
        "num_gpus": 1,
        **case.keys,
    }


def time_deepy(case: Case, show_path: bool) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        data = random_data(Path(folder), case.length, 4 * case.micro_batch * case.accumulation)
        run = train(Path(folder), {**deepy_keys(case), **data}, case.preset)
    if show_path:
        print("  " + next(line for line in run.output.splitlines() if line.startswith("path:")))
    print("".join(f"  {line}\n" for line in run.output.splitlines() if case.keys.get("profile")), end="")
    rates = list(run.curve("train/tokens_per_second").values())
    return statistics.median(rates[1:]), run.last("train/peak_memory_gib")


def time_peer(case: Case, variant: str, cache: Path) -> tuple[float, float]:
    if "liger" in variant and importlib.util.find_spec("liger_kernel") is None:
        raise RunFailed("liger-kernel is not installed")
    config = build_config({**read_settings([case.preset]).values, **deepy_keys(case)})[0]
    model = config.model
    shape = {
        "model_type": "gpt_neox" if not model.gated else "qwen2" if model.use_bias_in_attn_linear else "llama",
        "vocab_size": model.vocab_rows,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.mlp_width,
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.kv_heads,
        "max_position_embeddings": case.length,
        "tie_word_embeddings": not model.no_weight_tying,
    }
    job = {name: getattr(case, name) for name in ("length", "micro_batch", "accumulation", "windows", "window_steps")}
    job |= {"config": shape, "variant": variant, "recompute": config.compute.checkpoint_activations}
    job["bfloat16"] = config.compute.precision == "bfloat16"
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.transformers_baseline", json.dumps(job)],
        capture_output=True,
        text=True,
        cwd=ROOT,
        # A cache per variant: Inductor's would hand one the graph built for another's attention kernel.
        env={**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(cache / variant)},
    )
    if result.returncode:
        raise RunFailed(result.stderr[-300:])
    measured = json.loads(result.stdout.splitlines()[-1])
    return statistics.median(measured["rates"][1:]), measured["peak_gib"]


def compare(name: str, case: Case, runs: int) -> None:
    print(f"{name}: {case.preset}, {case.length} tokens x micro-batch {case.micro_batch} x {case.accumulation}")
    if case.keys.get("precision") == "bfloat16" and not (
        torch.cuda.is_available() or has_bfloat16(torch.device("cpu"))
    ):
        print("  not measured: this CPU has no instructions for bfloat16")
        return
    ours: list[tuple[float, float]] = []
    theirs: dict[str, list[tuple[float, float]]] = {variant: [] for variant in case.peers}
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(runs):
            ours.append(time_deepy(case, show_path=not ours))
            for variant in list(theirs):
                try:
                    theirs[variant].append(time_peer(case, variant, Path(cache)))
                except RunFailed as error:
                    print(f"  transformers, {variant}: not measured: {str(error).strip().splitlines()[-1]}")
                    del theirs[variant]
    rate, memory = report("deepy", ours)
    if peers := [report(f"transformers, {variant}", results) for variant, results in theirs.items()]:
        speed, room = rate / max(rate for rate, _ in peers), memory / min(memory for _, memory in peers)
        print(f"  {speed:.2f}x the speed of the fastest peer, in {room:.2f}x the memory of the smallest", flush=True)


def report(side: str, results: list[tuple[float, float]]) -> tuple[float, float]:
    rate, memory = map(statistics.median, zip(*results, strict=True))
    each = ", ".join(f"{rate:,.0f}" for rate, _ in results)
    print(f"  {side:<40}{rate:>10,.0f} tokens/s {memory:>7.2f} GiB   ({each})", flush=True)
    return rate, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default 160m, or cpu")
    parser.add_argument("--peers", nargs="*", metavar="VARIANT", help="time only these variants of the peer")
    parser.add_argument("--runs", type=int, metavar="N", help="of each side; by default 3 on a CPU, and 1 on a GPU")
    parser.add_argument("--length", type=int, help="another sequence length")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a key for Deepy's side")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    gpu = torch.cuda.is_available()
    hardware = torch.cuda.get_device_name() if gpu else f"CPU, {torch.get_num_threads()} threads"
    print(f"{hardware}, torch {torch.__version__}")
    keys = {key: yaml.safe_load(value) for key, _, value in (item.partition("=") for item in arguments.set)}
    for name in arguments.cases or ["160m" if gpu else "cpu"]:
        case = CASES[name]
        peers = case.peers if arguments.peers is None else tuple(arguments.peers)
        case = replace(case, peers=peers, length=arguments.length or case.length, keys={**case.keys, **keys})
        compare(name, case, arguments.runs or (1 if gpu else 3))


if __name__ == "__main__":
    main()
