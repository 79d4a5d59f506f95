"""What PEFT writes gives PEFT's numbers in Deepy, and what Deepy writes gives Deepy's in PEFT and llama.cpp."""

import json
import shutil
from datetime import timedelta

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from megatron import api
from megatron.checkpoint.format import Progress
from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from megatron.checkpoint.writer import Fragment, RunDescription, save_checkpoint
from megatron.parallel.mesh import HostGroup
from megatron.plan.resolve import resolve_run
from megatron.plan.settings import settings_for
from tests.support import llama_cpp
from tests.support.family_cases import NEWER_CASES
from tests.support.hf_models import (
    ROWS,
    edit_json,
    export,
    load_strictly,
    logit_gap,
    logits_of,
    random_model,
    some_tokens,
    word_tokenizer,
)
from tests.support.runs import ROOT

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "num_key_value_heads": 2}
GEMMA = {"head_dim": 12, "num_key_value_heads": 2}
QWEN = {
    **GEMMA,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 16,
}
BASES = {
    "llama": ("llama", {"num_key_value_heads": 2}),
    "tied": ("qwen2", {"num_key_value_heads": 2, **TIED}),
    "gpt2": ("gpt2", {}),
    "gptj": ("gptj", {"rotary_dim": 4}),
    "neox": ("gpt_neox", {"hidden_size": 32}),
    "phi3": ("phi3", {"num_key_value_heads": 2}),
    "qwen3-moe": ("qwen3_moe", EXPERTS),
    "qwen2-moe": ("qwen2_moe", {**EXPERTS, "shared_expert_intermediate_size": 12}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_key_value_heads": 2}),
    "gemma3-vision": ("gemma3_text", GEMMA),
    "qwen3.5-vision": ("qwen3_5_text", QWEN),
}


def save_base(name, folder):
    family, settings = BASES[name]
    model = random_model(family, **settings)
    if name == "gemma3-vision":
        tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        tower |= {"image_size": 8, "patch_size": 4}
        config = transformers.Gemma3Config(text_config=model.config, vision_config=tower, mm_tokens_per_image=4)
    elif name == "qwen3.5-vision":
        tower = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2, "out_hidden_size": 48}
        config = transformers.Qwen3_5Config(text_config=model.config.to_dict(), vision_config=tower)
    if name.endswith("vision"):
        text = model
        model = transformers.AutoModelForImageTextToText.from_config(config)
        model.model.language_model.load_state_dict(text.model.state_dict())
        model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(word_tokenizer(folder))
    return folder


def load_base(folder, kind=None):
    """With the class that its config names, as TRL does."""
    kind = kind or getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    return kind.from_pretrained(folder, attn_implementation="eager")


def pefts_adapter(model, folder, **settings):
    """Every weight that it would train has moved."""
    settings = {"r": 2, "lora_alpha": 3, "target_modules": SEVEN, **settings}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    generator = torch.Generator().manual_seed(2)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn(parameter.shape, generator=generator), alpha=0.1)
    adapted.save_pretrained(folder)
    return adapted


BOTH_ENDS = {"modules_to_save": ["embed_tokens", "lm_head"]}
PEFTS = {
    "padding-token": ("llama", {"rows": ROWS + 1}),
    "padding-token-tied": ("tied", {"rows": ROWS + 1}),
    "fewer-rows": ("tied", {"rows": ROWS - 6}),
    "saved-ends": ("llama", {"rows": ROWS + 2, **BOTH_ENDS}),
    "saved-ends-tied": ("tied", {"rows": ROWS + 2, **BOTH_ENDS}),
    "saved-embedding-tied": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "saved-head-resized": ("tied", {"rows": ROWS + 2, "modules_to_save": ["lm_head"]}),
    "saved-and-kept-tied": ("tied", {**BOTH_ENDS, "ensure_weight_tying": True}),
    "token-rows": ("llama", {"trainable_token_indices": [7, 2]}),
    "token-rows-of-both": ("llama", {"trainable_token_indices": {"embed_tokens": [7, 2], "lm_head": [5]}}),
    "token-rows-tied": ("tied", {"rows": ROWS + 2, "trainable_token_indices": [ROWS, ROWS + 1]}),
    "token-rows-apart": ("tied", {"trainable_token_indices": {"embed_tokens": [7, 2], "lm_head": [5]}}),
    "factors-on-ends": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "factors-on-ends-tied": ("tied", {"target_modules": ["embed_tokens", "lm_head"], "rows": ROWS + 1}),
    "factors-on-head-tied": ("tied", {"target_modules": ["lm_head", "v_proj"]}),
    "factors-kept-tied": ("tied", {"target_modules": ["embed_tokens", "v_proj"], "ensure_weight_tying": True}),
    "biases": ("tied", {"bias": "all"}),
    "one-layer": ("llama", {"layers_to_transform": [1], "alpha_pattern": {"^model.layers.1.mlp.up_proj": 9}}),
    "dora": ("llama", {"use_dora": True, "target_modules": [*SEVEN, "embed_tokens"]}),
    "pissa": ("llama", {"init_lora_weights": "pissa"}),
    "olora": ("llama", {"init_lora_weights": "olora"}),
    "gpt2": ("gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True, "use_dora": True}),
    "neox": ("neox", {"target_modules": "all-linear", "rows": ROWS + 1}),
    "gptj": ("gptj", {"target_modules": "all-linear", "rows": ROWS + 1}),
    "phi3": ("phi3", {"target_modules": "all-linear"}),
    "qwen3-moe": ("qwen3-moe", {}),
    "qwen3-moe-rslora": ("qwen3-moe", {"target_modules": "all-linear", "use_rslora": True}),
    "qwen3-moe-gate-up": ("qwen3-moe", {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]}),
    "qwen3-moe-down": ("qwen3-moe", {"target_modules": ["down_proj"]}),
    "qwen2-moe": ("qwen2-moe", {"target_modules": "all-linear"}),
    "mixtral": ("mixtral", {"target_modules": ["q_proj", "gate", "w1", "w2", "w3"]}),
    "gemma3-vision": ("gemma3-vision", {}),
    "qwen3.5-vision": ("qwen3.5-vision", {"target_modules": "all-linear"}),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    return lambda name: folder / name if (folder / name).exists() else save_base(name, folder / name)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("case", PEFTS)
def test_pefts_adapters_give_pefts_numbers(case, bases, tmp_path):
    name, settings = PEFTS[case]
    settings = dict(settings)
    model = load_base(bases(name))
    if rows := settings.pop("rows", None):
        model.resize_token_embeddings(rows, mean_resizing=False)
    theirs = pefts_adapter(model, tmp_path / "adapter", **settings)
    stored = open_model(tmp_path / "adapter")
    assert logit_gap(load_model(stored), theirs, some_tokens(rows=rows or ROWS)) < 2e-4
    if case in ("padding-token-tied", "token-rows-tied", "saved-and-kept-tied"):
        assert stored.config.ties_head
    if case in ("saved-ends-tied", "qwen3-moe"):
        assert logit_gap(load_strictly(export(tmp_path / "adapter", tmp_path / "hf")), theirs, some_tokens()) < 2e-4


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_reward_models_adapter_with_a_padding_token(bases, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bases("tied"), num_labels=1)
    model.resize_token_embeddings(ROWS + 1, mean_resizing=False)
    theirs = pefts_adapter(model, tmp_path / "adapter", task_type="SEQ_CLS")
    tokens = some_tokens()[:1]
    ours = logits_of(load_model(open_model(tmp_path / "adapter")), tokens)[:, -1]
    torch.testing.assert_close(ours, logits_of(theirs, tokens), atol=1e-4, rtol=0)


def test_an_adapter_beside_a_config_or_a_whole_model(bases, tmp_path):
    theirs = pefts_adapter(load_base(bases("llama")), tmp_path)
    for file in ("config.json", "model.safetensors"):
        shutil.copy(bases("llama") / file, tmp_path)
        assert logit_gap(load_model(open_model(tmp_path)), theirs, some_tokens()) < 1e-4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lora_bias": True}, "cannot merge `lora_bias`"),
        ({"init_lora_weights": "loftq"}, "cannot merge `init_lora_weights`"),
        ({"trainable_token_indices": None}, "no `trainable_token_indices`"),
        ({"trainable_token_indices": [1, 2, 3]}, "does not fit"),
        ({"trainable_token_indices": {"embed_tokens": "1"}}, "lists of token ids"),
        ({"lora_alpha": float("nan")}, "must be numbers"),
        ({"task_type": "SEQ_CLS"}, "score.weight"),
    ],
    ids=str,
)
def test_what_cannot_be_merged_is_refused(change, words, bases, tmp_path, refused):
    pefts_adapter(load_base(bases("llama")), tmp_path / "adapter", trainable_token_indices=[1])
    edit_json(tmp_path / "adapter" / "adapter_config.json", **change)
    assert words in refused("export", "--model", tmp_path / "adapter", "--output_dir", tmp_path / "hf")


def tuned(base, folder, **keys):
    """The checkpoint of a LoRA run in which every trained weight has moved, without the time that training takes."""
    folder.mkdir()
    (folder / "run.yml").write_text(json.dumps({"load": str(base), "finetune": True, "lora_rank": 2, **keys}))
    run = resolve_run(settings_for("train", [str(folder / "run.yml")]))
    model = load_model(run.stored, config=run.config.model)
    generator = torch.Generator().manual_seed(3)
    fragments = []
    for name, spec in model.shard_specs().items():
        values = model.canonical_parameters()[name].data
        if spec.trainable:
            values.add_(torch.randn(spec.shape, generator=generator), alpha=0.1)
        fragments.append(Fragment(name, spec, 0, {"weights": values.flatten()}))
    description = RunDescription(run.config.to_flat(), run.tokenizer, origin=run.stored.origin)
    save_checkpoint(folder, fragments, Progress(1, 1, 1, 1), description, HostGroup(timedelta(minutes=1)))
    return model


NEW = {"added_tokens": ["<a>", "<b>"]}
DEEPYS = {
    **{name: (name, NEW) for name in BASES},
    "rows-that-stay-frozen": ("llama", {**NEW, "trainable_token_ids": []}),
    "rows-of-old-tokens": ("tied", {"trainable_token_ids": [5, 3]}),
    "rows-as-factors": ("llama", {"trainable_token_ids": [5, 3], "lora_alpha": 3}),
    "rows-as-factors-neox": ("neox", {"trainable_token_ids": [5]}),
    "rows-as-factors-gptj": ("gptj", {"trainable_token_ids": [5]}),
    "more-rows-than-rank": ("llama", {"trainable_token_ids": [5, 3, 8]}),
    "whole-ends": ("llama", {**NEW, "unfreeze": ["embed", "head", "*norm"]}),
    "whole-head": ("llama", {**NEW, "unfreeze": ["head", "blocks.1.mlp"]}),
    "whole-tied": ("tied", {**NEW, "unfreeze": ["embed", "bias"]}),
}


@pytest.mark.filterwarnings("error:Found missing adapter keys", "ignore::UserWarning:peft.tuners")
@pytest.mark.parametrize("case", DEEPYS)
def test_deepys_adapters_give_the_runs_numbers(case, bases, tmp_path):
    name, keys = DEEPYS[case]
    model = tuned(bases(name), tmp_path / "run", **keys)
    adapter = export(tmp_path / "run", tmp_path / "adapter", "--adapter")
    assert not (adapter / "base").exists()
    rows = ROWS + len(keys.get("added_tokens", []))
    tokens = torch.arange(rows).flip(0).view(2, -1)
    expected = logits_of(model, tokens)[..., :rows]
    loaded = [
        peft.AutoPeftModelForCausalLM.from_pretrained(adapter, attn_implementation="eager"),
        load_model(open_model(adapter)),
        api.load(tmp_path / "run")[0],
    ]
    if name.endswith("vision"):
        whole = load_base(bases(name))
        whole.resize_token_embeddings(rows, mean_resizing=False)
        loaded.append(peft.PeftModel.from_pretrained(whole, adapter))
    for other in loaded:
        torch.testing.assert_close(logits_of(other.eval(), tokens)[..., :rows], expected, atol=2e-4, rtol=0)


def test_all_of_an_adapters_ranks_are_alike(bases, tmp_path):
    """llama.cpp and vLLM scale every pair by `lora_alpha` alone."""
    tuned(bases("phi3"), tmp_path / "run")
    adapter = export(tmp_path / "run", tmp_path / "adapter", "--adapter")
    settings = json.loads((adapter / "adapter_config.json").read_text())
    ranks = {len(value) for name, value in load_file(adapter / "adapter_model.safetensors").items() if "_A" in name}
    assert ranks == {settings["r"]} and not settings.get("alpha_pattern")


@pytest.mark.extended
@llama_cpp.needs_llama_cpp
@pytest.mark.parametrize("family", ["phi3", "llama"])
@pytest.mark.parametrize(
    "keys", [{}, {"lora_rank": 16, "trainable_token_ids": list(range(65, 80))}], ids=["plain", "rows"]
)
def test_llama_cpp_gives_the_runs_numbers(family, keys, tmp_path):
    base = llama_cpp.byte_tokenizer(tmp_path / "base")
    random_model(family, vocab_size=llama_cpp.ROWS).save_pretrained(base)
    model = tuned(base, tmp_path / "run", **keys)
    adapter = llama_cpp.convert_adapter(export(tmp_path / "run", tmp_path / "adapter", "--adapter"), base)
    tokens, logits = llama_cpp.run(llama_cpp.convert(base), adapter=adapter)
    assert 65 in tokens
    assert llama_cpp.relative_error(logits, logits_of(model, tokens)) < llama_cpp.TOLERANCE


def test_an_adapter_gets_a_base_where_none_fits(bases, tmp_path):
    base = shutil.copytree(bases("llama"), tmp_path / "base")
    first = tuned(base, tmp_path / "first")
    models = {
        "second": tuned(tmp_path / "first", tmp_path / "second"),
        "longer": tuned(base, tmp_path / "longer", rotary_emb_base=500),
        "first": first,
    }
    random_model("llama", num_key_value_heads=2).half().save_pretrained(base)  # the first run's base is overwritten
    for name, model in models.items():
        adapter = export(tmp_path / name, tmp_path / "adapter", "--adapter")
        assert logit_gap(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), model, some_tokens()) < 1e-4
    moved = adapter.rename(tmp_path / "moved")
    assert logit_gap(load_model(open_model(moved)), first, some_tokens()) < 1e-4


def test_an_adapter_s_base_comes_and_goes_with_it(bases, tmp_path, refused):
    base = shutil.copytree(bases("llama"), tmp_path / "base")
    (base / "LICENSE").write_text("Be kind.")
    first = tuned(base, tmp_path / "first")
    tuned(tmp_path / "first", tmp_path / "second")
    adapter = export(tmp_path / "second", tmp_path / "adapter", "--adapter")
    assert (export(adapter, tmp_path / "merged") / "LICENSE").read_text() == "Be kind."
    tuned(adapter / "base", tmp_path / "third")
    assert "belongs on" in refused("export", "--model", tmp_path / "third", "--output_dir", adapter, "--adapter")

    export(tmp_path / "first", adapter, "--adapter")
    assert not (adapter / "base").exists()
    shutil.copytree(tmp_path / "merged", adapter / "base")  # the user's own, which is neither read nor replaced
    assert logit_gap(load_model(open_model(adapter)), first, some_tokens()) < 1e-4
    assert ": base." in refused("export", "--model", tmp_path / "second", "--output_dir", adapter, "--adapter")


def test_an_adapter_does_not_replace_its_base(bases, tmp_path, refused):
    base = export(bases("llama"), tmp_path / "base")
    tuned(base, tmp_path / "run")
    assert "belongs on" in refused("export", "--model", tmp_path / "run", "--output_dir", base, "--adapter")
    load_strictly(base)


def test_an_adapter_of_the_first_release_opens(monkeypatch):
    monkeypatch.chdir(ROOT / "tests" / "fixtures" / "adapter_v1")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    assert logit_gap(theirs, load_strictly("phi3"), some_tokens(30)) > 0.1
    assert logit_gap(api.load("adapter")[0], theirs, some_tokens(30)) < 1e-4


@pytest.mark.extended
@pytest.mark.filterwarnings("error:Found missing adapter keys", "ignore::UserWarning:peft.tuners")
@pytest.mark.parametrize("case", NEWER_CASES)
def test_every_family_in_both_directions(case, tmp_path):
    family, settings = NEWER_CASES[case]
    random_model(family, **settings).save_pretrained(word_tokenizer(tmp_path / "base"))
    tokens = some_tokens(12)
    keys = {"lora_targets": ["up", "gate"]} if family == "mamba" else {}
    model = tuned(tmp_path / "base", tmp_path / "run", trainable_token_ids=tokens[0, :2].tolist(), **keys)
    adapter = export(tmp_path / "run", tmp_path / "ours", "--adapter")
    assert not (adapter / "base").exists()
    assert logit_gap(peft.PeftModel.from_pretrained(load_base(tmp_path / "base"), adapter), model, tokens) < 5e-4
    targets = ["in_proj", "x_proj"] if family == "mamba" else "all-linear"
    theirs = pefts_adapter(load_base(tmp_path / "base"), tmp_path / "theirs", target_modules=targets)
    assert logit_gap(load_model(open_model(tmp_path / "theirs")), theirs, tokens) < 5e-4


def test_an_adapter_with_factors_for_each_expert(bases, tmp_path):
    """PEFT wrote such files under `transformers` 4, and still loads them."""
    tensors = {}
    generator = torch.Generator().manual_seed(4)
    for name, weight in load_file(bases("qwen3-moe") / "model.safetensors").items():
        if (module := name.removesuffix(".weight")).endswith(tuple(SEVEN)):
            for factor, shape in {"A": (2, weight.shape[1]), "B": (len(weight), 2)}.items():
                tensors[f"base_model.model.{module}.lora_{factor}.weight"] = torch.randn(shape, generator=generator) / 8
    assert any(".experts.3." in name for name in tensors)
    base = str(bases("qwen3-moe"))
    peft.LoraConfig(r=2, lora_alpha=3, target_modules=SEVEN, base_model_name_or_path=base).save_pretrained(tmp_path)
    torch.save(tensors, tmp_path / "adapter_model.bin")
    theirs = peft.PeftModel.from_pretrained(load_base(bases("qwen3-moe")), tmp_path)
    assert logit_gap(load_model(open_model(tmp_path)), theirs, some_tokens()) < 2e-4
