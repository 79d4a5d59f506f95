"""A stored model: Deepy's, GPT-NeoX's or Hugging Face's."""

import math
from collections.abc import Iterator
from dataclasses import asdict

import torch

from megatron.checkpoint import StoredModel
from megatron.checkpoint.folders import saved_steps
from megatron.checkpoint.reader import DeepyCheckpoint
from megatron.checkpoint.stored import read_shard
from megatron.data.position import DataPosition
from megatron.model import LanguageModel
from megatron.parallel.layers import ShardSpec
from megatron.plan.continuation import planned_steps
from megatron.run.inspection.dataset import Report, table
from megatron.storage.bucket import storage_path

OPTIMIZER_STATES = ("exp_avg", "exp_avg_sq", "momentum_buffer")
SHOWN_KEYS = (
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "max_position_embeddings",
    "padded_vocab_size",
    "pos_emb",
    "norm",
    "activation",
)


def describe_checkpoint(stored: StoredModel) -> Report:
    """Reads every weight, one tensor at a time, and checks every checksum that there is."""
    files = None
    if isinstance(stored, DeepyCheckpoint):
        stored.verify()
        files = {"checked": len(stored.manifest.files), "bytes": sum(f.bytes for f in stored.manifest.files.values())}
    if isinstance(stored, DeepyCheckpoint) and stored.config.custom_code:  # building it would import that code
        specs = {name: ShardSpec(entry.shape, "other") for name, entry in stored.manifest.tensors.items()}
    else:
        specs = LanguageModel(stored.config).shard_specs()
    tensors = [_tensor(name, read_shard(stored, name, spec)) for name, spec in specs.items()]
    progress = asdict(stored.progress) if stored.progress else None
    position = progress.pop("data_position") if progress else None
    tokenizer = stored.tokenizer()
    return {
        "checkpoint": stored.source,
        "saved_steps": saved_steps(storage_path(stored.source).parent) if progress else [],
        "progress": progress,
        "train_iters": planned_steps(stored),
        "model": stored.config.model_dump(mode="json"),
        "parameters": sum(math.prod(spec.shape) for spec in specs.values()),
        "optimizer_states": [kind for kind in OPTIMIZER_STATES if any(stored.has(name, kind) for name in specs)],
        "tokenizer": tokenizer and {"vocab_size": tokenizer.vocab_size, "eod_id": tokenizer.eod_id},
        "sources": _sources(DataPosition.from_json(position)) if position else [],
        "files": files,
        "tensors": tensors,
        "problems": [
            f"{t['name']} has {t['non_finite']:,} values that are not finite" for t in tensors if t["non_finite"]
        ],
    }


def _tensor(name: str, values: torch.Tensor) -> Report:
    finite = values.isfinite()
    kept = values.float().where(finite, 0.0)
    return {
        "name": name,
        "shape": list(values.shape),
        "dtype": str(values.dtype).removeprefix("torch."),
        "mean": kept.mean().item(),
        "std": kept.std(correction=0).item(),
        "largest": kept.abs().max().item(),
        "non_finite": values.numel() - int(finite.sum()),
    }


def _sources(position: DataPosition) -> list[Report]:
    weights = dict(zip(position.mixes[-1].members, position.mixes[-1].weights, strict=True)) if position.mixes else {}
    pairs = enumerate(zip(position.sources, position.consumed, strict=True))
    return [{"name": source.name, "weight": weights.get(at, 0.0), "samples": count} for at, (source, count) in pairs]


def checkpoint_lines(report: Report) -> Iterator[str]:
    yield f"checkpoint {report['checkpoint']}"
    yield from table(_summary(report))
    if report["sources"]:
        yield f"\n  {'samples read':>14}  {'weight':>6}  source"
        yield from (f"  {row['samples']:>14,}  {row['weight']:>6.3f}  {row['name']}" for row in report["sources"])
    width = max(len(row["name"]) for row in report["tensors"])
    yield f"\n  {'tensor':<{width}}  {'shape':<16}{'mean':>11}{'std':>11}{'largest':>11}"
    for row in report["tensors"]:
        numbers = "".join(f"{row[key]:>11.3g}" for key in ("mean", "std", "largest"))
        yield f"  {row['name']:<{width}}  {row['shape']!s:<16}{numbers}"
    yield ""
    yield from (f"problem: {text}." for text in report["problems"])
    if not report["problems"]:
        files = report["files"]
        checksums = f"all {files['checked']} files match their checksums" if files else "this format has no checksums"
        yield f"integrity: every weight is there and finite, and {checksums}."


def _summary(report: Report) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = []
    if progress := report["progress"]:
        planned = f" of {report['train_iters']:,}" if report["train_iters"] else ""
        skipped = f" ({progress['skipped_steps']:,} skipped)" if progress["skipped_steps"] else ""
        rows += [
            ("step", f"{progress['step']:,}{planned}{skipped}"),
            ("samples read", f"{progress['samples_consumed']:,}, at {progress['global_batch']:,} per step"),
        ]
    if report["saved_steps"]:
        rows.append(("saved steps", ", ".join(map(str, report["saved_steps"]))))
    rows += [("parameters", f"{report['parameters']:,}"), *((key, report["model"][key]) for key in SHOWN_KEYS)]
    tokenizer = report["tokenizer"]
    rows += [
        ("optimizer state", ", ".join(report["optimizer_states"]) or "none"),
        (
            "tokenizer",
            f"{tokenizer['vocab_size']:,} ids, end of document {tokenizer['eod_id']}" if tokenizer else "none",
        ),
    ]
    if report["files"]:
        rows.append(("size", f"{report['files']['bytes'] / 1e6:,.1f} MB"))
    return rows
