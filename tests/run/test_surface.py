"""What release 3d5cb4d took is still taken."""

import json
from pathlib import Path

import pytest

from megatron.config.build import build_config
from megatron.config.parsing import KNOWN_KEYS
from megatron.run.cli import COMMANDS
from tests.support.surface import flags_of

RELEASE = json.loads((Path(__file__).parents[1] / "fixtures" / "surface_3d5cb4d.json").read_text())


@pytest.mark.parametrize("command", RELEASE["commands"])
def test_commands_keep_their_flags_and_choices(command):
    assert command in COMMANDS or command == "preprocess-chat"  # that one is a script in tools/
    flags = flags_of(command)
    for flag, choices in RELEASE["commands"][command].items():
        assert flag in flags
        assert not flags[flag] or set(choices) <= set(flags[flag]), flag


def test_every_key_is_still_known():
    assert set(RELEASE["keys"]) <= KNOWN_KEYS


def test_a_config_with_every_key_keeps_its_values():
    flat = build_config(RELEASE["config"])[0].to_flat()
    assert restricted(flat, RELEASE["config"]) == RELEASE["config"]


def restricted(value, old):
    """Less the keys that have been added since."""
    return {key: restricted(value[key], old[key]) for key in old} if isinstance(old, dict) else value
