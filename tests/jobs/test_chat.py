"""`deepy chat` and templated generation, against `transformers`."""

import io
import os
import pty
import re
import select
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron import api
from megatron.config.schema.inference import GenerationConfig
from megatron.config.schema.model import ModelConfig
from megatron.jobs.chat import Chat
from megatron.jobs.generate import TextGenerator
from megatron.jobs.loading import GenerationDefaults
from megatron.kernels.linear import PackedLinear, plain_linear
from megatron.messages import printable
from megatron.model import LanguageModel
from megatron.run.cli import main
from megatron.run.commands.chat import _respond
from megatron.tokenizer.backends import ByteTokenizer
from megatron.tokenizer.build import with_template
from tests.support.hf_models import random_model
from tests.support.runs import ROOT
from tests.support.text_tools import CHATML, chat_tokenizer

QUESTIONS = ["Who is Mr. Darcy?", "And his sister?", "Say it in 中文."]
# Shortens earlier replies, as templates that drop old reasoning do.
FORGETFUL = CHATML.replace("{{ m.content }}", "{{ m.content[3:] if m.role == 'assistant' else m.content }}")


def save_model(folder, template=CHATML, context=256):
    chat_tokenizer(folder, template)
    ids = {"bos_token_id": 2048, "eos_token_id": 2050}
    random_model("llama", vocab_size=2051, max_position_embeddings=context, **ids).save_pretrained(folder)
    return folder


def their_replies(name, questions, count, system=None):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    messages = [{"role": "system", "content": system}] * bool(system)
    for question in questions:
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=count)[0, inputs["input_ids"].shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(new, skip_special_tokens=True)})
    return [message["content"] for message in messages if message["role"] == "assistant"]


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(model, typed, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        capsys.readouterr()
        status = main(["chat", "--model", str(model), *flags])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each pass through a model."""
    counts, hidden_states = [], LanguageModel.hidden_states

    def counting(model, tokens, *arguments, **options):
        counts.append(tokens.shape[1])
        return hidden_states(model, tokens, *arguments, **options)

    monkeypatch.setattr(LanguageModel, "hidden_states", counting)
    return counts


def shown(replies):
    return "".join(f"{printable(reply, sys.stdout)}\n" for reply in replies)


@pytest.mark.parametrize("template", [CHATML, FORGETFUL], ids=["stable", "forgetful"])
def test_a_conversation_equals_that_of_transformers(template, tmp_path, chat, fed):
    model = save_model(tmp_path, template)
    expected = their_replies(model, QUESTIONS, 8, "Be brief.")
    flags = ["--system", "Be brief.", "--set", "maximum_tokens=8"]
    status, out, err = chat(model, "\ufeff" + "\r\n\r\n".join(QUESTIONS), *flags)
    assert (status, out) == (0, shown(expected)) and "stopped at 8 tokens" in err
    reused, fed[:] = fed[16], []
    assert chat(model, "\n".join(QUESTIONS), *flags, "--set", "recompute=true")[1] == out
    assert reused < fed[16] / 2  # the first pass of the third turn
    keys = {"apply_chat_template": True, "system_prompt": "Be brief.", "maximum_tokens": 8}
    assert api.generate(model, QUESTIONS, **keys)[0] == expected[0]


def test_commands_and_a_full_context(tmp_path, chat):
    model, flags = save_model(tmp_path, context=48), ("--set", "maximum_tokens=4")
    first, joined = (their_replies(model, [text], 4)[0] for text in ("a", "a\nb"))
    with_system = their_replies(model, ["a"], 4, "Be brief.")[0]
    typed = "a\n/undo\na\\\nb\n/clear\n/system Be brief.\na\n/exit\na\n"
    assert chat(model, typed, *flags)[1] == shown([first, joined, with_system])
    long = "It is a truth universally acknowledged, that a single man must be in want of a wife."
    status, out, err = chat(model, f"a\n{long}\n{long * 2}\n", *flags)
    assert (status, out) == (1, shown([first, *their_replies(model, [long], 4)]))
    assert "the oldest turn is forgotten" in err and "fill the context of 48. Shorten it." in err
    assert "filled the model's context of 48" in chat(model, "a\n")[2]
    status, out, err = chat(model, "/sytem Be brief.\n")
    assert (status, out) == (1, "") and "Did you mean `/system`?" in err
    assert chat(model, "/etc/hosts\n", *flags)[1] == shown(their_replies(model, ["/etc/hosts"], 4))
    assert "the message is not valid UTF-8" in chat(model, "\udcff\n")[2]


def test_a_model_without_a_template(tmp_path, chat):
    model = save_model(tmp_path, template=None)
    status, _, err = chat(model, "a\n")
    assert status == 1 and "has no chat template" in err
    status, _, err = chat(model, "a\n", "--set", "chat_template=default", "--set", "maximum_tokens=2")
    assert status == 0 and "spelt in pieces" in err


def byte_chat(**keys):
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 400}
    config = ModelConfig(**sizes, padded_vocab_size=518, pos_emb="rotary", init_method_std=0.3, **keys)
    generation = GenerationConfig(apply_chat_template=True, maximum_tokens=6)
    defaults = GenerationDefaults.read({"suppress_tokens": [0, *range(128, 518)]}, 0, 518)
    model = LanguageModel(config).initialize(0).eval()
    return Chat(TextGenerator(model, with_template(ByteTokenizer(), "default"), generation, defaults, 0))


@pytest.mark.parametrize("keys", [{}, {"attention_config": ("mamba", "global")}], ids=["attention", "recurrent"])
def test_the_prefix_cache_changes_no_reply(keys, monkeypatch):
    """Not after an undo, nor after Ctrl-C in the middle of a pass."""
    kept, afresh = byte_chat(**keys), byte_chat(**keys)
    afresh._generator.config = afresh._generator.config.model_copy(update={"recompute": True})
    for chat in (kept, afresh):
        pieces = []

        def interrupt(*_, pieces=pieces):
            if len(pieces) == 3:
                raise KeyboardInterrupt

        with chat._generator.model.blocks["1"].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            chat.reply("one", pieces.append)
        assert chat.messages[1]["content"] == "".join(pieces)
        for text in ("two", "three", "undone"):
            chat.reply(text, pieces.append)
        del chat.messages[-2:]
        chat.reply("four", pieces.append)
    assert kept.messages == afresh.messages and len({message["content"] for message in kept.messages}) == 8


def test_a_reply_is_shown_in_whole_characters_and_cannot_control_the_terminal(monkeypatch, capsys):
    chat, reply = byte_chat(), "😀\x1b]0;x\x07\r\x9b2J"
    script = iter([*reply.encode(), 513])
    chat._generator.config = chat._generator.config.model_copy(update={"maximum_tokens": 99})
    monkeypatch.setattr("megatron.infer.generation.sample_tokens", lambda *_: torch.tensor([next(script)]))
    _respond(chat, "a")
    assert capsys.readouterr() == ("😀\\x1b]0;x\\x07\\r\\x9b2J\n", "") and chat.messages[1]["content"] == reply


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_packed_linear_matches_the_reference(rows):
    inputs, weight = torch.randn(rows, 3, 256)[:, -1:], torch.randn(520, 256) / 16
    for addend in (None, torch.randn(520), torch.randn(rows, 1, 520)):
        torch.testing.assert_close(
            PackedLinear(weight, 8)(inputs, weight, addend), plain_linear(inputs, weight, addend)
        )


@pytest.mark.extended
def test_at_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, ROOT / "deepy.py", "chat", "--model", save_model(tmp_path, context=100_000)]
    command += ["--set", "maximum_tokens=90000", "--set", "top_k=5"]

    def after(keys, wanted):
        os.write(ours, keys)
        seen = b""
        while not re.search(wanted, seen, re.DOTALL):
            assert select.select([ours], [], [], 300)[0], seen
            seen += os.read(ours, 4096)

    with subprocess.Popen(["setsid", "-cw", *command], stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            after(b"", b"> ")
            after(b"/help\n", b"/undo")
            after(b"Hello\n", b"e ")
            after(b"\x03", rb"\(stopped\).*> ")  # a terminal drops a Ctrl-D that comes before the prompt
            after(b"\x04", b"\n")
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.extended
def test_smollm2_answers_as_in_transformers(chat, hub_folder):
    name = hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    questions = ["My name is Ann. What is the capital of France?", "And of Japan?", "What is my name?"]
    status, out, _ = chat(name, "\n".join(questions), "--set", "maximum_tokens=48")
    assert (status, out) == (0, shown(their_replies(name, questions, 48))) and "Paris" in out
