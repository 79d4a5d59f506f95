"""Whatever a config holds, the outcome is a valid config or a UserError."""

import random

from megatron.config import neox_keys
from megatron.config.build import KEYS, build_config
from megatron.config.loading import read_settings
from megatron.messages import UserError
from megatron.paths import presets_dir

TINY = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 128}
PIECES = [*(bytes([byte]) for byte in b"{}[]:,\"'#&*!|>%@-\\\t\n\r .?0e\0\xff"), b"\\U", b"<<: ", b"---\n", b"1e999"]
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 3, 0.5, 1e-300, 1e308, 10**30, float("nan"), "", "None", "x", "cpu", "9" * 400),
    *([], [1], [[1, 2]], [None], ["a"], [{}], {}, {"enabled": True}, {"type": []}, {"rope_type": "yarn", "factor": 4}),
]
NESTED_KEYS = """optimizer.type optimizer.params optimizer.params.betas fp16.enabled fp16.type bf16.enabled
    zero_optimization.stage zero_optimization.offload_param.device rope_scaling.factor rope_scaling.rope_type
    data_types.grad_accum_dtype deepspeed_extra_args.steps_per_print""".split()  # noqa: SIM905


def accepted(build) -> bool:
    try:
        config, _ = build()
    except UserError as error:
        assert 0 < len(str(error)) < 5000
        return False
    assert build_config(config.to_flat())[0] == config
    return True


def test_damaged_files(tmp_path):
    rng, path = random.Random(0), tmp_path / "a.yml"
    original = (presets_dir() / "long/qwen2-1-5B-128K.yml").read_bytes()
    outcomes = set()
    for _ in range(250):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(data))
            data[start : start + rng.choice([0, 0, 1, 9])] = rng.choice(PIECES)
        path.write_bytes(data)
        outcomes.add(accepted(lambda: build_config(read_settings([str(path)]))))
    assert outcomes == {True, False}


def test_odd_values():
    rng, outcomes = random.Random(0), set()
    keys = [*KEYS, *neox_keys.RENAMED, *neox_keys.SWITCHES, *neox_keys.TRANSLATED, *NESTED_KEYS, "amp", "data_impl"]
    keys += sorted(neox_keys.RETIRED_KEYS)
    for _ in range(1200):
        values = TINY | {"pos_emb": "rotary"}
        for key in rng.sample(keys, rng.randint(1, 2)):
            top, *nested = key.split(".")
            value = rng.choice(ODD_VALUES)
            for name in reversed(nested):
                value = {name: value}
            values[top] = value
        outcomes.add(accepted(lambda values=values: build_config(values)))
    assert outcomes == {True, False}
