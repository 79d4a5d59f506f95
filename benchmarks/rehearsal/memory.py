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
# An offloaded optimizer takes real host memory, so it is cut into more shares.
REPLICAS_WITH_OFFLOAD = 64


def cases_of(preset: str) -> Iterator[tuple[str, int]]:
    """Each case, with its number of ranks. Stages 2 and 3 take no pipeline, and Muon does not take stage 3."""
    settings = read_settings([preset])
    if "num_layers" not in settings.values:
        return
    config, _ = build_config(settings)
    parallel, offloaded = config.parallel, config.parallel.zero_optimization.offload_optimizer.device == "cpu"
    for stage in (1, 2, 3):
        stages = parallel.stages if stage == 1 else 1
        keys = [
            f"zero_optimization.stage={stage}",
            f"pipe_parallel_size={stages}",
            f"gradient_accumulation_steps={max(stages, 2)}",
            f"padded_vocab_size={config.model.padded_vocab_size or 50304}",
            *["optimizer.type=Adam"] * (stage == 3 and config.optimizer.optimizer.type == "muon"),
        ]
        yield " ".join([preset, *keys]), parallel.ranks_per_replica * (REPLICAS_WITH_OFFLOAD if offloaded else REPLICAS)


def estimated_gib(case: str, ranks: int) -> float:
    """For the first pipeline stage, to which the rehearsed rank belongs."""
    preset, *keys = case.split()
    config, _ = build_config(read_settings([preset], None, ["train_batch_size=null", *keys]))
    plan = plan_batch(config.training, config.parallel, ranks)
    return estimate_stage(build_workload(config, config.model, plan, config.data.seq_length or 0), 0).device / GIB


def peak_gib(case: str, ranks: int, folder: Path) -> float:
    """NaN where the run fails."""
    kept = folder / f"{ranks} {case.replace('/', ' ')}.json"
    if not kept.exists():
        try:
            rehearsal = rehearse(case, ranks=ranks, estimate=False, kernel_cache=folder)
        except RunFailed as error:
            print(f"{case}:\n{error}", file=sys.stderr)
            return float("nan")
        kept.write_text(json.dumps(rehearsal.peak_gib))
    return json.loads(kept.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", default=preset_names(), metavar="PRESET")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="rehearsals at a time")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the peaks here, and reuse those that it has")
    args = parser.parse_args()
    cases = [case for preset in args.presets for case in cases_of(preset)]
    print("| preset | ZeRO | ranks | estimate, GiB | rehearsal, GiB | ratio |\n|---|---|---|---|---|---|")
    missed = 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for (case, ranks), peak in zip(cases, pool.map(lambda it: peak_gib(it[0], it[1], folder), cases), strict=True):
            estimate, (preset, stage, *_) = estimated_gib(case, ranks), case.split()
            missed += not abs(estimate / peak - 1) <= TOLERANCE
            print(
                f"| {preset} | {stage[-1]} | {ranks} | {estimate:.2f} | {peak:.2f} | {estimate / peak:.2f} |",
                flush=True,
            )
    print(f"\n{len(cases) - missed} of {len(cases)} are within {TOLERANCE:.0%}.")
    return int(missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
