"""`deepy doctor` passes a sound machine, and tells a slow one from one that would train wrongly."""

import re
from unittest import mock

import pytest
import torch

from megatron.engine.zero import ZeroOptimizer
from megatron.launch.ranks import RankInfo
from megatron.launch.watchdog import format_ranks
from megatron.parallel.mesh import Axis, HostGroup, Mesh
from megatron.run.cli import main
from megatron.run.doctor import checks
from megatron.run.doctor.checks import Verdict
from tests.support import planted
from tests.support.runs import deepy, release_process_groups, write_config

CPU = torch.device("cpu")


@pytest.fixture
def doctor(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(checks, "_TIMING_SECONDS", 0)

    def run(**keys):
        status = main(["doctor", str(write_config(tmp_path / "run", data_path="absent.jsonl", **keys))])
        release_process_groups()
        assert not (tmp_path / "run").exists()
        return status, "".join(capsys.readouterr())

    return run


def test_two_ranks_report_every_part_once():
    small = ["--set=hidden_size=32", "--set=num_attention_heads=2", "--set=seq_length=32"]
    result = deepy("doctor", "--set=num_gpus=2", "--set=model_parallel_size=2", *small)
    assert result.returncode == 0, result.stderr
    headings = [line.split()[0] for line in result.stdout.splitlines() if not line.startswith(" ")]
    assert headings == ["versions", "devices", "collectives", "fast", "short", "verdict:"]
    assert f"torch {torch.__version__}" in result.stdout
    assert len(re.findall(r" ok +\d+\.\d\d GB/s", result.stdout)) == 6
    assert len(re.findall(r" ok +differs by [1-9]\.\de-0[5-9]", result.stdout)) == 3
    assert re.search(r"tensor x2.*tokens/s.*training works here", result.stdout, re.DOTALL)


def test_a_faulty_fast_path_is_a_warning_unless_training_would_use_it(doctor):
    with planted.wrong_weight_gradient():
        status, output = doctor()
        assert status == 0
        assert re.search(r"fast matmuls +FAILED.*plain matmuls.*could be faster.*fast_products: false", output, re.S)
        status, output = doctor(verify_fast_paths=False)
        assert status == 1
        assert re.search(r"do not train here yet.*`verify_fast_paths` is off", output, re.S)


def test_a_model_that_does_not_learn_is_a_fault(doctor):
    with mock.patch.object(ZeroOptimizer, "_update"):
        status, output = doctor()
    assert (status, "The loss did not fall" in output) == (1, True)


def test_a_run_that_turns_to_nan_is_a_fault(doctor):
    update, steps = ZeroOptimizer._update, iter(range(9))

    def corrupt_the_third_update(optimizer, scale):
        update(optimizer, scale)
        if next(steps) == 2:
            optimizer.param_groups[0]["params"][-1].fill_(torch.nan)

    with mock.patch.object(ZeroOptimizer, "_update", corrupt_the_third_update):
        status, output = doctor()
    assert (status, "not finite" in output) == (1, True)


def test_a_config_that_the_device_cannot_run_is_a_fault(doctor):
    status, output = doctor(fp8=True, precision="bfloat16", head_dim=16)
    assert status == 1
    assert re.search(r"do not train here yet.\n  fp8 needs a GPU", output)


def test_fp16_may_first_lower_its_loss_scale(doctor):
    assert doctor(precision="fp16", fp16_on_cpu=True, fp16={"initial_scale_power": 24, "hysteresis": 1})[0] == 0


def test_collectives_that_deliver_nothing_are_named(monkeypatch):
    monkeypatch.setattr(checks, "MESSAGE_BYTES", {"cpu": 4096})
    for name in ("all_gather", "reduce_scatter"):
        monkeypatch.setattr(checks, name, lambda output, *_, **__: output.zero_())
    monkeypatch.setattr(checks, "dist", mock.MagicMock(P2POp=lambda _, tensor, **__: mock.Mock(tensor=tensor * 0)))
    monkeypatch.setattr(Axis, "all_reduce_", lambda axis, tensor: tensor)
    verdict = Verdict(prints=False)
    checks.check_collectives(Mesh(world=Axis(2, 0)), CPU, HostGroup(), verdict)
    assert len(verdict.faults) == 6


def test_ranks_that_differ_are_named(monkeypatch):
    def gather(own):
        old = own | {"versions": own["versions"] | {"torch": "2.11.0"}}
        return [own, old, own | {"matmul_flops": own["matmul_flops"] / 2}]

    monkeypatch.setattr(checks, "_TIMING_SECONDS", 0)
    verdict = Verdict(prints=False)
    checks.check_machines(RankInfo(0, 0, 3, 1), CPU, mock.Mock(gather=gather), verdict)
    assert ["different versions of torch" in fault for fault in verdict.faults] == [True]
    assert any(warning.startswith("On rank 2, a matmul") for warning in verdict.warnings)
    assert format_ranks([0, 1, 2, 5, 7, 8]) == "ranks 0-2, 5, 7-8"
