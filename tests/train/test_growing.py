"""A model gets rows for new tokens, and its template travels from preprocess to the export."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron import api
from megatron.checkpoint.opening import open_model
from megatron.messages import UserError
from megatron.plan.resolve import resolve_run
from megatron.plan.settings import settings_for
from tests.support.hf_models import export, random_model
from tests.support.runs import assert_same_run, tensors, train, train_status, write_config
from tests.support.text_tools import chat_tokenizer, preprocess, write_jsonl

SHORT = {"train_iters": 2, "train_batch_size": 4, "split": "8,1,1", "no_weight_tying": True}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(tmp_path_factory.mktemp("growing") / "base", **SHORT)


def chats(folder, tokenizer, *flags):
    source = write_jsonl(folder / "a.jsonl", [{"q": f"{number}?", "a": "<act>"} for number in range(40)])
    flags = ["--prompt-field", "q", "--response-field", "a", "--chat-template", "default", *flags]
    assert preprocess(source, folder / "d", "--vocab-file", tokenizer, *flags) == 0
    return {"data_path": folder / "d_text_document", "label_data_path": folder / "d_text_label_document"}


def start_of(folder, **keys):
    return resolve_run(settings_for("train", [str(write_config(folder, **keys))]))


def test_a_grown_run_resumes_and_exports(base, tmp_path, capsys):
    keys = SHORT | chats(tmp_path, base, "--added-tokens", "<act>") | {"load": base, "finetune": True}
    before = tensors(base)
    for tensor_ranks in (1, 2):
        start = start_of(tmp_path / "run", **keys, model_parallel_size=tensor_ranks)
        assert (start.tokenizer.vocab_size, start.config.model.vocab_rows) == (519, 640)
        for name in ("embed.weight", "head.weight"):
            assert torch.equal(start.stored.read(name)[:512], before[name])
            torch.testing.assert_close(start.stored.read(name)[512:], before[name].mean(0).expand(128, -1))
    train(tmp_path / "run", **keys, exit_interval=1)
    assert "grows from 512 rows to 640" in capsys.readouterr().err
    assert train_status(tmp_path / "run", **keys, added_tokens=["<late>"]) == 1
    assert "adds the token '<late>'" in capsys.readouterr().err
    assert_same_run(train(tmp_path / "run", **keys), train(tmp_path / "whole", **keys))
    export(tmp_path / "run", tmp_path / "hf")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "hf"),
        AutoTokenizer.from_pretrained(tmp_path / "hf"),
    )
    assert tokenizer.apply_chat_template([{"role": "user", "content": "<act>"}], return_dict=False)[-3:] == [
        518,
        513,
        10,
    ]
    assert set(model.generation_config.eos_token_id) == {0, 513}
    assert torch.equal(model.get_output_embeddings().weight, tensors(tmp_path / "run")["head.weight"])
    # The first config still names the tokenizer of before, and the next run keeps the tokens all the same.
    later = start_of(tmp_path / "later", **SHORT, load=tmp_path / "run", finetune=True)
    assert (
        later.tokenizer.vocab_size == 519
        and later.tokenizer.chat_template
        and not any("new to" in n for n in later.notices)
    )


def test_keys_add_tokens_in_the_middle_of_a_run(base, tmp_path):
    keys = {**SHORT, "train_iters": 3, "load": base, "chat_template": "default", "added_tokens": ["Darcy"]}
    keys["allow_data_change"] = True
    stored = start_of(tmp_path / "run", **keys).stored
    assert (
        not stored.read("head.weight", "exp_avg")[512:].any() and stored.read("head.weight", "exp_avg_sq")[512:].all()
    )
    tokenizer = open_model(train(tmp_path / "run", **keys)).tokenizer()
    assert tokenizer.encode("Darcy") == [518] and tokenizer.chat_template


def test_padding_and_reserved_rows_count_as_new(tmp_path):
    chat_tokenizer(tmp_path / "hf", None, special=["<|reserved_0|>"])
    random_model("llama", vocab_size=2060, tie_word_embeddings=True).save_pretrained(tmp_path / "hf")
    (tmp_path / "a.yml").write_text(f"{{load: {tmp_path}/hf, finetune: true, added_tokens: [<a>, <b>]}}")
    old, run = (
        open_model(tmp_path / "hf").read("embed.weight"),
        resolve_run(settings_for("train", [f"{tmp_path}/a.yml"])),
    )
    expected = old.clone()
    expected[[2051, 2052]] = old[:2051].mean(0)
    torch.testing.assert_close(run.stored.read("embed.weight"), expected)


def test_data_whose_tokens_do_not_fit_is_refused(base, tmp_path, capsys):
    first = chats(tmp_path, base)["data_path"]
    assert preprocess(write_jsonl(tmp_path / "b.jsonl", ["<x>"] * 99), tmp_path / "b", "--added-tokens", "<x>") == 0
    keys = {**SHORT, "data_path": None, "train_data_paths": [first, tmp_path / "b_text_document"]}
    assert train_status(tmp_path / "run", **keys) == 1
    assert "id 512 is '<x>' in the data, and cannot be in the run's" in capsys.readouterr().err
    keys = {**SHORT, "data_path": first, "added_tokens": ["<x>"]}
    with pytest.raises(UserError, match=r"(?s)was made without it.*allow_untaught_tokens"):
        start_of(tmp_path / "run", **keys, allow_data_change=True)
    assert start_of(tmp_path / "run", **keys, allow_untaught_tokens=True).tokenizer.encode("<x>") == [518]


def test_a_blend_of_two_chat_templates_is_refused(base, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    both = [chats(tmp_path, base), chats(tmp_path / "other", base, "--chat-template", tmp_path / "t.jinja")]
    keys = {**SHORT, "data_path": None, "train_data_paths": [data["data_path"] for data in both]}
    with pytest.raises(UserError, match=r"(?s)another chat template.*allow_mixed_templates"):
        start_of(tmp_path / "run", **keys)
    assert "<|im_start|>" in start_of(tmp_path / "run", **keys, allow_mixed_templates=True).tokenizer.chat_template


@pytest.mark.extended
@pytest.mark.parametrize(
    "layout", [{"model_parallel_size": 2}, {"pipe_parallel_size": 2}, {"zero_optimization": {"stage": 3}}], ids=str
)
def test_every_layout_grows_alike(layout, base, tmp_path):
    keys = SHORT | chats(tmp_path, base) | {"load": base, "finetune": True}
    assert_same_run(train(tmp_path / "many", **keys, **layout, num_gpus=2), train(tmp_path / "one", **keys), 1e-4)


def test_a_control_token_without_a_row_is_no_obstacle(tmp_path):
    """Gemma 3 1B's tokenizer has one."""
    source = tmp_path / "source"
    tokenizer = chat_tokenizer(source, special=["<image>"])
    theirs = random_model("llama", vocab_size=len(tokenizer) - 1, eos_token_id=tokenizer.eos_token_id)
    theirs.save_pretrained(source)
    ids = tokenizer("It is", return_tensors="pt").input_ids
    expected = theirs.generate(ids, max_new_tokens=3, do_sample=False)[0, ids.shape[1] :]
    assert api.generate(source, "It is", maximum_tokens=3) == tokenizer.decode(expected)
    with pytest.raises(UserError, match="control token 2051"):
        api.generate(source, "<image>")

    records = write_jsonl(tmp_path / "a.jsonl", [{"q": f"{number}?", "a": "<act>"} for number in range(20)])
    for name, added, rows in (("same", [], 2051), ("grown", ["--added-tokens", "<act>"], 2176)):
        run = tmp_path / name
        flags = ["--vocab-file", source, "--prompt-field", "q", "--response-field", "a", *added]
        assert preprocess(records, run, *flags) == 0
        keys = {"train_iters": 1, "train_batch_size": 2, "seq_length": 32, "lora_rank": 2, "lr": 0.1}
        api.train(load=source, data_path=f"{run}_text_document", save=run, **keys)
        ours = api.load(run)[0](ids)
        exported = AutoModelForCausalLM.from_pretrained(api.export(run, tmp_path / f"{name}-hf"))
        assert exported.config.vocab_size == rows
        torch.testing.assert_close(exported(ids).logits, ours, atol=1e-4, rtol=0)
        base = AutoModelForCausalLM.from_pretrained(source)
        if added:
            base.resize_token_embeddings(len(tokenizer) + 1)
        adapted = PeftModel.from_pretrained(base, api.export(run, tmp_path / f"{name}-adapter", adapter=True))
        logits = adapted(ids).logits
        torch.testing.assert_close(logits, ours[..., : logits.shape[-1]], atol=1e-4, rtol=0)


def test_ordinary_tokens_without_rows_are_refused(tmp_path):
    chat_tokenizer(tmp_path, eos="<|endoftext|>")
    random_model("llama", vocab_size=2000).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="only 2000 embedding rows"):
        api.generate(tmp_path, "It is")
