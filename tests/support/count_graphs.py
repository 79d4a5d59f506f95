"""Prints how many graphs a model's blocks become in each layout. It is one rank of eight that talk to nobody."""

import json

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from megatron.config.build import build_config
from megatron.model import LanguageModel
from megatron.parallel.mesh import Mesh

# Longer than a tile of `tiled` attention.
SMALL = {"num_layers": 3, "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 576}
SMALL |= {"padded_vocab_size": 64, "pos_emb": "rotary"}
DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
CASES = {
    "masked": {"document_masking": True, "sliding_window_width": 100},
    "tensor, dropout": {"model_parallel_size": 2, **DROPOUT},
    "sequence, recomputed": {"model_parallel_size": 2, "sequence_parallel": True, "checkpoint_activations": True},
    "context, alibi": {"context_parallel_size": 4, "num_kv_heads": 2, "pos_emb": "alibi", "gpt_j_residual": True},
    "fp8": {"fp8": True, "precision": "bfloat16", "head_dim": 16},
}
WAITS = {"item", "tolist", "cpu", "nonzero", "_local_scalar_dense"}


def count(keys):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    config, _ = build_config(SMALL | keys)
    model = LanguageModel(config.model, config.compute, Mesh.create(config.parallel))
    model.initialize(0, dtype=torch.bfloat16 if config.compute.fp8 else torch.float32).compile_blocks(backend)
    tokens = torch.zeros(1, 576, dtype=torch.long)
    for cut in (100, 550):
        segments = (torch.arange(576)[None] > cut).int() if config.data.document_masking else None
        model.hidden_states(tokens, segment_ids=segments)
    nodes = [node for graph in graphs for module in graph.modules() for node in module.graph.nodes]
    waits = sum(getattr(node.target, "__name__", node.target) in WAITS for node in nodes)
    return {"graphs": len(graphs), "waits": waits}


if __name__ == "__main__":
    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
    print(json.dumps({name: count(keys) for name, keys in CASES.items()}))
