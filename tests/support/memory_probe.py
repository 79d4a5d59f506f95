"""`memory_probe.py RANKS CASES` prints the estimate over the peak of live tensors in the engine's second step.

A CPU cannot tell the host's memory from the device's, so the two are compared as one sum.
"""

import json
import os
import sys

from megatron.config.schema.parallel import LaunchConfig
from megatron.launch.hosts import plan_hosts
from megatron.launch.local import local_variables, supervise

COMMON = {
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "padded_vocab_size": 200,
    "pos_emb": "rotary",
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 2,
    "loss_chunk_tokens": 128,
    "compile": False,
    "checkpoint_in_background": False,  # the probe measures a step, and saves nothing
}
MOSTLY_WEIGHTS = {"num_layers": 4, "hidden_size": 128, "seq_length": 2, "precision": "bfloat16"}
MOSTLY_ACTIVATIONS = {"num_layers": 4, "hidden_size": 64, "seq_length": 512, "activation": "swiglu", "num_kv_heads": 2}


def zero(stage, bucket=20_000, **keys):
    limits = ("max_live_parameters", "max_reuse_distance", "prefetch_bucket_size", "param_persistence_threshold")
    stage3 = {f"stage3_{key}": 2000 for key in limits} if stage == 3 else {}
    return MOSTLY_WEIGHTS | {"zero_optimization": {"stage": stage, "reduce_bucket_size": bucket, **stage3, **keys}}


CASES = [
    zero(1),
    zero(2, cpu_offload=True),
    zero(3),
    zero(2),
    MOSTLY_ACTIVATIONS,
    zero(1, cpu_offload=True),
    zero(3, cpu_offload=True, cpu_offload_params=True),
    zero(2, bucket=400_000),
    zero(3, bucket=400_000),
    zero(1) | {"precision": "fp16"},
    zero(1) | {"precision": "fp32"},
    zero(2) | {"precision": "fp32"},
    zero(1) | {"optimizer": {"type": "muon"}},
    zero(1) | {"model_parallel_size": 2},
    zero(1) | {"pipe_parallel_size": 2},
    MOSTLY_ACTIVATIONS | {"checkpoint_activations": True, "checkpoint_in_cpu": True},
    MOSTLY_ACTIVATIONS | {"model_parallel_size": 2},
    MOSTLY_ACTIVATIONS | {"model_parallel_size": 2, "sequence_parallel": True},
    MOSTLY_ACTIVATIONS | {"context_parallel_size": 2},
    MOSTLY_ACTIVATIONS | {"pipe_parallel_size": 2},
]


def estimate_over_peak(keys):
    import torch
    import torch.distributed as dist

    from megatron.config.build import build_config
    from megatron.config.layout import plan_batch
    from megatron.data.batch import Batch
    from megatron.engine.engine import Engine
    from megatron.model.language_model import LanguageModel
    from megatron.parallel.mesh import Mesh
    from megatron.plan.memory import CUBLAS_WORKSPACES, estimate_memory
    from megatron.plan.summary import build_workload
    from tests.support.live_tensors import LiveTensors

    if not dist.is_initialized():
        dist.init_process_group("gloo")
    config, _ = build_config(COMMON | keys)
    plan, length = plan_batch(config.training, config.parallel, dist.get_world_size()), config.data.seq_length
    model = LanguageModel(config.model, config.compute, Mesh.create(config.parallel))
    tokens, ids = torch.zeros(1, length, dtype=torch.long), torch.zeros(1, dtype=torch.long)
    batches = [Batch(tokens, tokens, torch.ones(1, length), None, None, ids, ids)] * plan.accumulation
    with LiveTensors() as live:
        weights = lambda _, spec: torch.full(spec.local_shape, 0.01)  # noqa: E731
        engine = Engine(model, weights, config.optimizer, config.parallel, plan, torch.device("cpu"))
        engine.train_step(batches, 1e-4)
        live.peak = 0
        engine.train_step(batches, 1e-4)
    estimate = estimate_memory(build_workload(config, config.model, plan, length))
    return (estimate.device - CUBLAS_WORKSPACES + estimate.host) / model.mesh.world.all_reduce_max_(
        torch.tensor(live.peak)
    ).item()


if __name__ == "__main__":
    ranks, cases = map(int, sys.argv[1:])
    if "RANK" not in os.environ:
        launch = LaunchConfig(num_gpus=ranks)
        variables = local_variables(launch, plan_hosts(launch, ranks)) | {"CUDA_VISIBLE_DEVICES": ""}
        sys.exit(supervise([sys.executable, *sys.argv], ranks, variables))
    for case in CASES[:cases]:
        ratio = estimate_over_peak(case)
        if os.environ["RANK"] == "0":
            print(json.dumps({"ratio": round(ratio, 3), **case}), flush=True)
