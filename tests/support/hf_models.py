"""Small random models of `transformers`, the oracle for everything that is read, written or generated."""

import json
from datetime import timedelta

import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

from megatron.checkpoint.format import Progress
from megatron.checkpoint.writer import Fragment, RunDescription, save_checkpoint
from megatron.config.build import build_config
from megatron.model import LanguageModel
from megatron.parallel.mesh import HostGroup
from megatron.run.cli import main
from megatron.tokenizer.pretrained import from_pretrained

ROWS = 96
SIZES = {"num_layers": 2, "hidden_size": 48, "num_attention_heads": 4, "max_position_embeddings": 64}
_GPT = {"n_layer": 2, "n_embd": 48, "n_head": 4, "n_positions": 64}
_OTHERS = {"num_hidden_layers": 2, "hidden_size": 48, "num_attention_heads": 4, "intermediate_size": 80}
# The other kernels leave out Gemma 2's cap on the scores.
_EXACT = {"attn_implementation": "eager"}


def random_model(model_type, **settings):
    """Biases and gains are random too, so that none can be dropped or swapped unseen."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = _GPT if model_type in ("gpt2", "gptj") else {**_OTHERS, "max_position_embeddings": 64}
    sizes = {"num_hidden_layers": 2, "hidden_size": 48} if model_type == "mamba" else sizes
    settings = {**sizes, "vocab_size": ROWS, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, **settings}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings), **_EXACT).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(float(is_gain), 0.2, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2, generator=generator)
    return model


def load_strictly(folder, dtype=torch.float32):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True, **_EXACT)
    assert not any(report.values()), report
    return model.eval()


def some_tokens(length=60, rows=ROWS):
    return torch.randint(rows, (2, length), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def logits_of(model, tokens):
    output = model(tokens)
    return output if isinstance(output, torch.Tensor) else output.logits


def logit_gap(first, second, tokens):
    return (logits_of(first, tokens) - logits_of(second, tokens)).abs().max().item()


class _Fp64Mode(TorchFunctionMode):
    """transformers casts to fp32 inside norms, softmaxes and recurrences. This makes those casts fp64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widen(value):
            return torch.float64 if value is torch.float32 else value

        if function is torch.Tensor.float:
            function = torch.Tensor.double
        return function(*map(widen, args), **{name: widen(value) for name, value in (kwargs or {}).items()})


def fp64_logit_gap(ours, theirs, tokens):
    """`logit_gap` to an exact oracle: in fp32, transformers' own rounding can exceed 1e-4. Both models become fp64."""
    theirs.set_experts_implementation("eager")  # the grouped matmul has no fp64
    with _Fp64Mode():
        expected = logits_of(theirs.double(), tokens)
    return (logits_of(ours.double(), tokens) - expected).abs().max().item()


def export(source, folder, *flags):
    assert main(["export", "--input_dir", str(source), "--output_dir", str(folder), *map(str, flags)]) == 0
    return folder


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), name


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def word_tokenizer(folder, size=ROWS, with_bos=False):
    """Writes a tokenizer whose token i is the word `w<i>`, but for the end of text (3) and `<s>` (1)."""
    import tokenizers

    words = [{3: "<|endoftext|>", 1: "<s>"}.get(number, f"w{number}") for number in range(size)]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<|endoftext|>", "<s>"])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    if with_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        settings["bos_token"] = "<s>"
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def qwen_tokenizer(folder):
    """For `qwen3_5_moe_text`, whose tokenizer transformers always runs by Qwen's rules. It knows most of ASCII."""
    from transformers import Qwen3_5Tokenizer

    tokens = ["Ġ", "Ċ", "ĠĠ", "<|endoftext|>", *map(chr, range(33, 125))]
    Qwen3_5Tokenizer({token: i for i, token in enumerate(tokens)}, [("Ġ", "Ġ")]).save_pretrained(folder)
    return folder


def native_checkpoint(run, tokenizer_folder=None, step=1, **keys):
    """Saves a Deepy checkpoint of a random model, and returns the model."""
    config, _ = build_config({**SIZES, "padded_vocab_size": ROWS, **keys})
    generator = torch.Generator().manual_seed(step)
    model = LanguageModel(config.model).materialize(
        lambda name, spec: torch.empty(spec.shape).normal_(float(spec.role == "gain"), 0.2, generator=generator)
    )
    specs = model.shard_specs()
    fragments = [
        Fragment(name, specs[name], 0, {"weights": parameter.detach().flatten()})
        for name, parameter in model.canonical_parameters().items()
    ]
    tokenizer = from_pretrained(str(tokenizer_folder)) if tokenizer_folder else None
    description = RunDescription(config.to_flat(), tokenizer)
    save_checkpoint(run, fragments, Progress(step, step, 1, step), description, HostGroup(timedelta(minutes=1)))
    return model.eval()
