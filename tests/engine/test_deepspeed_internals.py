"""The installed DeepSpeed is the one that Deepy reaches into."""

import importlib
import inspect
import re
import types

import pytest

from megatron.engine import deepspeed_internals
from megatron.messages import UserError
from tests.support.runs import ROOT

# Where DeepSpeed defines each name. Most are set in a constructor that needs several ranks.
OWNERS = {
    "_probe_compatible_ops": "ops",
    "__compatible_ops__": "ops",
    "is_fp16_supported": "accelerator.cpu_accelerator",
    "raise_error_at_min_scale": "runtime.fp16.loss_scaler",
    "check_grad_overflow": "runtime.zero.stage_1_and_2",
    "_overflow_check_and_loss_scale_update": "runtime.zero.stage3",
    "_broadcast_model": "runtime.engine",
    "enable_backward_allreduce": "runtime.engine",
    "pipeline_enable_backward_allreduce": "runtime.pipe.engine",
    **dict.fromkeys(deepspeed_internals._SCALER_FIELDS, "runtime.fp16.loss_scaler"),
}


def test_each_patched_name_exists():
    patched = re.findall(r'patch\([^,]+, "(\w+)"', inspect.getsource(deepspeed_internals))
    assert {*patched, *deepspeed_internals._SCALER_FIELDS} == OWNERS.keys()
    for name, module in OWNERS.items():
        source = inspect.getsource(importlib.import_module(f"deepspeed.{module}"))
        assert re.search(rf'def {name}\(|self\.{name} = |\["{name}"\] = ', source), name


def test_patching_an_absent_name_raises():
    owner = types.SimpleNamespace(present=1)
    deepspeed_internals.patch(owner, "present", 2)
    with pytest.raises(AttributeError, match="has no `absent`"):
        deepspeed_internals.patch(owner, "absent", 2)
    assert vars(owner) == {"present": 2}


def test_only_the_pinned_version_is_taken(monkeypatch):
    pinned = deepspeed_internals.DEEPSPEED_VERSION
    assert f"deepspeed=={pinned} " in (ROOT / "requirements/base.txt").read_text()
    monkeypatch.setattr("deepspeed.__version__", f"{pinned}+1a2b3c")
    deepspeed_internals.check_version()
    monkeypatch.setattr("deepspeed.__version__", f"{pinned}1")
    with pytest.raises(UserError, match=f"pip install deepspeed=={pinned}$"):
        deepspeed_internals.check_version()
