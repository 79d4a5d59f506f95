"""What a run that loads a model trains with, where its config does not say."""

import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
import trl
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from megatron import api
from megatron.checkpoint.huggingface.config import read_config
from megatron.checkpoint.huggingface.families import FAMILIES
from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from megatron.checkpoint.writer import RunDescription
from megatron.config.architecture import expert_layers
from megatron.data.indexed import IndexedDataset
from megatron.messages import UserError
from megatron.model.load_balancing import LoadBalancer
from megatron.plan.resolve import resolve_run
from megatron.plan.settings import settings_for
from tests.support.hf_models import export, native_checkpoint, random_model, some_tokens
from tests.support.runs import assert_same_run, metric, train, write_config
from tests.support.text_tools import preprocess, write_jsonl
from tests.support.tuning import documents_of_steps, preference_records, save_chat_model, write_preference_data

NEOX_CHECKPOINTS = Path(__file__).parents[1] / "fixtures" / "neox" / "checkpoints"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2, "moe_intermediate_size": 16}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    return write_preference_data(folder, save_chat_model(folder / "base", num_key_value_heads=2, head_dim=16))


def resolved(**keys):
    overrides = [f"{key}={json.dumps(value, default=str)}" for key, value in keys.items()]
    return resolve_run(settings_for("train", [], overrides), need_tokenizer=False)


def rate(**keys):
    return resolved(**keys).config.optimizer.optimizer.params.lr


def saving_without(key):
    """Checkpoints are then those of a release that does not have the key."""

    def describe(settings, *rest, **more):
        return RunDescription({name: value for name, value in settings.items() if name != key}, *rest, **more)

    return mock.patch("megatron.train.worker.RunDescription", describe)


def test_a_loaded_model_is_tuned_at_trls_rates(runs):
    load = runs["dpo"]["load"]
    for objective, theirs in {"normal": trl.SFTConfig, "dpo": trl.DPOConfig, "kto": trl.KTOConfig}.items():
        assert rate(load=load, train_impl=objective) == theirs.learning_rate
        assert rate(load=load, train_impl=objective, lora_rank=2) == pytest.approx(10 * theirs.learning_rate)
    assert rate(load=load, train_impl="rm") < rate(load=load, train_impl="rm", lora_rank=2)
    assert rate(load=load, train_impl="rm", lora_rank=2) == trl.RewardConfig.learning_rate
    assert rate(load=load, optimizer={"type": "Lion"}) < rate(load=load, optimizer={"type": "Muon"}) == rate(load=load)
    assert rate(load=load, optimizer={"params": {"eps": 1e-6}}) == rate(load=load)
    assert rate(load=load, min_lr=5e-5) == 5e-5
    assert rate(load=load, lr=1e-3) == rate(load=load, optimizer={"params": {"lr": 1e-3}}) == 1e-3


def test_new_models_and_gpt_neoxs_configs_keep_its_rate():
    load = next(NEOX_CHECKPOINTS.glob("*/latest")).parent
    model = open_model(load).config
    sizes = {key: getattr(model, key) for key in ("num_layers", "hidden_size", "num_attention_heads")}
    assert rate(**sizes, max_position_embeddings=32) == rate(**sizes, load=load, finetune=True) == 1e-3
    assert rate(load=load, finetune=True) == 2e-5


def test_a_half_done_run_keeps_its_rate_and_its_noise(runs, tmp_path):
    keys = runs["dpo"] | {"lora_rank": 2, "lora_dropout": 0.5, "hidden_dropout": 0.1, "train_batch_size": 2}
    earlier_defaults = {"disable_dropout": False, "optimizer": {"params": {"lr": 1e-3}}}
    whole = train(tmp_path / "whole", **keys | earlier_defaults)
    assert metric(whole, "train/loss")[1] != pytest.approx(math.log(2), abs=1e-3)
    with saving_without("disable_dropout"):
        train(tmp_path / "half", **keys | earlier_defaults, exit_interval=1)
    assert_same_run(train(tmp_path / "half", **keys | {"optimizer": None}), whole)


@pytest.mark.parametrize("objective", ["dpo", "kto", "rm"])
def test_noise_does_not_reach_preferences(objective, runs, tmp_path):
    keys = runs[objective] | {"lora_rank": 2, "train_batch_size": 2}
    noise = {"lora_dropout": 0.5, "hidden_dropout": 0.3, "attention_dropout": 0.3, "fp8": True}
    keys |= {"precision": "bfloat16", "verify_fast_paths": False}
    assert_same_run(train(tmp_path / "noisy", **keys, **noise), train(tmp_path / "plain", **keys))


def test_a_sinkhorn_router_routes_as_its_reference_does(runs, tmp_path):
    experts = {"moe_num_experts": 4, "moe_top_k": 2, "moe_jitter_eps": 0.5, "padded_vocab_size": 2176}
    native_checkpoint(tmp_path / "base", runs["dpo"]["load"], **experts)
    keys = runs["dpo"] | {"load": tmp_path / "base", "moe_jitter_eps": 0.5, "train_iters": 1}
    run = train(tmp_path / "run", **keys)
    assert metric(run, "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert open_model(run).config.moe_router_type == "sinkhorn"


def test_kto_at_a_batch_of_one_takes_its_baseline_from_another_response(runs, tmp_path):
    keys = runs["kto"] | {"train_batch_size": 1, "train_micro_batch_size_per_gpu": 1, "train_iters": 8}
    keys |= {"checkpoint_factor": 1}
    run = train(tmp_path / "run", **keys)
    tokens = IndexedDataset(str(keys["data_path"]))
    labels = IndexedDataset(str(keys["data_path"]).replace("_text_", "_text_label_"))
    documents = [step[0] for step in documents_of_steps(run)]

    def log_prob(name, prompt, response):
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        start, other_start = (int((labels[number] != -100).argmax()) for number in (prompt, response))
        ids = torch.tensor([[*tokens[prompt][:start].tolist(), *tokens[response][other_start:].tolist()]])
        targets = torch.tensor([[-100] * start + labels[response][other_start:].tolist()])
        return -model(ids, labels=targets).loss.item() * int((targets != -100).sum())

    expected = {}
    for step in range(2, 8):
        pair = documents[step - 1 : step + 1]
        model = export(run, tmp_path / str(step), "--iteration", step - 1)
        expected[step] = max(log_prob(model, *pair) - log_prob(keys["load"], *pair), 0)
    assert max(expected.values()) > 0.01
    assert {step: metric(run, "train/kl")[step] for step in expected} == pytest.approx(expected, abs=1e-3)

    with saving_without("kto_own_baseline"):
        train(tmp_path / "half", **keys, exit_interval=2)
    own = train(tmp_path / "half", **keys)
    assert metric(own, "train/kl") != metric(run, "train/kl")
    for step in range(3, 9):
        reward = metric(own, "train/reward")[step] / keys["kto_beta"]
        assert metric(own, "train/kl")[step] == pytest.approx(max(reward, 0), abs=1e-4)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe"])
def test_a_loaded_mixture_has_the_balance_loss_of_transformers(family, tmp_path):
    """In each layer, `load_balancing_loss_func` is the oracle. `transformers` weighs all of them as one."""
    dense_layer = {"num_hidden_layers": 4, "mlp_only_layers": [1]} if "qwen" in family else {"num_hidden_layers": 3}
    theirs = random_model(family, **EXPERTS, **dense_layer, router_aux_loss_coef=0.3)
    theirs.save_pretrained(tmp_path)
    tokens = some_tokens(20)
    gates = theirs(tokens, output_router_logits=True).router_logits
    (0.3 * sum(load_balancing_loss_func((logits,), 4, 2) for logits in gates) / len(gates)).backward()

    run = resolved(load=tmp_path)
    ours = load_model(run.stored, config=run.config.model).train()
    balancer, weights = LoadBalancer(ours, torch.device("cpu")), torch.ones(tokens.shape)
    for _ in range(2):  # the shares are those of the step before
        ours.zero_grad()
        balancer.start_step([weights], 1.0)
        (0 * ours.hidden_states(tokens, routing=balancer.routing(weights)).sum()).backward()
        balancer.finish_step()
    expected = theirs.model.layers[2].mlp.gate.weight.grad
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(ours.blocks["2"].mlp.router.weight.grad, expected, atol=1e-6, rtol=1e-4)
    assert resolved(load=tmp_path, moe_loss_coeff=0).config.model.moe_loss_coeff == 0
    assert resolved(load=tmp_path, train_impl="rm").config.model.moe_loss_coeff == 0


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if "moe_num_experts" in family.keys])
def test_every_family_reads_the_weight_that_transformers_would(family):
    theirs = transformers.AutoConfig.for_model(family) if family in transformers.CONFIG_MAPPING else None
    _, ours = read_config({"model_type": family}, family)
    weight = ours.moe_loss_coeff * len(expert_layers(ours)) / ours.moe_top_k
    assert weight == pytest.approx(getattr(theirs, "router_aux_loss_coef", 0))


def test_the_weight_of_the_balance_loss_survives_runs_and_exports(runs, tmp_path):
    def exported_weight(run):
        return transformers.AutoConfig.from_pretrained(export(run, f"{run}-hf")).router_aux_loss_coef

    base = save_chat_model(tmp_path / "base", "qwen3_moe", **EXPERTS, num_hidden_layers=3, router_aux_loss_coef=0.007)
    keys = runs["normal"] | {"load": base, "train_iters": 1, "train_batch_size": 2}
    assert exported_weight(train(tmp_path / "kept", **keys)) == 0.007
    assert exported_weight(train(tmp_path / "off", **keys, moe_loss_coeff=0)) == 0.007
    assert exported_weight(train(tmp_path / "own", **keys, moe_loss_coeff=0.02)) == 0.03
    assert resolved(load=tmp_path / "own", finetune=True).config.model.moe_loss_coeff == 0.02
    half_done = write_config(tmp_path / "off", **keys)
    assert api.check(half_done)["config"]["moe_loss_coeff"] == 0


def test_new_experts_are_balanced_and_preferences_leave_a_choice_bias_alone(runs, tmp_path):
    experts = {"moe_num_experts": 4, "moe_top_k": 2, "moe_router_type": "topk"}
    assert resolved(load=runs["dpo"]["load"], **experts).config.model.moe_loss_coeff == 0.01
    native_checkpoint(tmp_path, **experts, moe_choice_bias=True)
    assert resolved(load=tmp_path, finetune=True).config.model.moe_bias_update_rate > 0
    assert resolved(load=tmp_path, finetune=True, train_impl="dpo").config.model.moe_bias_update_rate == 0


def test_the_qwen_preset_has_the_published_weight():
    config = api.check("qwen2/57B-A14B", world_size=32)["config"]
    weight = config["moe_loss_coeff"] * config["num_layers"] / config["moe_top_k"]
    assert weight == pytest.approx(transformers.Qwen2MoeConfig().router_aux_loss_coef, rel=1e-3)


def test_bad_responses_are_learnt_only_on_request(runs):
    rated = {"load": runs["kto"]["load"], "data_path": runs["kto"]["data_path"]}
    rejected = rated | {"data_path": f"{runs['dpo']['data_path']}_rejected_document"}
    for keys, advice in ((rated, "train_impl: kto"), (rejected, "train_impl: dpo")):
        with pytest.raises(UserError, match=advice):
            resolved(**keys)
        assert resolved(**keys, train_impl="normal").config.data.label_data_path
    assert resolved(**rated | {"data_path": f"{runs['dpo']['data_path']}_chosen_document"}).config.data.label_data_path


def test_rewards_do_not_outlive_their_examples(runs, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", preference_records())
    flags = ["--vocab-file", runs["kto"]["load"], "--prompt-field", "prompt", "--response-field", "completion"]
    assert preprocess(source, tmp_path / "d", *flags, "--reward-field", "label") == 0
    assert len(list(tmp_path.glob("d_text_reward_document.*"))) == 2
    assert preprocess(source, tmp_path / "d", *flags) == 0
    assert not list(tmp_path.glob("d_text_reward_document.*"))


def test_a_model_is_not_taken_for_an_empty_run(runs):
    model = runs["dpo"]["load"]
    with pytest.raises(UserError, match="give `save` a folder of its own"):
        resolved(load=model, save=model, finetune=True)
