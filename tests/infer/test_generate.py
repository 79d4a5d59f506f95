import io
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from megatron.infer.generation import SamplingParams, generate_tokens, sample_tokens
from megatron.jobs.prompts import typed_prompts
from megatron.run.cli import main
from tests.support.hf_models import (
    ROWS,
    export,
    load_strictly,
    logits_of,
    native_checkpoint,
    random_model,
    word_tokenizer,
)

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
    drawn = sample_tokens(
        logits.expand(20000, -1), SamplingParams(temperature, top_k, top_p), torch.Generator().manual_seed(0)
    )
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
    assert "latin.txt, line 2" in refused("generate", "run.yml", "--set", "sample_input_file=latin.txt")
    assert "prompt 2 has 64 tokens" in refused("generate", "run.yml", "--set", "sample_input_file=long.txt")
    assert "is also" in refused("generate", "run.yml", "--set", "sample_input_file=samples.txt", "--overwrite")
    assert (run / "samples.txt").read_text() == "earlier"


def with_generation_config(folder, **content):
    """Saves a model with this generation config, and returns it as transformers loads it."""
    random_model("llama", tie_word_embeddings=False).save_pretrained(word_tokenizer(folder))
    (folder / "generation_config.json").write_text(json.dumps(content))
    return load_strictly(folder)


def generated(*arguments):
    return samples("--model", "model", "--set", "sample_output_file=samples.txt", *arguments)


def test_the_model_s_generation_config_is_followed_as_transformers_does(run, capsys):
    plain = with_generation_config(run / "model", eos_token_id=3)
    banned, end = greedy(plain, PROMPTS[0], 1, ROWS)[0], greedy(plain, PROMPTS[1], 3, ROWS)[-1]
    content = {"repetition_penalty": 1.7, "suppress_tokens": [banned], "max_new_tokens": 30, "bos_token_id": 1}
    theirs = with_generation_config(run / "model", eos_token_id=[end, 3], no_repeat_ngram_size=40, **content)
    texts = ["", *(" ".join(f"w{token}" for token in prompt) for prompt in PROMPTS)]
    found = generated(*(f"--prompt={text}" for text in texts))
    for sample, prompt in zip(found, [[1], *PROMPTS], strict=True):
        new = theirs.generate(torch.tensor([prompt]))[0, len(prompt) :].tolist()
        words = ["<s>" if token == 1 else f"w{token}" for token in new if token not in (end, 3)]
        assert (sample["text"].split(), sample["finished"]) == (words, new[-1] in (end, 3))
    assert found[2]["finished"] and end != 3
    notes = capsys.readouterr().err
    assert "repetition_penalty=1.7" in notes and "generation config): no_repeat_ngram_size" in notes


def test_keys_win_over_the_model_s_sampling_settings(run):
    def texts(*keys):
        return [sample["text"] for sample in generated(*(f"--set={key}" for key in ("maximum_tokens=8", *keys)))]

    with_generation_config(run / "model", temperature=0.7, top_p=0.9)
    likeliest, sampled = texts(), texts("temperature=0.7", "top_p=0.9", "top_k=50")
    hotter = texts("temperature=3", "top_p=0.9", "top_k=50")
    with_generation_config(run / "model", temperature=0.7, top_p=0.9, do_sample=True)
    assert texts() == sampled != likeliest == texts("temperature=0")
    assert texts("temperature=3") == hotter != sampled


def test_min_p_keeps_the_tokens_that_transformers_keeps():
    from transformers import MinPLogitsWarper

    logits = torch.tensor([[0.3, 2.0, -1.0, 1.1, 0.0, 1.6, -0.4, 0.7]])
    drawn = sample_tokens(logits.expand(2000, -1), SamplingParams(2, min_p=0.5), torch.Generator().manual_seed(0))
    assert torch.equal(drawn.bincount(minlength=8) > 0, MinPLogitsWarper(0.5)(None, logits / 2)[0].isfinite())


def test_absurd_sizes_are_refused(run, refused):
    huge = 10**12
    assert "num_samples" in refused("generate", "run.yml", "--set", f"num_samples={huge}")
    assert "--batch_size" in refused("generate", "run.yml", "--set", "num_samples=100000", "--batch_size", huge)
    assert "too many for a context" in refused("generate", "run.yml", "--prompt", "w5 " * 100_000)
    with open("large.txt", "wb") as file:
        file.truncate(2**28 + 1)
    assert "256 MiB" in refused("generate", "run.yml", "--set", "sample_input_file=large.txt")
    harmless = [f"--set={key}={huge}" for key in ("maximum_tokens", "top_k")]
    assert len(samples("run.yml", *harmless, "--batch_size", str(huge))) == 1
    native_checkpoint(run / "rotary", run / "words", pos_emb="rotary", max_position_embeddings=10**14)
    assert "memory" in refused("generate", "--model", "rotary", "--set", f"maximum_tokens={10**14}")


def test_speed_keys_are_honoured_or_named(run, capsys, monkeypatch):
    def fails(*arguments):
        raise AssertionError("a fast matmul ran")

    monkeypatch.setattr("megatron.model.branch.linear", fails)
    with pytest.raises(AssertionError, match="fast matmul"):
        samples("run.yml")
    samples("run.yml", "--set=fast_products=false", "--set=tf32=true", "--set=fused_kernels=true", "--set=compile=true")
    notes = capsys.readouterr().err
    assert "does not have it): tf32" in notes and "training): fused_kernels, compile" in notes
    monkeypatch.setattr("megatron.jobs.loading.has_tf32", lambda device: True)
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(allow_tf32=False))
    samples("run.yml", "--set=fast_products=false", "--set=tf32=true")
    assert torch.backends.cuda.matmul.allow_tf32
