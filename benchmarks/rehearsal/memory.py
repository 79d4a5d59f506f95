"""Compares `deepy check`'s memory estimate with the rehearsal's peak, for the shipped presets under ZeRO 1, 2 and 3.

PYTHONPATH=build/torch-2.11.0 python -m benchmarks.rehearsal.memory [PRESET ...]

`make rehearse` installs that torch. All presets take about half an hour of one core.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import RunFailed
from benchmarks.rehearsal.case import rehearse
from megatron.config.build import build_config
from megatron.config.layout import plan_batch
from megatron.config.loading import read_settings
from megatron.paths import preset_names
from megatron.plan.memory import GIB, estimate_stage
from megatron.plan.summary import build_workload

TOLERANCE = 0.1
REPLICAS = 8
# An offloaded optimizer takes real host memory, so it is sharded over more replicas.
REPLICAS_WITH_OFFLOAD = 64


def preset_cases(preset: str) -> Iterator[tuple[str, int]]:
    """Yield a preset's case for each ZeRO stage, with its number of ranks. A preset without a model has none."""
    settings = read_settings([preset])
    if "num_layers" not in settings.values:
        return
    config, _ = build_config(settings)
    parallel = config.parallel
    is_offloaded = parallel.zero_optimization.offload_optimizer.device == "cpu"
    replicas = REPLICAS_WITH_OFFLOAD if is_offloaded else REPLICAS
    for zero_stage in (1, 2, 3):
        pipeline_stages = parallel.stages if zero_stage == 1 else 1  # ZeRO 2 and 3 do not support a pipeline
        keys = [
            f"zero_optimization.stage={zero_stage}",
            f"pipe_parallel_size={pipeline_stages}",
            f"gradient_accumulation_steps={max(pipeline_stages, 2)}",
            f"padded_vocab_size={config.model.padded_vocab_size or 50304}",
        ]
        if zero_stage == 3 and config.optimizer.optimizer.type == "muon":
            keys.append("optimizer.type=Adam")  # Muon does not support ZeRO 3
        yield " ".join([preset, *keys]), parallel.ranks_per_replica * replicas


def estimated_gib(case: str, ranks: int) -> float:
    """Return the memory estimate for the first pipeline stage, to which the rehearsed rank belongs."""
    preset, *keys = case.split()
    config, _ = build_config(read_settings([preset], None, ["train_batch_size=null", *keys]))
    plan = plan_batch(config.training, config.parallel, ranks)
    workload = build_workload(config, config.model, plan, config.data.seq_length or 0)
    return estimate_stage(workload, 0).device / GIB


def rehearsed_gib(case: str, ranks: int, folder: Path) -> float:
    """Return the rehearsal's peak memory, or NaN if it fails. Results are cached in `folder`."""
    cache_path = folder / f"{ranks} {case.replace('/', ' ')}.json"
    if not cache_path.exists():
        try:
            rehearsal = rehearse(case, ranks=ranks, estimate=False, kernel_cache=folder)
        except RunFailed as error:
            print(f"{case}:\n{error}", file=sys.stderr)
            return float("nan")
        cache_path.write_text(json.dumps(rehearsal.peak_gib))
    return json.loads(cache_path.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", default=preset_names(), metavar="PRESET")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="rehearsals at a time")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the peaks here, and reuse those that it has")
    args = parser.parse_args()
    cases = [case for preset in args.presets for case in preset_cases(preset)]
    print("| preset | ZeRO | ranks | estimate, GiB | rehearsal, GiB | ratio |\n|---|---|---|---|---|---|")
    num_within = 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        peaks = pool.map(lambda pair: rehearsed_gib(pair[0], pair[1], folder), cases)
        for (case, ranks), peak in zip(cases, peaks, strict=True):
            estimate = estimated_gib(case, ranks)
            ratio = estimate / peak
            if abs(ratio - 1) <= TOLERANCE:
                num_within += 1
            preset, zero_key, *_ = case.split()
            print(f"| {preset} | {zero_key[-1]} | {ranks} | {estimate:.2f} | {peak:.2f} | {ratio:.2f} |", flush=True)
    print(f"\n{num_within} of {len(cases)} are within {TOLERANCE:.0%}.")
    return 0 if num_within == len(cases) else 1


if __name__ == "__main__":
    raise SystemExit(main())
