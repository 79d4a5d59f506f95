"""Every key of GPT-NeoX is honoured, an alias, ignored with a notice, or refused by name."""

import ast
import csv
import re

import pytest

from megatron.config import neox_keys
from megatron.config.build import KEYS, build_config
from megatron.messages import UserError

TINY = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 128}


def nest(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def build(**values):
    return build_config(TINY | values)


def other_than(default):
    if isinstance(default, bool):
        return not default
    return default + 1 if isinstance(default, int | float) else "other"


@pytest.fixture(scope="module")
def neox_rows(shared):
    with open(shared / "neox/keys.tsv") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) == 318
    return {row["key"]: row for row in rows}


def test_each_key_is_in_exactly_one_table(neox_rows):
    tables = [
        KEYS,
        neox_keys.RENAMED,
        neox_keys.SWITCHES,
        neox_keys.TRANSLATED,
        *neox_keys.IGNORED.values(),
        *neox_keys.REFUSED.values(),
    ]
    tables += [neox_keys.RetiredConfig.model_fields]
    tables += [*neox_keys.RETIRED_IGNORED.values(), *neox_keys.RETIRED_REFUSED.values()]
    for key in neox_rows.keys() | neox_keys.ALL_KEYS:
        assert sum(key in table for table in tables) == 1, key
    assert {key for key in neox_keys.ALL_KEYS - neox_keys.RETIRED_KEYS if "." not in key} <= neox_rows.keys()


def test_a_key_at_its_default_changes_nothing_and_says_nothing(neox_rows):
    skipped = {*TINY, "git_hash"}
    defaults = {key: ast.literal_eval(row["default"]) for key, row in neox_rows.items() if key not in skipped}
    config, notices = build(**defaults)
    plain = build()[0].to_flat()
    assert notices == []
    # Deepy leaves these open, to work them out.
    assert {key for key, value in config.to_flat().items() if value != plain[key]} == {
        "gradient_accumulation_steps",
        "master_port",
        "use_mup",
    }


def test_each_choice_of_a_key_is_taken_or_refused_as_a_feature(neox_rows):
    refused = set()
    for key, row in neox_rows.items():
        for choice in re.findall(r"'(\w+)'", row["type"]) if row["type"].startswith("Literal") else ():
            try:
                config, _ = build(**{key: choice}, **{"train_impl": "dpo"} if choice == "pairwise" else {})
            except UserError as error:
                assert "does not support" in str(error)
                refused.add(choice)
            else:
                assert key not in KEYS or config.to_flat()[key] == choice.removeprefix("te_")
    assert refused == {
        *("onebitadam", "cpu_torch_adam", "sm3", "madgrad_wd", "cached"),
        *("online", "reinforce", "abs", "kl", "full"),
    }


def test_an_ignored_key_is_named_once_and_changes_nothing():
    plain = build()[0]
    for reason, keys in [*neox_keys.IGNORED.items(), *neox_keys.RETIRED_IGNORED.items()]:
        for key, default in keys.items():
            assert build(**nest(key, other_than(default))) == (plain, [f"ignored ({reason}): {key}"])


def test_ignored_keys_share_a_line_per_reason():
    _, notices = build(rope_fusion=True, layernorm_fusion=True, dump_state=True, attention_config=[[["flash"], 2]])
    assert [notice.partition("): ")[2] for notice in notices] == [
        "rope_fusion, layernorm_fusion, attention_config",
        "dump_state",
    ]


def test_a_refused_key_is_named_with_its_feature_and_removing_it_is_advised_only_where_the_model_stays():
    dispensable = set()
    for feature, keys in [*neox_keys.REFUSED.items(), *neox_keys.RETIRED_REFUSED.items()]:
        for key, default in keys.items():
            with pytest.raises(UserError, match=rf"does not support {re.escape(feature)}\. \w+ `{key}`") as caught:
                build(**nest(key, other_than(default)))
            if "remove" in str(caught.value).lower():
                dispensable.add(key.rpartition(".")[2])
    assert dispensable == {"autotuning", "autotuning_run", "return_logits", "nvme_path", "ratio"}


ALIASES = [
    ("batch_size", 3, "train_micro_batch_size_per_gpu", 3),
    ("clip_grad", 0.5, "gradient_clipping", 0.5),
    ("lr", 0.5, "optimizer.params.lr", 0.5),
    ("optimizer_type", "sgd", "optimizer.type", "sgd"),
    ("optimizer.params.weight_decay", 0.5, "weight_decay", 0.5),
    ("hysteresis", 3, "fp16.hysteresis", 3),
    ("loss_scale", 8, "fp16.loss_scale", 8),
    ("loss_scale_window", 50.0, "fp16.loss_scale_window", 50),
    ("min_scale", 2, "fp16.min_loss_scale", 2),
    ("zero_stage", 2, "zero_optimization.stage", 2),
    ("zero_reduce_scatter", True, "zero_optimization.reduce_scatter", True),
    ("zero_contiguous_gradients", True, "zero_optimization.contiguous_gradients", True),
    ("zero_reduce_bucket_size", 5e8, "zero_optimization.reduce_bucket_size", 500_000_000),
    ("zero_allgather_bucket_size", 9, "zero_optimization.allgather_bucket_size", 9),
    ("comms_logger", {"enabled": True}, "deepspeed_extra_args.comms_logger.enabled", True),
    ("flops_profiler", {"enabled": True}, "deepspeed_extra_args.flops_profiler.enabled", True),
    ("fp32_allreduce", True, "communication_data_type", "fp32"),
    ("zero_optimization.cpu_offload", True, "zero_optimization.offload_optimizer.device", "cpu"),
    ("bf16.enabled", True, "precision", "bfloat16"),
    ("fp16.enabled", True, "precision", "fp16"),
]


@pytest.mark.parametrize(("alias", "value", "key", "expected"), ALIASES)
def test_an_alias_sets_its_key(alias, value, key, expected):
    half = {"precision": "fp16"} if key.startswith("fp16.") else {}
    config, notices = build(**nest(alias, value), **half)
    assert config == build(**nest(key, expected), **half)[0] != build(**half)[0]
    assert notices == []


@pytest.mark.parametrize("key", ["reduce_scatter", "contiguous_gradients", "allgather_partitions"])
def test_a_switch_of_deepspeeds_zero_is_named_where_it_has_no_effect(key):
    (notice,) = build(zero_optimization={"stage": 2, key: False})[1]
    assert notice.startswith("ignored") and key in notice
    assert build(zero_optimization={"stage": 2, "cpu_offload": True, key: False})[1] == []


def test_aliases_inside_blocks():
    config, _ = build(
        pos_emb="rotary",
        rope_scaling={"type": "linear", "factor": 2, "rope_theta": 5e5},
        zero_optimization={"stage": 3, "cpu_offload_params": True, "reduce_bucket_size": "auto"},
        fp16={"enabled": True, "fp16": True, "type": "bfloat16"},
    )
    assert (config.model.rope_scaling.rope_type, config.model.rotary_emb_base) == ("linear", 5e5)
    assert (config.parallel.zero_optimization.offload_param.device, config.compute.precision) == ("cpu", "bfloat16")
    assert build(rope_scaling={"rope_type": "default"}, amp={"enabled": False}) == (build()[0], [])


@pytest.mark.parametrize(
    ("values", "pattern"),
    [
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "`bf16.enabled` and `fp16.enabled`"),
        ({"fp16": {"enabled": True}, "precision": "fp32"}, "`precision` and `fp16.enabled`"),
        ({"bf16": True}, "precision: bfloat16"),
        ({"bf16": {"enable": True}}, "Did you mean `enabled`"),
        ({"lr": 0.1, "optimizer": {"params": {"lr": 0.2}}}, "`lr` and `optimizer.params.lr`"),
        ({"zero_optimization": {"cpu_ofload": True}}, "Did you mean `cpu_offload`"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "NVMe"),
        ({"deepspeed_extra_args": {"gradient_clipping": 0}}, "deepspeed_extra_args.gradient_clipping"),
        ({"attention_config": [[["global", "bigbird"], "all"]]}, "sparse attention"),
        ({"attention_config": [[["flsh"], 2]]}, "flsh"),
        ({"gradient_cliping": 1.0, "return_logits": True}, "(?s)returning logits.*`return_logits`.*`gradient_cliping`"),
        ({"num_layers": True}, "`num_layers` must be a whole number"),
        ({"weight_decay": False}, "`weight_decay` must be a number"),
        ({"zero_optimization": {"stage": True}}, "`zero_optimization.stage` must be 0, 1, 2 or 3"),
        ({"extra_save_iters": [1, True]}, "item 2 of `extra_save_iters`"),
    ],
)
def test_refusals(values, pattern):
    with pytest.raises(UserError, match=pattern):
        build(**values)
