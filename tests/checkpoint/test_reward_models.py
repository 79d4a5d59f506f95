"""A reward is read at the same token here, in `transformers` and in TRL."""

import json

import numpy as np
import peft
import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from megatron.infer.likelihood import Scorer
from megatron.jobs.scoring.inputs import ScoringInput
from megatron.run.cli import main
from tests.support.hf_models import SIZES, export, native_checkpoint, random_model, word_tokenizer
from tests.support.runs import metric, train

END = 3
TEXTS = [[5, 6, 7, END], [8, END, 9, END, END], [10, 11], [END]]


def classifier(folder, pad_token_id):
    config = random_model("llama", eos_token_id=END, pad_token_id=pad_token_id, num_labels=1).config
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    for weight in model.parameters():
        weight.data.normal_(0, 0.3)
    model.save_pretrained(word_tokenizer(folder))
    return model


def rewards_here(name):
    return (
        Scorer(load_model(open_model(name))).score([ScoringInput(np.array(ids), None) for ids in TEXTS]).sums.tolist()
    )


@torch.no_grad()
def rewards_alone(model, texts=TEXTS):
    return [model(torch.tensor([ids])).logits.item() for ids in texts]


@torch.no_grad()
def rewards_as_trl_pads(folder):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.config.pad_token_id = tokenizer.pad_token_id
    return model(**tokenizer.pad({"input_ids": TEXTS}, return_tensors="pt")).logits[:, 0].tolist()


def one_step_from(source, tmp_path, **more):
    pairs = [{"prompt": "w5 w6", "chosen": f" w{7 + n} w9", "rejected": f" w{20 + n}"} for n in range(4)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    flags = ["--prompt-field=prompt", "--chosen-field=chosen", "--rejected-field=rejected"]
    flags += [f"--input={tmp_path / 'pairs.jsonl'}", f"--output-prefix={tmp_path / 'p'}"]
    flags += ["--tokenizer-type=HFTokenizer", f"--vocab-file={source}"]
    assert main(["preprocess", *flags]) == 0
    keys = dict.fromkeys([*SIZES, "pos_emb", "tokenizer_type"]) | {"data_path": tmp_path / "p", "split": "1"}
    keys |= {"eval_iters": 0, "train_iters": 1, "train_batch_size": 4, "verify_fast_paths": False}
    return train(tmp_path / "run", load=source, finetune=True, train_impl="rm", **keys, **more)


@pytest.mark.parametrize("pad_token_id", [END, 1, None])
def test_a_classifier_keeps_its_rewards_in_and_out(pad_token_id, tmp_path):
    expected = pytest.approx(rewards_alone(classifier(tmp_path / "source", pad_token_id)), abs=1e-5)
    out = export(tmp_path / "source", tmp_path / "out")
    assert rewards_here(tmp_path / "source") == expected
    assert rewards_here(out) == expected
    assert rewards_alone(AutoModelForSequenceClassification.from_pretrained(out)) == expected
    assert rewards_as_trl_pads(out) == expected


@pytest.mark.parametrize(("with_bos", "tokens"), [(True, 96), (False, 90), (False, 96)])
def test_a_reward_model_from_here_can_be_padded_there(with_bos, tokens, tmp_path):
    native_checkpoint(tmp_path / "run", word_tokenizer(tmp_path / "words", tokens, with_bos), reward_head=True)
    out = export(tmp_path / "run", tmp_path / "out")
    assert rewards_as_trl_pads(out) == pytest.approx(rewards_here(tmp_path / "run"), abs=1e-5)
    assert len(AutoTokenizer.from_pretrained(out)) == tokens + 1
    assert AutoTokenizer.from_pretrained(export(out, tmp_path / "again")).pad_token_id == tokens


def test_a_padding_token_that_would_move_the_reward_is_refused(tmp_path, refused):
    native_checkpoint(tmp_path / "run", word_tokenizer(tmp_path / "words"), reward_head=True)
    classifier(tmp_path / "trl", END)
    for name, pad_token_id in (("run", END), ("trl", 1)):
        flags = ["--model", tmp_path / name, "--output_dir", tmp_path / "out", "--pad-token-id", pad_token_id]
        assert "Leave the flag out" in refused("export", *flags)
    out = export(tmp_path / "run", tmp_path / "out", "--pad-token-id", 1)
    assert rewards_as_trl_pads(out) == pytest.approx(rewards_here(tmp_path / "run"), abs=1e-5)


def test_training_continues_at_the_token_that_trl_trained(tmp_path):
    original = classifier(source := tmp_path / "source", END)
    run = one_step_from(source, tmp_path)
    chosen = torch.tensor(rewards_alone(original, [[5, 6, 7 + n, 9, END] for n in range(4)]))
    rejected = torch.tensor(rewards_alone(original, [[5, 6, 20 + n, END] for n in range(4)]))
    assert metric(run, "train/loss")[1] == pytest.approx(-F.logsigmoid(chosen - rejected).mean().item(), abs=1e-5)
    assert rewards_as_trl_pads(export(run, tmp_path / "out")) == pytest.approx(rewards_here(run), abs=1e-5)


def test_an_adapter_is_read_at_the_token_that_trl_trained(tmp_path):
    random_model("llama", eos_token_id=END).save_pretrained(base := word_tokenizer(tmp_path / "base"))
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=END)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "adapter")
    AutoTokenizer.from_pretrained(base, pad_token="<|endoftext|>").save_pretrained(tmp_path / "adapter")
    expected = pytest.approx(rewards_alone(model), abs=1e-5)
    assert rewards_here(tmp_path / "adapter") == expected
    assert rewards_as_trl_pads(export(tmp_path / "adapter", tmp_path / "out")) == expected


def test_an_adapter_keeps_its_rewards_on_a_base_that_pads_with_the_end_token(tmp_path):
    random_model("llama", eos_token_id=END, pad_token_id=END).save_pretrained(base := word_tokenizer(tmp_path / "base"))
    run = one_step_from(base, tmp_path, lora_rank=2)
    out = export(run, tmp_path / "out", "--adapter")
    expected = pytest.approx(rewards_here(run), abs=1e-5)
    assert rewards_alone(peft.AutoPeftModelForSequenceClassification.from_pretrained(out, num_labels=1)) == expected
    assert rewards_here(out) == expected


def test_an_export_with_a_new_padding_token_still_scores_the_run_s_data(tmp_path):
    random_model("llama", eos_token_id=END).save_pretrained(base := word_tokenizer(tmp_path / "base"))
    run = one_step_from(base, tmp_path)
    margins = []
    for model in (run, export(run, tmp_path / "out")):
        scores = tmp_path / f"{model.name}-scores"
        assert main(["score", f"--model={model}", f"--input={tmp_path}/p_chosen_document", f"--output={scores}"]) == 0
        margins.append(pyarrow.parquet.read_table(scores)["margin"].to_pylist())
    assert margins[1] == pytest.approx(margins[0], abs=1e-5)
