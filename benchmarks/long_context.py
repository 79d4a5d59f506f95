"""Measures peak memory by sequence length, for the default path, for recomputation, and for plain attention and loss.

    python -m benchmarks.long_context [--lengths 2048 5120 10240 20480]

Each run is one training step of a small Qwen2-style model. It uses document masking with a single full-length
document, which is the worst case.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import train, write_random_data

MODEL = {
    "num_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 2,
    "num_kv_heads": 1,
    "head_dim": 32,
    "ffn_hidden_size": 1024,
    "activation": "swiglu",
    "norm": "rmsnorm",
    "pos_emb": "rotary",
    "padded_vocab_size": 8192,
    "document_masking": True,
    "pack_impl": "unpacked",
    "train_micro_batch_size_per_gpu": 1,
    "train_iters": 1,
    "num_workers": 0,
    "num_gpus": 1,
}
PATHS: dict[str, dict[str, Any]] = {
    "default": {},
    "recomputed and tiled": {"checkpoint_activations": True, "mlp_tile_tokens": 1024},
    "plain": {"attention_backend": "plain", "fused_loss": False},
}
MAX_PLAIN_LENGTH = 10240


def measure_peak_mib(path_keys: dict[str, Any], length: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        keys = {**MODEL, **path_keys, "seq_length": length, "max_position_embeddings": length}
        run = train(folder, keys | write_random_data(folder, length + 1, 4))
    return run.last("train/peak_memory_gib") * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 5120, 10240, 20480])
    lengths = parser.parse_args().lengths
    # Make glibc return freed tensors to the system at once, so that resident memory equals the memory in use.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    print(f"{'path':<22}{'tokens':>8}{'peak MiB':>10}{'KiB per added token':>21}")
    for name, keys in PATHS.items():
        previous = None
        for length in lengths:
            if name == "plain" and length > MAX_PLAIN_LENGTH:
                continue
            peak = measure_peak_mib(keys, length)
            kib_per_token = ""
            if previous:
                previous_length, previous_peak = previous
                kib_per_token = f"{(peak - previous_peak) * 1024 / (length - previous_length):.1f}"
            print(f"{name:<22}{length:>8}{peak:>10.0f}{kib_per_token:>21}", flush=True)
            previous = (length, peak)


if __name__ == "__main__":
    main()
