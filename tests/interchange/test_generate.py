import io
import json
import sys

import pytest
import torch
from hf_models import ROWS, export, load_strictly, logits_of, native_checkpoint, random_model, word_tokenizer
from hypothesis import given
from hypothesis import strategies as st

from megatron.checkpoint import load_model, open_model
from megatron.infer.generation import choose_tokens, generate_tokens
from megatron.infer.prompts import typed_prompts
from megatron.run.cli import main

PROMPTS = [[5, 9, 33, 8, 70, 12, 41, 41, 6, 19, 27], [17], [44, 2, 90, 61]]


def greedy(model, prompt, count, eod_id):
    output = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, eos_token_id=eod_id)
    return [token for token in output[0, len(prompt) :].tolist() if token != eod_id]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {"tie_word_embeddings": False}),
        ("gptj", {"rotary_dim": 4}),
        ("gpt_neox", {"hidden_size": 64}),
        ("mistral", {"num_key_value_heads": 2, "sliding_window": 6}),
    ],
)
def test_greedy_batches_match_transformers_one_by_one(model_type, settings, tmp_path):
    theirs = random_model(model_type, **settings)
    theirs.save_pretrained(tmp_path)
    ours = load_model(open_model(tmp_path))
    eod_id = greedy(theirs, PROMPTS[2], 6, ROWS)[-1]  # so that at least one row ends early
    expected = [greedy(theirs, prompt, 20, eod_id) for prompt in PROMPTS]
    options = {"max_new_tokens": 20, "eod_id": eod_id, "vocab_size": ROWS}
    assert generate_tokens(ours, PROMPTS, **options) == expected
    assert generate_tokens(ours, PROMPTS, recompute=True, **options) == expected
    assert generate_tokens(ours, PROMPTS[:1], **options) == expected[:1]


@pytest.mark.parametrize("pos_emb", ["learned", "alibi"])
def test_each_row_runs_until_it_fills_the_context(pos_emb, tmp_path):
    model = native_checkpoint(tmp_path, pos_emb=pos_emb, max_position_embeddings=16, no_weight_tying=True)
    results = generate_tokens(model, PROMPTS, max_new_tokens=99, eod_id=ROWS - 1, vocab_size=ROWS - 1)
    for prompt, new in zip(PROMPTS, results, strict=True):
        assert len(prompt + new) == 16
        likeliest = logits_of(model, torch.tensor([prompt + new]))[0, :, :-1].argmax(-1)
        assert likeliest[len(prompt) - 1 : -1].tolist() == new


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.5, 0, 0), (0, 3, 0), (2, 0, 0.6), (1.5, 5, 0.8)])
def test_sampling_follows_the_distribution_of_transformers(temperature, top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = torch.tensor([[0.3, 2.0, -1.0, 1.1, 0.0, 1.6, -0.4, 0.7]])
    scores = TopKLogitsWarper(top_k or 8)(None, logits / (temperature or 1))
    expected = TopPLogitsWarper(top_p or 1.0)(None, scores).softmax(-1)[0]
    drawn = choose_tokens(logits.expand(20000, -1), temperature, top_k, top_p, torch.Generator().manual_seed(0))
    shares = drawn.bincount(minlength=8) / len(drawn)
    assert torch.equal(shares > 0, expected > 0)
    assert (shares - expected).abs().max() < 0.012


@given(st.lists(st.text("ab \n", max_size=6).map(lambda text: f"x{text}"), max_size=4))
def test_typed_prompts_come_back_whole(prompts):
    typed = "".join(f"{prompt}END\n" for prompt in prompts)
    assert list(typed_prompts(io.StringIO(typed), "END")) == prompts


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run with two checkpoints, and its config file."""
    monkeypatch.chdir(tmp_path)
    for step in (1, 2):
        native_checkpoint(tmp_path / "run", word_tokenizer(tmp_path / "words", 90), step, no_weight_tying=True)
    (tmp_path / "run.yml").write_text("{save: run, load: not/there/yet, model_parallel_size: 2, pipe_parallel_size: 2}")
    return tmp_path


def samples(*arguments, file="samples.txt"):
    assert main(["generate.py", *arguments]) == 0
    with open(file) as lines:
        return [json.loads(line) for line in lines]


def test_input_file_short_form_and_interactive_agree_with_transformers(run, capsys, monkeypatch):
    theirs = load_strictly(export(run / "run", run / "out"))
    expected = ["".join(f" w{token}" for token in greedy(theirs, prompt, 5, 3)) for prompt in ([5, 9], [17])]
    (run / "prompts.txt").write_bytes(b"\xef\xbb\xbfw5 w9\r\n\r\n w17 \r\n")
    five = ["--set", "maximum_tokens=5"]
    found = samples("run.yml", "--set", "text_gen_type=input-file", "--set", "sample_input_file=prompts.txt", *five)
    assert [(sample["context"], sample["text"]) for sample in found] == [("w5 w9", expected[0]), ("w17", expected[1])]
    assert "one process" in capsys.readouterr().err

    (run / "samples.txt").unlink()
    assert main(["generate", "--model", "out", "--prompt", "w17", *five]) == 0
    assert capsys.readouterr().out == f"w17{expected[1]}\n"
    assert main(["generate", "--model", "run", "--set", "iteration=1", "--prompt", "w17", *five]) == 0
    assert capsys.readouterr().out != f"w17{expected[1]}\n"

    monkeypatch.setattr(sys, "stdin", io.StringIO(f"w5 w9\n{'w4 ' * 70}\n\nw17"))
    assert main(["generate", "run.yml", "--set", "text_gen_type=interactive", *five]) == 0
    printed = capsys.readouterr()
    assert printed.out.splitlines()[::2] == [f"w5 w9{expected[0]}", f"w17{expected[1]}"]
    assert "70 tokens" in printed.err
    assert not (run / "samples.txt").exists()


def test_unconditional_samples_follow_the_seed(run):
    def texts(*arguments):
        return [sample["text"] for sample in samples("run.yml", "text_generation.yml", "--batch_size", "3", *arguments)]

    first = texts()
    assert len(set(first)) == 4
    assert texts() == first != texts("--set", "seed=5")


def test_gpt_neox_s_own_config_files(shared, run):
    folder = shared / "neox/reference/checkpoints/pythia_mp2"
    files = [str(folder / "config.yml"), str(shared / "neox/configs/text_generation.yml")]
    found = samples(*files, "--set", f"load={folder}", file="sample_output.txt")
    assert len(found) == 10
    assert all(sample["finished"] != (sample["length"] == 31) for sample in found)


def test_a_terminal_without_unicode(run, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    assert main(["generate", "--model", "run", "--prompt", "café"]) == 0
    assert terminal.buffer.getvalue().startswith(b"caf\\xe9 w")


def test_mistakes(run, refused):
    (run / "latin.txt").write_bytes(b"w5\ncaf\xe9\n")
    (run / "long.txt").write_text("w5\n" + "w6 " * 64)
    (run / "samples.txt").write_text("earlier")
    assert "--model" in refused("generate", "--prompt", "w5")
    assert "no checkpoint yet" in refused("generate", "--set", "save=empty", "tiny.yml")
    assert "sample_input_file" in refused("generate", "run.yml", "--set", "text_gen_type=input-file")
    assert "latin.txt:2" in refused("generate", "run.yml", "--set", "sample_input_file=latin.txt")
    assert "prompt 2 has 64 tokens" in refused("generate", "run.yml", "--set", "sample_input_file=long.txt")
    assert "is also" in refused("generate", "run.yml", "--set", "sample_input_file=samples.txt")
    assert (run / "samples.txt").read_text() == "earlier"
