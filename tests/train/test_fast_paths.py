"""The start-up check catches a wrong or broken fast path, and passes a correct one."""

import math
import re
from functools import partial
from unittest import mock

import pytest
import torch

from megatron.checkpoint.opening import open_model
from megatron.config.build import build_config
from megatron.kernels import device as capabilities
from megatron.launch.ranks import RankInfo
from megatron.launch.rendezvous import refuse_shared_gpu
from megatron.parallel.mesh import HostGroup, Mesh
from megatron.train import device
from megatron.train.fast_paths import verify_fast_paths
from tests.support import planted
from tests.support.layouts import OPTIMIZER
from tests.support.recurrent import MODELS
from tests.support.runs import TINY, assert_same_run, train

SHORT = {"optimizer": OPTIMIZER, "train_iters": 2, "train_batch_size": 2}
CPU = torch.device("cpu")


def verify(**keys):
    config, _ = build_config(TINY | {"padded_vocab_size": 300, "compile": False, "fused_kernels": False} | keys)
    return verify_fast_paths(config, 2, Mesh.single(), HostGroup(), CPU)


def test_a_run_with_a_planted_wrong_gradient_falls_back_and_trains_correctly(tmp_path, capsys):
    correct = train(tmp_path / "correct", **SHORT)
    assert "does without" not in capsys.readouterr().err
    with planted.wrong_weight_gradient():
        caught = train(tmp_path / "caught", **SHORT)
        output = capsys.readouterr()
        unchecked = train(tmp_path / "unchecked", **SHORT, verify_fast_paths=False)
    assert re.search(r"does without fast matmuls, which got the gradient of blocks\.0\.\S+ wrong by 20\.0%", output.err)
    assert re.search(r"^path: .*plain matmuls", output.out, re.MULTILINE)
    assert_same_run(caught, correct, 1e-5)
    with pytest.raises(AssertionError):
        assert_same_run(unchecked, correct, 1e-5)
    # On another machine the path may work, so the checkpoint keeps what was asked for.
    assert open_model(caught).settings["fast_products"] is True


@pytest.mark.parametrize("precision", ["fp32", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "keys", "result", "words"),
    [
        (partial(planted.wrong_key_gradient, "flash"), {}, {"attention_backend": "tiled"}, "qkv"),
        (partial(planted.wrong_key_gradient, "flash", "tiled"), {}, {"attention_backend": "plain"}, "qkv"),
        (partial(planted.wrong_key_gradient, "flash", factor=math.nan), {}, {"attention_backend": "tiled"}, "inf%"),
        (planted.wrong_loss_gradient, {}, {"fused_loss": False}, "wrong by"),
        (planted.wrong_weight_gradient, {}, {"fast_products": False}, "wrong by"),
        (planted.failing_matmuls, {}, {"fast_products": False}, "RuntimeError: no kernel image is available"),
        (planted.zero_gradients_when_compiled, {"compile": True}, {"compile": False}, "wrong by 100.0%"),
        (planted.failing_compiler, {"compile": True}, {"compile": False}, "Python.h"),
    ],
    ids=["flash", "all attention", "NaN", "loss", "matmuls", "no matmuls", "compiled", "no compiler"],
)
def test_only_the_faulty_path_is_given_up(fault, keys, result, words, precision):
    with fault():
        compute, findings = verify(precision=precision, **keys)
    correct = {"attention_backend": "flash", "fused_loss": True, "fast_products": True, "compile": False}
    assert compute.model_dump(include=set(correct)) == correct | result
    failed = next(finding for finding in findings if finding.problem)
    assert words in failed.problem
    assert ("gcc" in failed.advice) == (words == "Python.h")


@pytest.mark.parametrize("precision", ["fp32", "bfloat16", "fp16"])
@pytest.mark.parametrize(
    "keys",
    [
        {
            "activation": "relu",
            "norm": "scalenorm",
            "pos_emb": "alibi",
            "hidden_dropout": 0.1,
            "attention_dropout": 0.1,
        },
        {"pos_emb": "learned", "use_qk_layernorm": True, "document_masking": True, "use_bias_in_head": True},
        {"activation": "swiglu", "num_kv_heads": 1, "seq_length": 700, "max_position_embeddings": 700}
        | {"sliding_window_width": 650, "checkpoint_activations": True, "mlp_tile_tokens": 256},
    ],
    ids=["relu", "qk-norm", "long"],
)
def test_correct_paths_pass(keys, precision):
    _, findings = verify(precision=precision, **keys)
    assert [finding.problem for finding in findings] == [None] * 3


@pytest.mark.parametrize("keys", [{}, {"precision": "fp16"}, {"lora_rank": 4, "norm": "rmsnorm"}], ids=str)
def test_correct_recurrences_pass(keys):
    _, findings = verify(**{"precision": "bfloat16", "document_masking": True} | MODELS["hybrid"] | keys)
    assert [finding.problem for finding in findings] == [None] * 4


@pytest.mark.parametrize(("mixer", "inputs"), [("mamba", 4), ("delta", 5), ("rwkv", 4)])
def test_a_wrong_gradient_of_any_input_of_a_recurrence_is_caught(mixer, inputs):
    for which in range(inputs):
        with planted.wrong_recurrence_gradient(which):
            compute, _ = verify(precision="bfloat16", **MODELS[mixer])
        assert not compute.chunked_recurrence, which


def test_fp8_passes_with_the_error_of_its_format_and_draws_no_random_numbers():
    state = torch.get_rng_state()
    compute, findings = verify(precision="bfloat16", fp8=True, hidden_size=64)
    assert compute.fp8
    assert 0.03 < findings[-1].difference < 0.2
    assert torch.equal(torch.get_rng_state(), state)


def compiled_gradients(change, only_fp8=False):
    """A compiler that changes the gradient of each graph's first result."""

    def backend(graph, _):
        has_fp8 = "_scaled_mm" in graph.print_readable(print_output=False)

        def run(*inputs):
            first, *rest = graph(*inputs)
            if first.requires_grad and (has_fp8 or not only_fp8):
                first = first.clone()
                first.register_hook(change)
            return [first, *rest]

        return run

    return planted.compiling_with(backend)


@pytest.mark.parametrize(
    ("change", "only_fp8", "activation", "words"),
    [
        pytest.param(lambda gradient: gradient, False, "relu", None, marks=pytest.mark.extended),
        (lambda gradient: gradient + 0.12 * gradient.roll(1, -1), False, "gelu", "rounding explains 5.0%"),
        (lambda gradient: 0.9 * gradient, True, "gelu", "the scale of"),
        pytest.param(lambda gradient: 0.9 * gradient, False, "relu", "the scale of", marks=pytest.mark.extended),
    ],
    ids=["correct", "mixed up", "scaled under FP8", "scaled with ReLU"],
)
def test_fp8s_rounding_hides_no_fault_of_the_compiler(change, only_fp8, activation, words):
    with compiled_gradients(change, only_fp8):
        compute, findings = verify(precision="bfloat16", fp8=True, compile=True, hidden_size=64, activation=activation)
    assert compute.fp8 and compute.compile == (words is None)
    assert words is None or words in findings[-1].problem


@pytest.mark.extended
@pytest.mark.parametrize("activation", ["swiglu", "relu"])
def test_the_real_compiler_passes_under_fp8(activation):
    keys = {"hidden_size": 128, "ffn_hidden_size": 256, "activation": activation}
    compute, _ = verify(precision="bfloat16", fp8=True, compile=True, **keys)
    assert compute.fp8 and compute.compile


def test_running_out_of_memory_is_not_blamed_on_a_path():
    with mock.patch("megatron.kernels.linear.matmul", side_effect=MemoryError), pytest.raises(MemoryError):
        verify()


@pytest.mark.parametrize(
    ("capability", "precision", "faster"),
    [((9, 0), "fp32", "bfloat16"), ((7, 5), "fp32", "fp16"), ((6, 1), "fp32", None), ((9, 0), "fp16", None)],
)
def test_a_gpu_is_told_of_a_faster_precision(capability, precision, faster, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert getattr(capabilities.faster_precision(precision, torch.device("cuda")), "name", None) == faster


@pytest.mark.parametrize(("flag", "slow", "fast"), [("amx_bf16", "fp32", "bfloat16"), ("avx512_f", "bfloat16", "fp32")])
def test_a_cpu_is_told_of_a_faster_precision(flag, slow, fast, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {flag: True})
    assert capabilities.faster_precision(slow, CPU).name == fast
    assert capabilities.faster_precision(fast, CPU) is None


def test_two_ranks_are_refused_one_gpu(monkeypatch):
    store = torch.distributed.HashStore()

    def claim(rank, uuid):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: mock.Mock(uuid=uuid))
        refuse_shared_gpu(RankInfo(rank, rank, 3, 3), store)

    claim(0, "a")
    claim(1, "b")
    with pytest.raises(device.UserError, match="ranks 1 and 2 were given the same GPU"):
        claim(2, "b")
