"""ZeRO-1 files of several data-parallel, tensor and pipeline ranks, made here from the reference weights."""

import shutil
import sys
import types

import pytest
import torch

from megatron.checkpoint.opening import open_model
from megatron.checkpoint.pickles import PickledFiles
from megatron.checkpoint.stored import tensor_specs

DATA_RANKS = 3
SCALER = {"cur_scale": 512.0, "cur_iter": 30, "last_overflow_iter": 7, "cur_hysteresis": 1}
# Each kind of state is the weights times a number of its own, so that the merged weights are the oracle.
FACTORS = {"weights": 2.0, "exp_avg": 4.0, "exp_avg_sq": 8.0}


@pytest.fixture
def deepspeed_object(monkeypatch):
    """Makes objects that pickle under DeepSpeed's names, which spares importing it."""
    classes = {}

    def make(module, name, **attributes):
        if name not in classes:
            classes[name] = type(name, (), {"__module__": module})
            monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(**{name: classes[name]}))
        instance = classes[name]()
        vars(instance).update(attributes)
        return instance

    monkeypatch.setitem(sys.modules, "deepspeed", types.ModuleType("deepspeed"))
    return make


def tensors_of(folder, state, key, tensor_rank):
    if state["module"] is not None:
        return state["module"][key]
    number, _, name = key.replace("tied_modules.embed", "0").partition(".")
    return PickledFiles().load(folder / f"layer_{int(number):02d}-model_{tensor_rank:02d}-model_states.pt")[name]


def write_zero_files(folder, make):
    for path in sorted(folder.glob("mp_rank_*")):
        model_rank, state = int(path.name.split("_")[2]), PickledFiles().load(path)
        tensor_rank = model_rank % state["args"]["model_parallel_size"]
        groups = [{key: tensors_of(folder, state, key, tensor_rank) for key in keys} for keys in state["param_shapes"]]
        for rank in range(DATA_RANKS):
            slices, mappings = zip(*(partition(group, rank, make) for group in groups), strict=True)
            moments = [{"step": 28, **{kind: flat * FACTORS[kind] for kind in list(FACTORS)[1:]}} for flat in slices]
            content = {
                "single_partition_of_fp32_groups": [flat * FACTORS["weights"] for flat in slices],
                "base_optimizer_state": {"state": dict(enumerate(moments)), "param_groups": [{}, {}]},
                "param_slice_mappings": list(mappings),
                "dynamic_loss_scale": True,
                "loss_scaler": make("deepspeed.runtime.fp16.loss_scaler", "DynamicLossScaler", **SCALER),
            }
            file = f"zero_pp_rank_{rank}_mp_rank_{model_rank:02d}_optim_states.pt"
            torch.save({"optimizer_state_dict": content}, folder / file)


def partition(group, rank, make):
    flat = torch.cat([tensor.flatten() for tensor in group.values()])
    size = -(-len(flat) // DATA_RANKS)
    addresses, offset = {}, -rank * size
    for key, tensor in group.items():
        start, stop = max(offset, 0), min(offset + tensor.numel(), size)
        if start < stop:
            addresses[key] = make(
                "deepspeed.utils.tensor_fragment", "fragment_address", start=start, numel=stop - start
            )
        offset += tensor.numel()
    return flat[rank * size : (rank + 1) * size].clone(), addresses


@pytest.mark.parametrize("name", ["gpt2_tied_mp2", "llama_mp2", "neox_pp2", "pythia_mp2"])
def test_masters_and_moments_of_many_ranks(name, neox_reference, tmp_path, deepspeed_object, capsys):
    source, folder = neox_reference / "checkpoints" / name / "global_step30", tmp_path / "global_step30"
    shutil.copytree(source, folder)
    folder.chmod(0o755)
    write_zero_files(folder, deepspeed_object)
    plain, stored = open_model(source), open_model(folder)
    assert (stored.progress.optimizer_steps, stored.progress.loss_scaler) == (28, SCALER)
    for tensor in tensor_specs(plain.config):
        # Where the weights are a sum of two ranks' equal biases, the moments are those of one.
        summed = name == "pythia_mp2" and tensor.endswith(("out.bias", "down.bias"))
        for kind, factor in FACTORS.items():
            share = 0.5 if summed and kind != "weights" else 1.0
            assert torch.equal(stored.read(tensor, kind), plain.read(tensor) * factor * share), (tensor, kind)

    (folder / "zero_pp_rank_1_mp_rank_01_optim_states.pt").unlink()
    stored = open_model(folder)
    assert "some ranks are missing" in capsys.readouterr().err
    assert not stored.has("embed.weight", "exp_avg")
    assert torch.equal(stored.read("embed.weight"), plain.read("embed.weight"))
