"""Peak memory against sequence length, beside attention and loss in their plain forms.

    python -m benchmarks.long_context [--lengths 2048 5120 10240 20480]

One real step of a small Qwen2-style model, under document masking with one document of full length: the worst case.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import random_data, train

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
LONGEST_PLAIN = 10240


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 5120, 10240, 20480])
    lengths = parser.parse_args().lengths
    # glibc then returns freed tensors at once, so that resident memory is the memory in use.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    print(f"{'path':<22}{'tokens':>8}{'peak MiB':>10}{'KiB per added token':>21}")
    for name, keys in PATHS.items():
        previous = None
        for length in (length for length in lengths if name != "plain" or length <= LONGEST_PLAIN):
            with tempfile.TemporaryDirectory() as folder:
                sizes = {"seq_length": length, "max_position_embeddings": length}
                run = train(Path(folder), {**MODEL, **keys, **sizes, **random_data(Path(folder), length + 1, 4)})
            peak = run.last("train/peak_memory_gib") * 1024
            slope = f"{(peak - previous[1]) * 1024 / (length - previous[0]):.1f}" if previous else ""
            print(f"{name:<22}{length:>8}{peak:>10.0f}{slope:>21}", flush=True)
            previous = length, peak


if __name__ == "__main__":
    main()
