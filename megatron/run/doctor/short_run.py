"""A few steps of the real engine on one batch of random tokens, which the model must begin to learn."""

import math

import torch

from megatron.config.batch import BatchPlan
from megatron.config.compute import ComputeConfig
from megatron.config.preference_checks import holds_reference
from megatron.config.root import RunConfig
from megatron.data.batch import Batch
from megatron.engine.engine import Engine
from megatron.engine.reference import Reference
from megatron.model import LanguageModel
from megatron.parallel.host_group import HostGroup
from megatron.parallel.mesh import Mesh
from megatron.parallel.randomness import seed_step
from megatron.run.doctor.verdict import Verdict
from megatron.train.custom_checks import check_custom_layers
from megatron.train.meter import build_meter
from megatron.train.start import describe_run, made_up_batch

TIMED_STEPS = 5
# fp16 skips steps until its loss scale has come down.
MOST_SKIPPED_STEPS = 40
_FEW_IDS = 64
# The meter has no figures if even the count of tokens comes back from the device as zero.
_FROM_A_DEAD_DEVICE = {"train/loss": math.nan, "train/tokens_per_second": 0.0, "train/peak_memory_gib": 0.0}


def examine_short_run(
    config: RunConfig,
    compute: ComputeConfig,
    plan: BatchPlan,
    mesh: Mesh,
    ranks: HostGroup,
    device: torch.device,
    verdict: Verdict,
) -> None:
    """`compute` is what passed the check of the fast paths."""
    check_custom_layers(config, device)
    model = LanguageModel(config.model, compute, mesh)
    weights = model.initial_weights(config.training.seed)
    reference = Reference(weights) if holds_reference(config) else None
    engine = Engine(model, weights, config.optimizer, config.parallel, plan, device, reference)
    verdict.show("short run", describe_run(config, engine, plan))
    meter, batch = build_meter(config, mesh, ranks, device), _random_batch(config, plan.micro_batch, mesh.data.rank)
    choice = config.optimizer.optimizer
    # There is no warm-up, and an adaptive optimizer's first steps are as large as its rate.
    rate = choice.params.lr if choice.type == "sgd" else 0.1 / config.model.hidden_size

    def step() -> dict[str, float]:
        seed_step(config.training.seed, 0, mesh)
        meter.add(
            engine.train_step([batch] * plan.accumulation, rate), {"tokens": batch.tokens.numel() * plan.accumulation}
        )
        return meter.take() or _FROM_A_DEAD_DEVICE

    first, attempts = step(), MOST_SKIPPED_STEPS * (compute.precision == "fp16")
    while attempts and math.isnan(first["train/loss"]):
        first, attempts = step(), attempts - 1
    records = [step() for _ in range(TIMED_STEPS)]
    usual = sorted(records, key=lambda record: record["train/tokens_per_second"])[TIMED_STEPS // 2]
    start, losses = first["train/loss"], [record["train/loss"] for record in records]
    # In fp16, a step that overflows is skipped, and that is no fault.
    finite = [loss for loss in losses if math.isfinite(loss) or compute.precision != "fp16"]
    end = finite[-1] if finite and all(map(math.isfinite, finite)) else math.nan
    mfu = f", MFU {usual['train/mfu']:.1%}" if "train/mfu" in usual else ""
    memory = records[-1]["train/peak_memory_gib"]
    verdict.say(f"  speed: {usual['train/tokens_per_second']:,.0f} tokens/s{mfu}, peak memory {memory:.1f} GiB")
    verdict.say(f"  loss: from {start:.3f} to {end:.3f}")
    if not end < start:
        verdict.faults.append(
            f"The loss {'did not fall' if math.isfinite(start + end) else 'or its gradient was not finite'} on a "
            "batch that is easy to learn. Try `precision: fp32`, then one rank alone, then another release of torch."
        )


def _random_batch(config: RunConfig, samples: int, seed: int) -> Batch:
    shape = samples, (config.data.seq_length or 0) + 1
    ids = torch.randint(min(_FEW_IDS, config.model.vocab_rows), shape, generator=torch.Generator().manual_seed(seed))
    return made_up_batch(config, ids)
