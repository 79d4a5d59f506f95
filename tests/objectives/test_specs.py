"""An objective is one class and one row of the table."""

import pkgutil
import re

import pytest
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from megatron.config.build import build_config
from megatron.config.schema.objectives import OBJECTIVES, PAIRS, ObjectiveKeys, ObjectiveSpec
from megatron.config.schema.run import KEYS
from megatron.data.indexed import IndexedDataset
from megatron.messages import UserError
from megatron.objectives.base import Objective
from megatron.objectives.preference import PairwiseObjective, bradley_terry, response_log_probs
from tests.support.hf_models import export
from tests.support.runs import ROOT, TINY, metric, train
from tests.support.tuning import (
    assert_same_gradients,
    descend,
    documents_of_steps,
    save_chat_model,
    write_preference_data,
)

BETA = 2.0
TARGET_MARGIN = 0.5


class SimPO(PairwiseObjective):
    """A response's reward is its mean log-probability, with no reference model."""

    def compute_terms(self, outputs, batch):
        num_labels = batch.row_sums(batch.loss_weights).clamp(min=1)
        rewards = BETA * response_log_probs(outputs, batch) / num_labels
        chosen, rejected = rewards.chunk(2)
        terms = bradley_terry(chosen, rejected)
        terms["loss"] = -F.logsigmoid(terms["margin"] - self.config.objective_options["target_margin"])
        return terms


@pytest.fixture
def simpo_row(monkeypatch):
    row = ObjectiveSpec(
        name="simpo",
        class_path=f"{__name__}:SimPO",
        datasets=PAIRS,
        loss_per_token=False,
        keys=("objective_options", "disable_dropout"),
    )
    monkeypatch.setitem(OBJECTIVES, row.name, row)


def plain_simpo_loss(model, prefix, documents):
    def reward(side, document):
        tokens, labels = (
            model.lm_head.weight.new_tensor(IndexedDataset(f"{prefix}_{side}{kind}_document")[document]).long()
            for kind in ("", "_label")
        )
        return -BETA * model(tokens[None], labels=labels[None]).loss

    margins = [reward("chosen", document) - reward("rejected", document) for document in documents]
    return sum(-F.logsigmoid(margin - TARGET_MARGIN) for margin in margins) / len(margins)


def test_a_new_row_and_class_train_like_plain_torch(simpo_row, tmp_path):
    base = save_chat_model(tmp_path / "base")
    keys = write_preference_data(tmp_path, base)["dpo"] | {"dpo_beta": None, "split": "2,1", "eval_iters": 2}
    keys |= {"train_impl": "simpo", "objective_options": {"target_margin": TARGET_MARGIN}}
    run = train(tmp_path / "run", **keys)

    plain = AutoModelForCausalLM.from_pretrained(base)
    for step, documents in enumerate(documents_of_steps(run), 1):
        loss = plain_simpo_loss(plain, keys["data_path"], documents)
        assert metric(run, "train/loss")[step] == pytest.approx(loss.item(), abs=1e-5)
        descend(plain, loss)
    assert_same_gradients(AutoModelForCausalLM.from_pretrained(export(run, tmp_path / "exported")), plain)
    held_out_loss = plain_simpo_loss(plain, keys["data_path"], range(16, 24))
    assert metric(run, "valid/loss")[2] == pytest.approx(held_out_loss.item(), abs=1e-4)
    assert 0 <= metric(run, "valid/accuracy")[2] <= 1


def test_validation_follows_a_new_row(simpo_row):
    keys = TINY | {"train_impl": "simpo", "data_path": "pairs"}
    config, notices = build_config(keys | {"dpo_beta": 0.3})
    assert config.data.neg_label_data_path == "pairs_rejected_label_document"
    assert config.data.pack_impl == "unpacked"
    assert notices == ["ignored (only for `train_impl: dpo`): dpo_beta"]
    with pytest.raises(UserError, match="`z_loss` is no part of simpo"):
        build_config(keys | {"z_loss": 0.1})
    with pytest.raises(UserError, match=r"must be normal, dpo, rm, kto, .*simpo.* or your own class"):
        build_config(TINY | {"train_impl": "sim"})


@pytest.mark.parametrize("spec", OBJECTIVES.values(), ids=OBJECTIVES)
def test_a_row_names_a_class_and_real_keys(spec):
    assert issubclass(pkgutil.resolve_name(spec.class_path), Objective)
    assert {*spec.keys, *spec.refused_keys} <= KEYS.keys()
    assert spec.beta_key in (None, *spec.keys)


def test_every_objective_key_is_in_a_row():
    assert ObjectiveKeys.model_fields.keys() <= {key for spec in OBJECTIVES.values() for key in spec.keys}


def test_only_the_table_spells_out_an_objectives_name():
    names = "|".join(name for name in OBJECTIVES if name not in ("normal", "rm"))  # those two are common words
    pattern = re.compile(rf"""["']({names})["']|train_impl["')]* (==|!=|in|not in) [("']""")
    found = [path.name for path in (ROOT / "megatron").rglob("*.py") if pattern.search(path.read_text())]
    assert found == ["objectives.py"]
