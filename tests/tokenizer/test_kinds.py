"""Every kind of tokenizer: its ids against its own library, and the same ids after saving and exporting."""

import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from transformers import AutoTokenizer, GPTNeoXConfig, LlamaConfig

from megatron.config.schema.data import TokenizerConfig
from megatron.messages import UserError
from megatron.run.cli import main
from megatron.text.examples import ExampleEncoder, ExampleFormat
from megatron.text.records import Record
from megatron.tokenizer.build import build_tokenizer, load_tokenizer
from megatron.tokenizer.bulk import BulkEncoder
from megatron.tokenizer.control import encode_prompt
from tests.support.text_tools import ROOT, SAMPLE_TEXT, SAMPLE_TOKENIZER, awkward_text

PROSE = SAMPLE_TEXT.read_text()[:30_000]
TEXTS = [
    *PROSE[-4000:].split("\n\n"),
    " Two  spaces, 1234567 and\ttabs \n",
    "naïve café 中文 😀",
    "one<|endoftext|> two </s> <s> <0x41> Ā",
]
CL100K_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]"
    r"|\s+(?!\S)|\s"
)


def build(kind, vocab=None, merges=None):
    files = {"vocab_file": vocab and str(vocab), "merge_file": merges and str(merges)}
    return build_tokenizer(TokenizerConfig(tokenizer_type=kind, **files))


def sample_backend():
    return tokenizers.Tokenizer.from_file(str(SAMPLE_TOKENIZER))


def sentencepiece_pair(folder, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*PROSE.splitlines(), "< / > | " * 20]),
        model_prefix=folder / "m",
        vocab_size=600,
        minloglevel=2,
        **options,
    )
    oracle = sentencepiece.SentencePieceProcessor(str(folder / "m.model"))
    return build("SPMTokenizer", folder / "m.model"), oracle.encode


def gpt2_pair(folder):
    return build(
        "GPT2BPETokenizer", *sample_backend().model.save(str(folder))
    ), lambda t: sample_backend().encode(t).ids


def start_token_pair(folder):
    backend = sample_backend()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2048)])
    backend.enable_truncation(8)
    backend.save(str(folder / "tokenizer.json"))
    backend.no_truncation()
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "</s>"}, "bos_token": "<s>"}))
    return build("HFTokenizer", folder), lambda text: backend.encode(text).ids


def tiktoken_pair(folder):
    tiktoken = pytest.importorskip("tiktoken")
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks

    vocab, merges = map(Path, sample_backend().model.save(str(folder)))
    # tiktoken's reader wants the ids without the leading special token.
    vocab.write_text(json.dumps({token: i - 1 for token, i in json.loads(vocab.read_text()).items() if i}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", "")
        ranks = data_gym_to_mergeable_bpe_ranks(str(merges), str(vocab))
        ranks |= {b"12": len(ranks), b"34": len(ranks) + 1, b" \n": len(ranks) + 2}
        oracle = tiktoken.Encoding(
            "test", pat_str=CL100K_PATTERN, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 2060}
        )
        patch.setattr(tiktoken, "get_encoding", lambda name: oracle)
        return build("TiktokenTokenizer", "cl100k_base"), lambda text: oracle.encode(text, allowed_special="all")


LLAMA_STYLE = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
KINDS = {
    "bytes": (lambda folder: (build("CharLevelTokenizer"), lambda text: list(text.encode())), 512, 0),
    "gpt2": (gpt2_pair, 2048, 0),
    "folder": (start_token_pair, 2050, 2049),
    "spm-unigram": (sentencepiece_pair, 600, 2),
    "spm-bpe": (lambda folder: sentencepiece_pair(folder, model_type="bpe", **LLAMA_STYLE), 600, 2),
    "spm-symbol": (lambda f: sentencepiece_pair(f, model_type="bpe", user_defined_symbols=["<|endoftext|>"]), 600, 3),
    "tiktoken": (tiktoken_pair, 2061, 2060),
}


@pytest.mark.parametrize("kind", ["gpt2", "spm-bpe", "spm-unigram", "tiktoken"])
def test_a_plain_example_has_one_end_token_and_no_added_space(kind, tmp_path):
    tokenizer, _ = KINDS[kind][0](tmp_path)
    end = tokenizer.decode([tokenizer.eod_id])
    inner = "" if kind == "spm-unigram" else f" {end} so"  # that one lacks the characters
    record = Record({"q": "So,", "a": f" it is{inner}.{end}"}, "a.jsonl", 1)
    (example,) = ExampleEncoder(tokenizer, ExampleFormat(prompt_field="q", response_field="a")).encode(record)
    ids = example.tokens.tolist()
    assert ids.index(tokenizer.eod_id) == len(ids) - 1 and tokenizer.decode(ids) == f"So, it is{inner}.{end}"


def test_sentencepiece_takes_a_texts_own_start_and_end_as_its_pieces(tmp_path):
    tokenizer, oracle = KINDS["spm-bpe"][0](tmp_path)
    framed = oracle("Rain fell.", add_bos=True, add_eos=True)
    for text in ("<s>Rain fell.</s>", "<s>Rain fell.</s>\n", "<s>Rain fell."):
        assert BulkEncoder(tokenizer).encode([text], True)[0].tolist() == framed
        assert BulkEncoder(tokenizer, always_add=True).encode([text], True)[0].tolist() == oracle(text, add_eos=True)
    assert encode_prompt(tokenizer, "<s>Rain fell.") == framed[:-1]
    record = Record({"q": "<s>Rain", "a": " fell.</s>"}, "a.jsonl", 1)
    (example,) = ExampleEncoder(tokenizer, ExampleFormat(prompt_field="q", response_field="a")).encode(record)
    assert example.tokens.tolist() == framed


@pytest.mark.parametrize("kind", KINDS)
def test_ids_survive_saving_and_export(kind, tmp_path):
    make, size, eod = KINDS[kind]
    tokenizer, oracle = make(tmp_path)
    assert (tokenizer.vocab_size, tokenizer.eod_id) == (size, eod)
    tokenizer.save(tmp_path / "saved")
    loaded = load_tokenizer(tmp_path / "saved")
    assert (loaded.fingerprint(), loaded.vocab_size, loaded.eod_id) == (tokenizer.fingerprint(), size, eod)
    loaded.save_huggingface(tmp_path / "exported")
    # A model's config lies beside an export, and must not swap in that model's own tokenizer class.
    (LlamaConfig() if "spm" in kind else GPTNeoXConfig()).save_pretrained(tmp_path / "exported")
    exported = AutoTokenizer.from_pretrained(tmp_path / "exported")
    assert (exported.eos_token_id, len(exported)) == (eod, size)
    for text in TEXTS:
        assert tokenizer.encode(text) == loaded.encode(text) == exported.encode(text) == oracle(text), text
    ids = tokenizer.encode("It is a truth.")
    assert tokenizer.decode([*ids, size + 5]) == exported.decode(ids)
    assert tokenizer.decode(ids).endswith("It is a truth.")

    @settings(max_examples=60)
    @given(awkward_text)
    def export_agrees(text):
        assert exported.encode(text) == tokenizer.encode(text)

    if kind in ("bytes", "gpt2", "folder", "spm-bpe"):
        export_agrees()


def test_first_saved_format_still_loads():
    tokenizer = load_tokenizer(ROOT / "tests/fixtures/tokenizer_v1")
    assert (tokenizer.encode("ab a"), tokenizer.eod_id) == ([3, 4, 1], 0)
    assert tokenizer.chat_template == "{{ messages[0].content }}"


def test_fingerprint_follows_the_ids(tmp_path):
    first, _ = gpt2_pair(tmp_path)
    merges = tmp_path / "merges.txt"
    merges.write_text("".join(merges.read_text().splitlines(keepends=True)[:-1]))
    assert build("GPT2BPETokenizer", tmp_path / "vocab.json", merges).fingerprint() != first.fingerprint()


def test_a_file_ends_documents_as_gpt_neox_does(tmp_path):
    start_token_pair(tmp_path)
    assert build("HFTokenizer", tmp_path / "tokenizer.json").eod_id == 0


def test_a_tokenizer_file_ignores_unrelated_files_beside_it(tmp_path):
    sample_backend().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text("// another program's")
    (tmp_path / "tokenizer.model").write_bytes(b"another tokenizer")
    build("HFTokenizer", tmp_path / "tokenizer.json").save_huggingface(tmp_path / "out")
    assert not (tmp_path / "out/tokenizer.model").exists()


def test_hub_tokenizers(hub_folder, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    oracle = AutoTokenizer.from_pretrained(hub_folder(name, weights=False))
    build("HFTokenizer", name).save(tmp_path / "saved")
    load_tokenizer(tmp_path / "saved").save_huggingface(tmp_path / "exported")
    exported = AutoTokenizer.from_pretrained(tmp_path / "exported")
    chat = [{"role": "user", "content": "What is 12 + 30?"}]
    assert exported.apply_chat_template(chat) == oracle.apply_chat_template(chat)
    assert exported.eos_token == oracle.eos_token == "<|im_end|>"
    gpt2 = build("HFGPT2Tokenizer", hub_folder("openai-community/gpt2", weights=False))
    assert (gpt2.encode("Hello world"), gpt2.eod_id, gpt2.vocab_size) == ([15496, 995], 50256, 50258)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("GPT2BPETokenizer",), "needs vocab_file"),
        (("GPT2BPETokenizer", SAMPLE_TOKENIZER), "needs merge_file"),
        (("GPT2BPETokenizer", SAMPLE_TOKENIZER, SAMPLE_TEXT), "Choose HFTokenizer"),
        (("GPT2BPETokenizer", "absent.json", "absent.txt"), "absent.json cannot be read"),
        (("HFTokenizer", "data/absent.json"), "does not exist"),
        (("HFTokenizer", SAMPLE_TEXT), "cannot be read as a tokenizer.json"),
        (("HFTokenizer", ROOT / "requirements"), "holds no tokenizer"),
        (("SPMTokenizer", SAMPLE_TOKENIZER), "not a SentencePiece model"),
    ],
)
def test_mistakes_give_clear_errors(arguments, message):
    with pytest.raises(UserError, match=message):
        build(*arguments)


def test_training_gives_the_shipped_tokenizer(tmp_path):
    assert (
        main(["train-tokenizer", "--input", str(SAMPLE_TEXT), "--vocab-size", "2048", "--output", str(tmp_path)]) == 0
    )
    trained = build("HFTokenizer", tmp_path)
    assert trained.fingerprint() == build("HFTokenizer", SAMPLE_TOKENIZER).fingerprint()
    assert all(trained.decode(trained.encode(text)) == text for text in TEXTS)


def test_training_stops_at_a_bad_record(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"text": "some words"}\n{broken\n')
    command = ["train-tokenizer", "--input", str(tmp_path / "a.jsonl"), "--output", str(tmp_path / "t.json")]
    assert main(command) == 1
    assert "a.jsonl, line 2" in capsys.readouterr().err
    assert not (tmp_path / "t.json").exists()
    assert main([*command, "--skip-bad-records"]) == 0
    assert "too few different words" in capsys.readouterr().err
