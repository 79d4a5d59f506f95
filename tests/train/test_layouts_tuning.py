"""Adapters, preferences and the curriculum compute the same steps in every layout."""

import pytest
import torch

from tests.support.layouts import layout_keys
from tests.support.ranks import fast_paths_of, train_in_turn
from tests.support.runs import metric, tensors, train, write_config
from tests.support.tuning import RATE, save_chat_model, write_preference_data

GROWING = {"enabled": True, "min_difficulty": 16, "schedule_config": {"total_curriculum_step": 3}}
KINDS = {
    **{name: (name, {}) for name in ("dpo", "kto", "rm")},
    "lora": ("normal", {"lora_rank": 2, "unfreeze": "*norm", "trainable_token_ids": [14, 2049, 2050]}),
    "loradpo": ("dpo", {"lora_rank": 2, "trainable_token_ids": [2049, 2050]}),  # all on the last tensor rank
    "tiedrows": ("normal", {"lora_rank": 2, "trainable_token_ids": [14, 2049, 2050]}),
    "frozen": ("normal", {"freeze": ["embed", "blocks.0.attention", "head"]}),
    "growing": ("normal", {"curriculum_learning": GROWING}),
}
METRICS = ["train/loss", "train/grad_norm", "train/margin", "valid/loss", "valid/margin"]
USUAL = ["dpo-zero3", "dpo-pp2", "kto-dp", "rm-tp2-sp", "loradpo-tp2", "lora-zero3", "growing-pp2", "tiedrows-pp2"]
LAYOUTS = ["dp", "zero2", "zero3", "offload2", "tp2", "tp2-sp", "pp2", "cp2-recompute"]
MORE = [case for kind in KINDS for layout in LAYOUTS if (case := f"{kind}-{layout}") not in USUAL]


@pytest.mark.parametrize(
    "cases", [pytest.param(USUAL, id="usual"), pytest.param([*MORE, "loradpo-compiled"], marks=pytest.mark.extended)]
)
def test_two_ranks_go_on_as_one_process_does(cases, tmp_path):
    runs = write_preference_data(tmp_path, save_chat_model(tmp_path / "base", num_key_value_heads=2))
    common = {"split": "2,1", "eval_iters": 2, "train_iters": 3, "train_micro_batch_size_per_gpu": 1}
    keys = {kind: runs[objective] | common | more for kind, (objective, more) in KINDS.items()}
    keys["tiedrows"]["load"] = save_chat_model(tmp_path / "tied", tie_word_embeddings=True)
    configs = []
    for case in cases:
        kind, _, layout = case.partition("-")
        configs.append(write_config(tmp_path / case, **keys[kind] | layout_keys(layout), exit_interval=2))
    train_in_turn(2, configs)
    for case, config in zip(cases, configs, strict=True):
        assert not any(fast_paths_of(config).values()), case
        kind = case.partition("-")[0]
        reference = tmp_path / kind if (tmp_path / kind).exists() else train(tmp_path / kind, **keys[kind])
        run = train(tmp_path / case, **keys[kind])
        found, expected = ({case: {name: metric(one, name) for name in METRICS}} for one in (run, reference))
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=5e-5)
        torch.testing.assert_close({case: tensors(run)}, {case: tensors(reference)}, atol=1e-4 * RATE, rtol=0)
