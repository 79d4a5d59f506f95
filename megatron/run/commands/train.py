"""`deepy train`: train a model, or resume training it."""

import argparse

from megatron.run.arguments import Parser, add_config_arguments, overrides_from
from megatron.train.job import train


def main(argv: list[str]) -> int:
    parser = build_parser()
    arguments = parser.parse_intermixed_args(argv)
    if not arguments.configs and not arguments.overrides:
        parser.error("name at least one config file or preset, such as tiny.yml")
    return train(arguments.configs, overrides_from(arguments), arguments.conf_dir)


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="deepy train", description="Train a model. Running the same command again resumes it.")
    add_config_arguments(parser)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # DeepSpeed's launcher adds it
    return parser
