"""The commands, flags and config keys of a checkout.

To make a release's fixture, run `python -m tests.support.surface` in its checkout.
"""

import argparse
import importlib
import json
from unittest import mock

from megatron.config.build import build_config
from megatron.config.parsing import KNOWN_KEYS
from megatron.run.cli import COMMANDS

SIZES = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 16}


class Built(Exception):
    pass


def flags_of(command):
    """Each flag, with the values that it takes if it has a list of them."""

    def stop(parser, *_):
        raise Built(parser)

    module = importlib.import_module(f"megatron.run.commands.{command.replace('-', '_')}")
    with mock.patch.multiple(argparse.ArgumentParser, parse_known_args=stop, parse_known_intermixed_args=stop):
        try:
            module.main([])
        except Built as built:
            actions = built.args[0]._actions
    return {flag: sorted(action.choices or ()) for action in actions for flag in action.option_strings}


if __name__ == "__main__":
    commands = {command: flags_of(command) for command in (*COMMANDS, "preprocess-chat")}
    print(json.dumps({"commands": commands, "keys": sorted(KNOWN_KEYS), "config": build_config(SIZES)[0].to_flat()}))
