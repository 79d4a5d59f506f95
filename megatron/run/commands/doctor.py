"""`deepy doctor`: validate the config and start the ranks, each of which runs this command again."""

import argparse
from functools import partial

from megatron.config.layout import count_replicas
from megatron.config.loading import Settings
from megatron.launch.failures import run_as_rank
from megatron.launch.hosts import planned_world_size
from megatron.launch.launcher import launch
from megatron.launch.ranks import RankInfo, current_rank
from megatron.run.arguments import Parser, add_config_arguments, settings_from
from megatron.run.doctor.config import doctor_config
from megatron.train.job import align_tensors_to_pages


def main(argv: list[str]) -> int:
    arguments = build_parser().parse_intermixed_args(argv)
    align_tensors_to_pages()
    rank = current_rank()
    if rank is not None:
        return run_as_rank(rank, lambda rank: _run_rank(settings_from(arguments), rank))
    settings = settings_from(arguments)
    config, _ = doctor_config(settings)
    world_size = planned_world_size(config.launch, config.parallel.ranks_per_replica)
    count_replicas(config.parallel, world_size)
    return launch("doctor", argv, config.launch, world_size, partial(_run_rank, settings))


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="deepy doctor",
        description="Check that this machine trains correctly, and how fast. With a config, check that model and "
        "layout. `--set num_gpus=N` starts N ranks. No data is read, and nothing is saved.",
    )
    add_config_arguments(parser)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # DeepSpeed's launcher adds it
    return parser


def _run_rank(settings: Settings, rank: RankInfo) -> int:
    # Imported late, so that a mistake is reported, and other ranks are started, without waiting for torch.
    from megatron.run.doctor.checks import run_doctor

    run_doctor(settings, rank)
    return 0
