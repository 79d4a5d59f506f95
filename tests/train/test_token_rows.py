"""In a frozen embedding or head, the rows of tokens that the model has not learnt still train."""

import json
import math

import peft
import pytest
import tokenizers
import torch

from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from megatron.checkpoint.views import AsReference, find_untrained_ids, has_lost_reference, merge_adapters
from megatron.data.indexed import IndexedDataset
from megatron.messages import UserError
from megatron.plan.resolve import resolve_run
from megatron.plan.settings import settings_for
from megatron.tokenizer.base import HuggingFaceTokenizer
from tests.support.hf_models import export, logit_gap, random_model, some_tokens, word_tokenizer
from tests.support.runs import AUSTEN, assert_same_run, metric, tensors, train, write_config
from tests.support.text_tools import CHATML, SAMPLE_TOKENIZER, chat_tokenizer, preprocess, write_jsonl
from tests.support.tuning import (
    FROM_THE_MODEL,
    assert_same_gradients,
    descend,
    documents_of_steps,
    preference_records,
    save_chat_model,
    write_preference_data,
)

START = 2049
STOP = 2050
ADAM = {"type": "Adam", "params": {"lr": 0.01}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    return write_preference_data(folder, save_chat_model(folder / "chat"))


@pytest.fixture(scope="module")
def new_data(tmp_path_factory):
    """Its template has added the two tokens."""
    folder = tmp_path_factory.mktemp("new-rows")
    (folder / "chat.jinja").write_text(CHATML)
    flags = ["--vocab-file", save_plain_model(folder / "base"), "--chat-template", folder / "chat.jinja"]
    flags += ["--added-tokens", "<|start|>", "<|end|>", "--prompt-field", "prompt"]
    source = write_jsonl(folder / "a.jsonl", [record | {"label": True} for record in preference_records()])
    assert preprocess(source, folder / "p", *flags, "--chosen-field", "chosen", "--rejected-field", "rejected") == 0
    assert preprocess(source, folder / "r", *flags, "--response-field", "completion") == 0
    examples = {"data_path": folder / "r_text_document", "label_data_path": folder / "r_text_label_document"}
    return {
        "normal": FROM_THE_MODEL | examples | {"pack_impl": "unpacked"},
        "dpo": FROM_THE_MODEL | {"train_impl": "dpo", "data_path": folder / "p"},
    }


def save_plain_model(folder, family="llama", **settings):
    """It has neither the chat's tokens nor rows for them."""
    backend = tokenizers.Tokenizer.from_file(str(SAMPLE_TOKENIZER))
    backend.add_special_tokens(["<s>"])
    folder.mkdir()
    HuggingFaceTokenizer(backend, {"bos_token": "<s>", "eos_token": "<s>"}, None).save_huggingface(folder)
    random_model(family, vocab_size=START, bos_token_id=2048, eos_token_id=2048, **settings).save_pretrained(folder)
    return folder


def ids_of(folder, **keys):
    return resolve_run(settings_for("train", [str(write_config(folder, **keys))])).config.model.trainable_token_ids


@pytest.mark.parametrize(
    ("family", "settings", "more"),
    [
        ("llama", {}, {}),
        (
            "gemma2",
            {"head_dim": 12, "num_key_value_heads": 2, "final_logit_softcapping": 3.0},
            {"loss_chunk_tokens": 7},
        ),
        ("llama", {"tie_word_embeddings": True}, {"fused_loss": False}),
    ],
    ids=["untied", "tied-and-capped", "plain-loss"],
)
def test_new_rows_train_as_pefts_do(family, settings, more, new_data, tmp_path, capsys):
    keys = new_data["normal"] | more | {"load": save_plain_model(tmp_path / "base", family, **settings), "lora_rank": 2}
    run = train(tmp_path / "run", **keys)
    assert "warning" not in capsys.readouterr().err
    start = open_model(run, 0)
    assert start.config.trainable_token_ids == (START, STOP)

    def in_peft(step):
        base = type(random_model(family, **settings)).from_pretrained(grown, attn_implementation="eager")
        adapter = export(run, tmp_path / str(step), "--adapter", "--iteration", step)
        return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True).eval()

    grown = export(run, tmp_path / "grown", "--iteration", 0)  # with the run's padding, which takes part in the loss
    theirs = in_peft(0)
    datasets = [IndexedDataset(keys[key]) for key in ("data_path", "label_data_path")]
    for step, documents in enumerate(documents_of_steps(run), 1):
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(dataset[n].astype(int)) for n in documents], True, padding)
            for dataset, padding in zip(datasets, (0, -100), strict=True)
        )
        loss = theirs(ids, labels=labels).loss
        assert metric(run, "train/loss")[step] == pytest.approx(loss.item(), abs=1e-5)
        descend(theirs, loss)
    assert_same_gradients(in_peft(2), theirs)
    for name in filter(start.has, ("embed.weight", "head.weight")):
        moved = (merge_adapters(open_model(run)).read(name) != start.read(name)).any(1)
        assert moved.nonzero().flatten().tolist() == [START, STOP]


@pytest.mark.parametrize("tuning", [{"lora_rank": 2}, {"freeze": "*"}, {"freeze": ["embed", "head"]}], ids=str)
def test_dpos_reference_stays_the_starting_model(tuning, new_data, tmp_path):
    keys = new_data["dpo"] | tuning | {"load": save_plain_model(tmp_path / "base"), "optimizer": ADAM}
    whole = train(tmp_path / "whole", **keys)
    train(tmp_path / "run", **keys, exit_interval=1)
    assert_same_run(train(tmp_path / "run", **keys), whole)
    assert metric(whole, "train/loss")[1] == pytest.approx(math.log(2))
    assert metric(whole, "train/margin")[2] != 0
    assert tensors(whole)["head.adapter.rows"].any(1).all()
    stored = open_model(whole)
    assert not has_lost_reference(stored)
    start = load_model(merge_adapters(open_model(whole, 0)))
    assert logit_gap(load_model(AsReference(stored)), start, some_tokens()) == 0
    assert logit_gap(load_model(stored), start, some_tokens()) > 0.01


def test_control_tokens_that_the_base_never_trained(data, tmp_path):
    keys = data["normal"] | {"lora_rank": 2}
    assert ids_of(tmp_path / "run", **keys) is None
    corruptions = {
        "twins": lambda model: model.lm_head.weight[STOP].copy_(model.lm_head.weight[9] + 1e-3),
        "decayed": lambda model: model.model.embed_tokens.weight[STOP].mul_(1e-3),
        "mean": lambda model: model.lm_head.weight.add_(1)[STOP].copy_(model.lm_head.weight.mean(0)),
    }
    for name, corrupt in corruptions.items():
        with torch.no_grad():
            corrupt(model := random_model("llama", vocab_size=2051))
        model.save_pretrained(tmp_path / name)
        chat_tokenizer(tmp_path / name, CHATML)
        assert ids_of(tmp_path / "run", **keys | {"load": tmp_path / name}) == (STOP,), name
    keys["load"] = tmp_path / "mean"
    assert ids_of(tmp_path / "run", **keys, trainable_token_ids=[]) == ()
    assert ids_of(tmp_path / "run", **keys, unfreeze=["embed", "head"]) is None
    with pytest.raises(UserError, match="`trainable_token_ids` has the id 2051"):
        ids_of(tmp_path / "run", **keys, trainable_token_ids=[2051])
    chat_tokenizer(tmp_path / "mean", None)  # it has the tokens, and no use for them
    assert START in ids_of(tmp_path / "run", **keys)


@pytest.mark.parametrize("earlier", [[], ["Darcy"]], ids=["first", "more"])
def test_a_run_gains_rows_for_the_tokens_that_it_adds_on_the_way(earlier, tmp_path):
    keys = FROM_THE_MODEL | {"data_path": AUSTEN, "added_tokens": earlier}
    keys |= {"load": save_plain_model(tmp_path / "base"), "lora_rank": 2, "optimizer": ADAM}
    before = merge_adapters(open_model(train(tmp_path / "run", **keys, exit_interval=1))).read("head.weight")
    keys |= {"added_tokens": [*keys["added_tokens"], "Bennet"], "allow_data_change": True}
    start = resolve_run(settings_for("train", [str(write_config(tmp_path / "run", **keys))])).stored
    count = len(keys["added_tokens"])
    assert torch.equal(merge_adapters(start).read("head.weight")[: START + count - 1], before[: START + count - 1])
    rows = tensors(train(tmp_path / "run", **keys))["head.adapter.rows"]
    assert len(rows) == count and rows.any(1).all()


@pytest.mark.parametrize(
    ("tied", "tuning", "advised"),
    [
        (False, {"lora_rank": 2, "unfreeze": "*norm"}, ["*norm", "embed", "head"]),
        (True, {"freeze": "embed"}, ["embed"]),
    ],
)
def test_frozen_rows_do_not_meet_a_new_vocabulary(tied, tuning, advised, tmp_path):
    keys = FROM_THE_MODEL | tuning | {"data_path": AUSTEN, "allow_data_change": True}
    keys["load"] = save_plain_model(tmp_path / "base", tie_word_embeddings=tied)
    keys |= {"tokenizer_type": "HFTokenizer", "vocab_file": word_tokenizer(tmp_path / "words")}
    with pytest.raises(UserError, match="frozen rows cannot learn") as refusal:
        ids_of(tmp_path / "run", **keys)
    assert f"`unfreeze: {json.dumps(advised)}`" in str(refusal.value)
    assert ids_of(tmp_path / "run", **keys | {"unfreeze": advised}) is None
    assert ids_of(tmp_path / "run", **keys, trainable_token_ids=[]) == ()


@pytest.mark.extended
def test_a_real_base_model_is_told_from_its_chat_version(hub_folder):
    for name, expected in {"SmolLM2-135M": {1, 2}, "SmolLM2-135M-Instruct": set()}.items():
        assert find_untrained_ids(open_model(hub_folder(f"HuggingFaceTB/{name}")), [0, 1, 2, 30, 5000]) == expected
