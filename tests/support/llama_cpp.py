"""llama.cpp as an oracle: its converters turn an export into a GGUF file, and its own program computes the logits.

`make test-extended` puts the programs in build/llama.cpp/bin, and the converters in build/llama.cpp/source.
LLAMA_CPP names another such folder.
"""

import importlib
import json
import os
import runpy
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
import tokenizers
import torch

HOME = Path(os.environ.get("LLAMA_CPP") or Path(__file__).parents[2] / "build" / "llama.cpp")
PROGRAM = HOME / "bin" / "llama-results"
SOURCE = HOME / "source"
ROWS = 264
"""Of an embedding that holds `byte_tokenizer`."""
TEXT = "It is a truth universally acknowledged, that a single man"
TOLERANCE = 2e-3
"""Of `relative_error`. llama.cpp looks GELU up in a table of 16-bit numbers."""

needs_llama_cpp = pytest.mark.skipif(
    not (PROGRAM.exists() and (SOURCE / "convert_hf_to_gguf.py").exists()),
    reason="needs llama.cpp, which `make test-extended` installs if micromamba is there",
)


def byte_tokenizer(folder):
    """Writes a BPE tokenizer with the end of text (0), the 256 bytes and two merges, which llama.cpp can run."""
    tokens = ["<|endoftext|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "zz", "qq"]
    merges = [("z", "z"), ("q", "q")]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>"])
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def convert(folder, published_tokenizer=False):
    """Returns the GGUF file of a Hugging Face folder, in fp32.

    The converter knows only published tokenizers, and expects one kind for each family. Unless the folder has a
    `published_tokenizer`, it is told to read a byte-level BPE.
    """
    base = _module("conversion").ModelBase
    load = base.load_hparams

    def with_older_keys(*arguments, **options):
        """The converter was written for transformers 4, which kept keys such as `rotary_pct` and `rope_scaling`."""
        return json.loads((folder / "config.json").read_text()) | load(*arguments, **options)

    with ExitStack() as patches:
        patches.enter_context(patch.object(base, "load_hparams", staticmethod(with_older_keys)))
        if not published_tokenizer:
            [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
            converter = _module("conversion").get_model_class(architecture)
            patches.enter_context(patch.object(converter, "set_vocab", converter._set_vocab_gpt2))
            patches.enter_context(patch.object(converter, "get_vocab_base_pre", return_value="gpt-2"))
        return _run_converter("convert_hf_to_gguf.py", folder)


def convert_adapter(folder, base):
    """Returns the GGUF file of a PEFT adapter. `base` is the Hugging Face folder of its base model."""
    return _run_converter("convert_lora_to_gguf.py", folder, "--base", base)


def run(model, text=TEXT, adapter=None, flags=()):
    """Returns llama.cpp's ids for the text, [1, tokens], and its logits, [1, tokens, vocabulary]."""
    output = model.with_suffix(".logits")
    command = [PROGRAM, "--model", model, "--prompt", text, "--output", output, "--threads", "1", "--ctx-size", "256"]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--fit", "off", "--offline"]
    if adapter:
        command += ["--lora", adapter]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, errors="replace", timeout=300)
    if result.returncode:
        raise RuntimeError(f"llama.cpp cannot run {model}:\n{result.stderr[-2000:]}")
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in _module("gguf").GGUFReader(output).tensors}
    tokens = tensors["tokens"].long().reshape(1, -1)
    return tokens, tensors["logits"].reshape(*tokens.shape, -1)


def pieces_of(model):
    return _module("gguf").GGUFReader(model).get_field("tokenizer.ggml.tokens").contents()


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def _run_converter(script, folder, *flags):
    """In this process, which has torch and transformers loaded already."""
    output = folder.with_name(f"{folder.name}.gguf")
    arguments = [script, folder, "--outfile", output, "--outtype", "f32", *flags]
    with patch.object(sys, "argv", list(map(str, arguments))), _on_path(), patch("logging.basicConfig"):
        runpy.run_path(str(SOURCE / script), run_name="__main__")
    return output


def _module(name):
    with _on_path():
        return importlib.import_module(name)


def _on_path():
    return patch.object(sys, "path", [*sys.path, str(SOURCE / "gguf-py"), str(SOURCE)])
