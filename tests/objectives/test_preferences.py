"""DPO, KTO and reward models against TRL's trainers."""

import json
import re
import shutil

import pyarrow.parquet
import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from megatron import api
from megatron.checkpoint.opening import open_model
from megatron.data.indexed import IndexedDataset, IndexedWriter
from megatron.run.cli import main
from tests.support.hf_models import export
from tests.support.runs import assert_same_run, metric, train, train_status, write_config
from tests.support.text_tools import preprocess, write_jsonl
from tests.support.tuning import (
    assert_same_gradients,
    descend,
    documents_of_steps,
    preference_records,
    save_chat_model,
    write_preference_data,
)

ORACLES = {
    "dpo": ("DPO", ["prompt", "chosen", "rejected"], {"beta": 0.3}),
    "kto": ("KTO", ["prompt", "completion", "label"], {"beta": 0.3, "undesirable_weight": 1.5}),
    # TRL squares the sum of a pair's scores, and GPT-NeoX each of them, so the penalty is compared apart.
    "rm": ("Reward", ["prompt", "chosen", "rejected"], {}),
}
HELD_OUT = {"split": "2,1", "eval_iters": 2}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preferences")
    return write_preference_data(folder, save_chat_model(folder / "base", num_key_value_heads=2))


def their_loss(objective, model, base, documents, folder):
    name, fields, settings = ORACLES[objective]
    records = Dataset.from_list([preference_records()[number] for number in documents]).select_columns(fields)
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    arguments = getattr(trl, f"{name}Config")(folder, per_device_train_batch_size=len(records), **plain, **settings)
    reference = {} if objective == "rm" else {"ref_model": AutoModelForCausalLM.from_pretrained(base)}
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="~")
    trainer = getattr(trl, f"{name}Trainer")(
        model, args=arguments, train_dataset=records, eval_dataset=records, processing_class=tokenizer, **reference
    )
    return trainer.compute_loss(model, trainer.data_collator(list(trainer.eval_dataset)))  # unshuffled


@pytest.mark.parametrize("objective", ORACLES)
def test_losses_and_gradients_equal_trls(objective, runs, tmp_path):
    run = train(tmp_path / "run", **runs[objective] | {"z_loss": None})
    kind = AutoModelForSequenceClassification if objective == "rm" else AutoModelForCausalLM
    theirs = kind.from_pretrained(export(run, tmp_path / "0", "--iteration", 0))
    for step, documents in enumerate(documents_of_steps(run), 1):
        loss = their_loss(objective, theirs, runs[objective]["load"], documents, tmp_path / "trl")
        assert metric(run, "train/loss")[step] == pytest.approx(loss.item(), abs=1e-5)
        descend(theirs, loss)
        assert_same_gradients(kind.from_pretrained(export(run, tmp_path / str(step), "--iteration", step)), theirs)
    assert metric(run, "train/grad_norm")[2] > 0.5 and not metric(run, "train/mfu")
    assert objective != "kto" or metric(run, "train/kl")[2] > 0


@pytest.mark.parametrize("keys", [{"train_impl": name} for name in ORACLES] + [{"lora_rank": 2}], ids=str)
def test_neither_a_stop_nor_the_split_of_a_batch_changes_a_run(keys, runs, tmp_path):
    keys = runs[keys.get("train_impl", "dpo")] | keys | HELD_OUT | {"train_iters": 3}
    whole = train(tmp_path / "whole", **keys)
    train(tmp_path / "stopped", **keys, exit_interval=2)
    assert_same_run(train(tmp_path / "stopped", **keys), whole)
    assert_same_run(train(tmp_path / "other", **keys | {"train_micro_batch_size_per_gpu": 3}), whole, 1e-4)
    stored = open_model(whole)
    assert stored.has("embed.weight", "reference") == (keys["train_impl"] != "rm" and "lora_rank" not in keys)
    assert 0 <= metric(whole, "valid/accuracy")[3] <= 1 and metric(whole, "train/margin")[3] != 0


def test_the_reference_stays_when_the_frozen_weights_change(runs, tmp_path):
    keys = runs["dpo"] | {"train_iters": 3}
    train(tmp_path / "run", **keys, freeze="blocks.0", exit_interval=1)
    stored = open_model(train(tmp_path / "run", **keys, freeze="blocks.1", allow_config_change=True))
    for name in ("blocks.0.mlp.up.weight", "blocks.1.mlp.up.weight"):
        assert torch.equal(stored.read(name, "reference"), open_model(keys["load"]).read(name))
        assert not torch.equal(stored.read(name, "reference"), stored.read(name))


def test_a_precomputed_reference_equals_a_held_one(runs, tmp_path, refused, capsys):
    keys = runs["dpo"] | HELD_OUT | {"precompute_model_name": "start"}
    config = write_config(tmp_path / "run", **keys)
    assert "text_gen_type=precompute" in refused("train", config)
    assert main(["generate", str(config), "--set=text_gen_type=precompute"]) == 0
    assert_same_run(train(tmp_path / "run", **keys), train(tmp_path / "held", **runs["dpo"] | HELD_OUT), 1e-4)
    assert "warning" not in capsys.readouterr().err
    assert not open_model(tmp_path / "run").has("embed.weight", "reference")
    assert "it holds none" in refused("train", config, "--set=precompute_model_name=null", "--set=train_iters=3")


def test_precomputed_values_belong_to_one_model_and_one_set_of_pairs(runs, tmp_path, refused):
    def precompute(config):
        assert main(["generate", str(config), "--set=text_gen_type=precompute"]) == 0

    def advised_key(message):
        return "--set=precompute_model_id=" + re.search(r"`precompute_model_id: (\w+)`", message)[1]

    keys = write_preference_data(tmp_path, runs["dpo"]["load"])["dpo"] | {"train_batch_size": 2}
    keys |= {"precompute_model_name": "start"}
    config = write_config(tmp_path / "run", **keys)
    precompute(config)
    train(tmp_path / "run", **keys, exit_interval=1)
    # The same weights in another format are the same model, and under LoRA too.
    train(tmp_path / "same", **keys | {"load": tmp_path / "run/global_step0", "lora_rank": 2, "train_iters": 1})

    near_copy = AutoModelForCausalLM.from_pretrained(keys["load"])
    near_copy.model.norm.weight.data[0] += 1e-4
    near_copy.save_pretrained(shutil.copytree(keys["load"], tmp_path / "near_copy"))
    other = write_config(tmp_path / "other", **keys | {"load": tmp_path / "near_copy"})
    meant = advised_key(refused("train", other))
    assert not list(tmp_path.glob("other/global_step*"))
    assert main(["train", str(other), meant, "--set=exit_interval=1"]) == 0
    assert main(["train", str(other)]) == 0

    precompute(other)
    assert "near_copy" in refused("train", config)
    precompute(config)
    train(tmp_path / "run", **keys)

    # Without their records, the files are as GPT-NeoX writes them.
    for record in tmp_path.glob("*.reference.json"):
        record.unlink()
    train(tmp_path / "unrecorded", **keys | {"train_iters": 1})
    far = write_config(tmp_path / "far", **keys | {"load": tmp_path / "run", "train_iters": 1})
    assert main(["train", str(far), advised_key(refused("train", far))]) == 0

    precompute(config)
    rejected = f"{keys['data_path']}_rejected_document"
    documents = [IndexedDataset(rejected)[number] for number in range(24)]
    documents[5][-3] += 1
    with IndexedWriter(rejected, documents[0].dtype) as writer:
        for document in documents:
            writer.add(document)
    assert "other pairs" in refused("train", write_config(tmp_path / "edited", **keys))


def test_a_reward_model_is_a_sequence_classifier_both_ways(runs, tmp_path, refused):
    keys = runs["rm"] | {"train_iters": 1, "lora_rank": 2}
    run, unpenalised = train(tmp_path / "run", **keys), train(tmp_path / "plain", **keys | {"z_loss": None})
    theirs = AutoModelForSequenceClassification.from_pretrained(export(run, tmp_path / "hf"))
    ids = [2049, 5, 6, 2050]
    for name in (run, tmp_path / "hf", export(run, tmp_path / "adapter", "--adapter")):
        torch.testing.assert_close(api.load(name)[0](ids)[-1], theirs(torch.tensor([ids])).logits[0])
    assert "writes no text" in refused("generate", "--model", run)
    start = api.load(run, iteration=0)[0]
    sides = [IndexedDataset(f"{keys['data_path']}_{side}_document") for side in ("chosen", "rejected")]
    scores = [start(side[number].astype(int))[-1] for side in sides for number in documents_of_steps(run)[0]]
    [gradient] = torch.autograd.grad(0.02 * torch.cat(scores).square().sum() / 6, start.score.weight)
    moved = open_model(unpenalised).read("score.weight") - open_model(run).read("score.weight")
    torch.testing.assert_close(moved / 0.05, gradient, atol=1e-5, rtol=0)


@pytest.mark.parametrize("objective", ["dpo", "rm"])
def test_scores_of_pairs_are_those_of_validation(objective, runs, tmp_path, capsys):
    run = train(tmp_path / "run", **runs[objective] | HELD_OUT)
    folder = runs[objective]["data_path"].parent
    raw = [folder / "preferences.jsonl", "--prompt-field=prompt", "--chosen-field=chosen", "--rejected-field=rejected"]
    for name, given in {"raw": raw, "dataset": [folder / "p_chosen_document"]}.items():
        assert main(list(map(str, ["score", "--model", run, "--output", tmp_path / name, "--input", *given]))) == 0
        table = pyarrow.parquet.read_table(tmp_path / name, filters=[("split", "=", "valid")]).to_pydict()
        for column in ("loss", "margin", "chosen_reward"):
            assert torch.tensor(table[column]).mean() == pytest.approx(metric(run, f"valid/{column}")[2], abs=1e-5)
        assert preference_records()[16]["rejected"][0]["content"] in table["rejected_response"][0]
    assert f"accuracy {metric(run, 'valid/accuracy')[2]:.1%} over 8 pairs" in capsys.readouterr().out


def test_a_kto_run_is_scored_against_its_reference_despite_an_ignored_dpo_key(runs, tmp_path):
    run = train(tmp_path / "run", **runs["kto"] | {"train_iters": 1, "dpo_reference_free": True})
    pairs = f"{runs['dpo']['data_path']}_chosen_document"
    assert (
        main(["score", f"--model={run / 'global_step0'}", f"--input={pairs}", f"--output={tmp_path / 'scores'}"]) == 0
    )
    # At step 0 the model is its own reference.
    assert not any(pyarrow.parquet.read_table(tmp_path / "scores")["margin"].to_pylist())


def test_data_of_another_kind_is_named(runs, tmp_path, refused):
    for objective, data, advice in [("dpo", "kto", "--chosen-field"), ("kto", "dpo", "--reward-field")]:
        config = write_config(tmp_path / "run", **runs[objective] | {"data_path": runs[data]["data_path"]})
        assert advice in refused("train", config)
    assert "holds pairs" in refused("train", write_config(tmp_path / "run", **runs["dpo"] | {"train_impl": None}))


def test_inspect_shows_both_sides(runs, tmp_path, capsys):
    config = write_config(tmp_path / "run", **runs["dpo"])
    assert main(["inspect", str(config), "--step", "1", "--json"]) == 0
    chosen, rejected = json.loads(capsys.readouterr().out)["samples"][0]["documents"]
    assert (chosen["side"], rejected["side"]) == ("chosen", "rejected") and chosen["document"] == rejected["document"]


def test_broken_pairs_are_refused_before_training(runs, tmp_path, capsys):
    def copy(name, change):
        for kind in ("", "_label"):
            source = IndexedDataset(f"{runs['dpo']['data_path']}_rejected{kind}_document")
            with IndexedWriter(tmp_path / f"{name}{kind}_document", "int32") as writer:
                for document in change([source[number].astype("int32") for number in range(len(source))], kind):
                    writer.add(document)
        chosen = f"{runs['dpo']['data_path']}_chosen_document"
        keys = {"data_path": chosen, "neg_data_path": tmp_path / f"{name}_document"}
        assert train_status(tmp_path / "run", **runs["dpo"] | keys) == 1
        return capsys.readouterr().err

    assert "has 24 documents and" in copy("short", lambda documents, _: documents[1:])
    silent = copy(
        "silent", lambda documents, labels: [0 * documents[0] - 100 if labels else documents[0], *documents[1:]]
    )
    assert "Document 0 of" in silent and "has no response" in silent


@pytest.mark.extended
def test_smollm2_learns_from_adapters_and_from_pairs(shared, hub_folder, tmp_path):
    """Held-out accuracy here is that of the plain log-probabilities, which the model has before training too."""
    model = hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    lines = (shared / "corpora/gsm8k_train.jsonl").read_text().splitlines()
    records = [record for record in map(json.loads, lines) if len(record["question"] + record["answer"]) < 260][:48]
    for record in records:  # the chosen side shows its working, and the rejected one does not
        record["bare"] = f"The answer is {record['answer'].rpartition('#### ')[2]}."
    flags = [write_jsonl(tmp_path / "sums.jsonl", records), tmp_path / "d", "--vocab-file", model]
    assert preprocess(*flags, "--prompt-field=question", "--response-field=answer") == 0
    assert preprocess(*flags, "--prompt-field=question", "--chosen-field=answer", "--rejected-field=bare") == 0
    keys = {"load": model, "lora_rank": 8, "seq_length": 256, "split": "2,1", "train_epochs": 1, "train_batch_size": 4}
    keys |= {"eval_at_start": True, "eval_iters": 4, "optimizer": {"type": "Adam", "params": {"lr": 1e-3}}}
    examples = {"data_path": tmp_path / "d_text_document", "label_data_path": tmp_path / "d_text_label_document"}
    losses = api.train(**keys, **examples, pack_impl="unpacked")["valid/loss"]
    aligned = api.train(**keys, train_impl="dpo", data_path=tmp_path / "d", save=tmp_path / "dpo")
    plain = []
    for name in (model, tmp_path / "dpo"):
        arguments = [f"--model={name}", f"--input={tmp_path}/d_chosen_document", f"--output={tmp_path}/{len(plain)}"]
        assert main(["score", *arguments, "--reference=none"]) == 0
        margins = pyarrow.parquet.read_table(tmp_path / str(len(plain)))["margin"].to_numpy()[32:]
        plain.append((margins > 0).mean())
    print(f"LoRA: {losses}; DPO: {aligned['valid/accuracy']} against the reference, and {plain} without")
    assert losses[8] < 0.9 * losses[0] and aligned["valid/accuracy"][8] > 0.8 and plain[1] > plain[0]
