"""One step of the engine against plain torch."""

import sys
import types
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from megatron.config.build import build_config
from megatron.config.layout import BatchPlan
from megatron.data.batch import Batch
from megatron.engine.engine import Engine
from megatron.engine.optimizers import build_optimizer, describe_optimizer
from megatron.launch.ranks import RankInfo
from megatron.launch.rendezvous import join_process_group, rendezvous
from megatron.model import LanguageModel
from megatron.model.init import initial_tensor
from megatron.parallel.mesh import Mesh
from tests.support.runs import TINY, release_process_groups

KEYS = {**TINY, "padded_vocab_size": 64, "seq_length": 63, "max_position_embeddings": 63, "num_layers": 1}


@pytest.fixture
def build(monkeypatch):
    rank = RankInfo(rank=0, local_rank=0, world_size=1, local_world_size=1)
    monkeypatch.setenv("LOCAL_RANK", "0")
    join_process_group(rank, rendezvous(rank, timedelta(minutes=5)), "gloo", timedelta(minutes=5))

    def engine_and_reference(accumulation=1, **keys):
        config = build_config({**KEYS, **keys})[0]
        model = LanguageModel(config.model, config.compute, Mesh.create(config.parallel))
        plan = BatchPlan(accumulation, 1, accumulation, 1)
        weights = partial(initial_tensor, config.model, 0)
        engine = Engine(model, weights, config.optimizer, config.parallel, plan, torch.device("cpu"))
        return engine, LanguageModel(config.model).initialize(0)

    yield engine_and_reference
    release_process_groups()


def rows(counted=(0, 1, 7, 63), seed=0, length=63):
    tokens = torch.randint(64, (len(counted), length + 1), generator=torch.Generator().manual_seed(seed))
    weights = (torch.arange(length) < torch.tensor(counted)[:, None]).float()
    return Batch(tokens[:, :-1], tokens[:, 1:], weights, None, None, tokens[:, 0], tokens[:, 0])


def one_by_one(batch):
    columns = zip(batch.tokens.split(1), batch.labels.split(1), batch.loss_weights.split(1), strict=True)
    return [Batch(*row, None, None, batch.sample_ids[:1], batch.source_ids[:1]) for row in columns]


def plain_backward(model, batch, z_loss=0.0):
    logits, counted = model(batch.tokens), batch.loss_weights.bool()
    loss = F.cross_entropy(logits[counted], batch.labels[counted])
    model.zero_grad()
    (loss + z_loss * logits[counted].logsumexp(-1).square().mean()).backward()
    return loss


def step_and_gradients(engine, batches, rate=0.0):
    gradients = {}
    with engine.observe_gradients(lambda name, values: gradients.update({name: values.clone()})):
        return engine.train_step(batches, rate), gradients


def masters(engine):
    return {part.name: part.tensors["weights"].view(part.spec.shape) for part in engine.state.fragments()}


@pytest.mark.parametrize("accumulation", [1, 4])
def test_the_result_does_not_depend_on_how_the_batch_is_divided(build, accumulation):
    engine, reference = build(accumulation, z_loss=0.1, gradient_clipping=0)
    result, gradients = step_and_gradients(engine, [rows()] if accumulation == 1 else one_by_one(rows()))
    assert result.loss_part.item() == pytest.approx(plain_backward(reference, rows(), 0.1).item(), abs=1e-6)
    expected = {name: value.grad.flatten() for name, value in reference.canonical_parameters().items()}
    torch.testing.assert_close(gradients, expected, atol=1e-6, rtol=0)


def test_a_step_with_no_counted_token_gives_zero(build):
    result, gradients = step_and_gradients(build()[0], [rows((0, 0))])
    assert (result.applied, result.loss_part.item()) == (True, 0)
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("precision", ["fp32", "bfloat16"])
def test_the_optimizer_receives_the_clipped_gradient(build, precision):
    engine, _ = build(gradient_clipping=1.0, z_loss=8.0, precision=precision)
    result, gradients = step_and_gradients(engine, [rows()])
    assert result.grad_norm > 30
    assert torch.cat(list(gradients.values())).norm().item() == pytest.approx(1.0, abs=1e-4)


@pytest.mark.parametrize(
    ("zero", "times"),
    [({"stage": 1}, 512), ({"stage": 2}, 64), ({"stage": 3}, 64), ({"stage": 2, "cpu_offload": True}, 64)],
)
def test_bfloat16_gradients_accumulate_without_error(build, zero, times):
    keys = {"precision": "bfloat16", "zero_optimization": zero, "gradient_clipping": 0}
    batch = rows((4,), length=4)
    once = step_and_gradients(build(1, **keys)[0], [batch])[1]
    many = step_and_gradients(build(times, **keys)[0], [batch] * times)[1]
    once, many = (torch.cat([gradients[name] for name in sorted(once)]) for gradients in (once, many))
    assert (many - once).norm() / once.norm() < 1e-4


def plain_optimizers(kind, reference):
    named = reference.canonical_parameters()
    vectors = {"params": [value for value in named.values() if value.dim() == 1], "weight_decay": 0}
    matrices = [value for value in named.values() if value.dim() == 2]
    if kind == "SGD":
        return [torch.optim.SGD([{"params": matrices}, vectors], lr=0.01, momentum=0.9, weight_decay=0.1)]
    adamw = partial(torch.optim.AdamW, lr=0.01, eps=1e-4, weight_decay=0.1)
    if kind == "Adam":
        return [adamw([{"params": matrices}, vectors])]
    muon = torch.optim.Muon(matrices[1:], lr=0.01, momentum=0.9, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    return [muon, adamw([{"params": matrices[:1]}, vectors])]


# torch's Muon orthogonalises in bfloat16.
@pytest.mark.parametrize(("kind", "bound"), [("Adam", 1e-4), ("SGD", 1e-4), ("Muon", 5e-2)])
def test_clipped_updates_match_torchs_optimizers(build, kind, bound):
    numbers = {"Adam": {"eps": 1e-4}, "SGD": {"momentum": 0.9}, "Muon": {"eps": 1e-4, "momentum": 0.9}}[kind]
    engine, reference = build(
        optimizer={"type": kind, "params": numbers}, gradient_clipping=0.3, use_bias_in_attn_linear=False
    )
    start = {name: value.clone() for name, value in masters(engine).items()}
    optimizers = plain_optimizers(kind, reference)
    for step in range(3):
        batch = rows((63,) * 4, seed=step)
        result = engine.train_step([batch], 0.01)
        plain_backward(reference, batch)
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.3)
        assert float(result.grad_norm) == pytest.approx(norm.item(), rel=bound) and norm > 0.3
        for optimizer in optimizers:
            optimizer.step()
    for name, expected in reference.canonical_parameters().items():
        assert (masters(engine)[name] - expected).norm() <= bound * (expected - start[name]).norm() + 1e-6, name


def test_offload_in_many_groups_through_one_buffer_gives_the_same_weights(build, monkeypatch):
    monkeypatch.setattr("megatron.engine.sharding.OFFLOAD_GROUP", 2000)
    zero, optimizer = {"stage": 2, "cpu_offload": True}, {"type": "Adam", "params": {"eps": 1e-4}}
    offloaded, plain = build(zero_optimization=zero, optimizer=optimizer)[0], build(optimizer=optimizer)[0]
    assert len(offloaded.optimizer.param_groups) > 4
    for engine in (offloaded, plain):
        for seed in range(2):
            engine.train_step([rows(seed=seed)], 0.01)
    torch.testing.assert_close(offloaded.model.canonical_parameters(), plain.model.canonical_parameters())


@pytest.mark.parametrize("keys", [{}, {"precision": "bfloat16"}, {"precision": "fp16"}], ids=str)
def test_a_dry_run_changes_nothing(build, keys):
    keys = {**keys, "fp16": {"initial_scale_power": 8, "hysteresis": 1}}
    dry_run, untouched = build(**keys)[0], build(**keys)[0]
    dry_run.dry_run_step([rows(seed=5)])
    for engine in (dry_run, untouched):
        assert engine.train_step([rows()], 0.01).applied
    torch.testing.assert_close(masters(dry_run), masters(untouched), atol=0, rtol=0)
    assert dry_run.loss_scaler == untouched.loss_scaler


def test_the_inference_model_follows_the_trained_weights(build):
    engine, reference = build()
    model = engine.inference_model()
    tokens = rows(length=5).tokens
    engine.train_step([rows()], 0.1)
    with torch.no_grad():
        logits = model.logits(model.hidden_states(tokens))
        torch.testing.assert_close(logits, engine.model(tokens))
        assert not torch.allclose(logits, reference(tokens), atol=1e-3)


def test_fusedadam_is_apexs_only_where_that_is_installed(monkeypatch):
    config = build_config({**KEYS, "optimizer": {"type": "FusedAdam"}})[0]
    model = LanguageModel(config.model).initialize(0)
    monkeypatch.setitem(sys.modules, "apex", None)
    assert describe_optimizer(build_optimizer(model, config.optimizer, allow_apex=True)) == "torch's fused AdamW"

    class FusedAdam(torch.optim.AdamW):
        def __init__(self, groups, adam_w_mode, **numbers):
            assert adam_w_mode
            super().__init__(groups, **numbers)

    monkeypatch.setitem(sys.modules, "apex", types.ModuleType("apex"))
    monkeypatch.setitem(sys.modules, "apex.optimizers", types.SimpleNamespace(FusedAdam=FusedAdam))
    assert isinstance(build_optimizer(model, config.optimizer, allow_apex=True), FusedAdam)
    assert not isinstance(build_optimizer(model, config.optimizer, allow_apex=False), FusedAdam)
