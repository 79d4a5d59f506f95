"""The report on a stored model in any format: its progress, architecture, integrity and weight statistics."""

import math
from collections.abc import Iterator
from dataclasses import asdict

import torch

from megatron.checkpoint.format import saved_steps
from megatron.checkpoint.reader import DeepyCheckpoint
from megatron.checkpoint.stored import StoredModel, read_shard
from megatron.data.position import DataPosition
from megatron.model import LanguageModel
from megatron.parallel.layers import ShardSpec
from megatron.plan.schedule import planned_steps
from megatron.run.inspection.report import Report, format_table
from megatron.storage.bucket import storage_path

_OPTIMIZER_STATES = ("exp_avg", "exp_avg_sq", "momentum_buffer")
_SHOWN_KEYS = (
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
    """Verify every checksum that the format has, and read every weight, one tensor at a time."""
    files = None
    if isinstance(stored, DeepyCheckpoint):
        stored.verify()
        entries = stored.manifest.files.values()
        files = {"checked": len(entries), "bytes": sum(entry.bytes for entry in entries)}

    specs = _tensor_specs(stored)
    tensors = []
    problems = []
    for name, spec in specs.items():
        tensor = _describe_tensor(name, read_shard(stored, name, spec))
        tensors.append(tensor)
        if tensor["non_finite"]:
            problems.append(f"{name} has {tensor['non_finite']:,} values that are not finite")

    progress = None
    steps = []
    sources = []
    if stored.progress:
        progress = asdict(stored.progress)
        steps = saved_steps(storage_path(stored.source).parent)
        position = progress.pop("data_position")
        if position:
            sources = _describe_sources(DataPosition.from_json(position))

    tokenizer = stored.tokenizer()
    return {
        "checkpoint": stored.source,
        "saved_steps": steps,
        "progress": progress,
        "train_iters": planned_steps(stored),
        "model": stored.config.model_dump(mode="json"),
        "parameters": sum(math.prod(spec.shape) for spec in specs.values()),
        "optimizer_states": [kind for kind in _OPTIMIZER_STATES if any(stored.has(name, kind) for name in specs)],
        "tokenizer": tokenizer and {"vocab_size": tokenizer.vocab_size, "eod_id": tokenizer.eod_id},
        "sources": sources,
        "files": files,
        "tensors": tensors,
        "problems": problems,
    }


def format_checkpoint(report: Report) -> Iterator[str]:
    yield f"checkpoint {report['checkpoint']}"
    yield from format_table(_summary_rows(report))
    if report["sources"]:
        yield f"\n  {'samples read':>14}  {'weight':>6}  source"
        for row in report["sources"]:
            yield f"  {row['samples']:>14,}  {row['weight']:>6.3f}  {row['name']}"

    width = max(len(row["name"]) for row in report["tensors"])
    yield f"\n  {'tensor':<{width}}  {'shape':<16}{'mean':>11}{'std':>11}{'largest':>11}"
    for row in report["tensors"]:
        numbers = f"{row['mean']:>11.3g}{row['std']:>11.3g}{row['largest']:>11.3g}"
        yield f"  {row['name']:<{width}}  {row['shape']!s:<16}{numbers}"

    yield ""
    for text in report["problems"]:
        yield f"problem: {text}."
    if not report["problems"]:
        checksums = "this format has no checksums"
        if report["files"]:
            checksums = f"all {report['files']['checked']} files match their checksums"
        yield f"integrity: every weight is there and finite, and {checksums}."


def _tensor_specs(stored: StoredModel) -> dict[str, ShardSpec]:
    if isinstance(stored, DeepyCheckpoint) and stored.config.custom_code:
        # Building the model would import the user's code, so the manifest gives the shapes.
        return {name: ShardSpec(entry.shape, "other") for name, entry in stored.manifest.tensors.items()}
    return LanguageModel(stored.config).shard_specs()


def _describe_tensor(name: str, values: torch.Tensor) -> Report:
    """Return a tensor's statistics, in which a NaN or an infinity counts as 0."""
    is_finite = values.isfinite()
    finite = values.float().where(is_finite, 0.0)
    return {
        "name": name,
        "shape": list(values.shape),
        "dtype": str(values.dtype).removeprefix("torch."),
        "mean": finite.mean().item(),
        "std": finite.std(correction=0).item(),
        "largest": finite.abs().max().item(),
        "non_finite": values.numel() - int(is_finite.sum()),
    }


def _describe_sources(position: DataPosition) -> list[Report]:
    """List every dataset that the run has read, with its weight in the current blend."""
    weights = {}
    if position.mixes:
        current = position.mixes[-1]
        weights = dict(zip(current.members, current.weights, strict=True))
    sources = []
    for index, (source, num_samples) in enumerate(zip(position.sources, position.consumed, strict=True)):
        sources.append({"name": source.name, "weight": weights.get(index, 0.0), "samples": num_samples})
    return sources


def _summary_rows(report: Report) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = []
    progress = report["progress"]
    if progress:
        step = f"{progress['step']:,}"
        if report["train_iters"]:
            step += f" of {report['train_iters']:,}"
        if progress["skipped_steps"]:
            step += f" ({progress['skipped_steps']:,} skipped)"
        rows.append(("step", step))
        rows.append(("samples read", f"{progress['samples_consumed']:,}, at {progress['global_batch']:,} per step"))
    if report["saved_steps"]:
        rows.append(("saved steps", ", ".join(map(str, report["saved_steps"]))))
    rows.append(("parameters", f"{report['parameters']:,}"))
    for key in _SHOWN_KEYS:
        rows.append((key, report["model"][key]))
    rows.append(("optimizer state", ", ".join(report["optimizer_states"]) or "none"))

    tokenizer = report["tokenizer"]
    if tokenizer:
        rows.append(("tokenizer", f"{tokenizer['vocab_size']:,} ids, end of document {tokenizer['eod_id']}"))
    else:
        rows.append(("tokenizer", "none"))
    if report["files"]:
        rows.append(("size", f"{report['files']['bytes'] / 1e6:,.1f} MB"))
    return rows
