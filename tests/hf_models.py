"""Small random models of `transformers`, the oracle for everything that is read, written or generated."""

import json

import torch
from safetensors.torch import load_file

from megatron.run.cli import main

ROWS = 96
_GPT = {"n_layer": 2, "n_embd": 48, "n_head": 4, "n_positions": 64}
_OTHERS = {"num_hidden_layers": 2, "hidden_size": 48, "num_attention_heads": 4, "intermediate_size": 80}


def random_model(model_type, **settings):
    """Biases and gains are random too, so that none can be dropped or swapped unseen."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = _GPT if model_type in ("gpt2", "gptj") else {**_OTHERS, "max_position_embeddings": 64}
    settings = {**sizes, "vocab_size": ROWS, "bos_token_id": 0, "eos_token_id": 0, **settings}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(float(is_gain), 0.2, generator=generator)
    return model


def load_strictly(folder, dtype=torch.float32):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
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
