"""An export's model card and licence files. One that somebody has written or edited is left as it is."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from megatron.checkpoint.huggingface.config import read_config
from megatron.checkpoint.huggingface.files import ADAPTER_CONFIG, CONFIG
from megatron.checkpoint.huggingface.writer import llama_cpp_advice
from megatron.checkpoint.manifest import Stage
from megatron.checkpoint.opening import origin_of
from megatron.checkpoint.origin import CARD, LICENCE_FILE
from megatron.checkpoint.provenance import CARD_KEY, all_stages, public_name
from megatron.checkpoint.reader import DeepyCheckpoint
from megatron.checkpoint.stored import StoredModel
from megatron.cost.model import total_parameters
from megatron.files import atomic_file, read_json
from megatron.messages import UserError, notice
from megatron.storage.bucket import storage_path
from megatron.storage.cache import fetch_file
from megatron.tracking.metrics_file import FILE_NAME, read_metrics

_SEAL = "<!-- Deepy rewrites this card at the next export, unless it has been edited: {} -->\n"
_SETTINGS = """num_layers hidden_size num_attention_heads seq_length train_impl lora_rank optimizer weight_decay
    lr_decay_style min_lr cooldown_iters mup_base precision seed"""
_SCORE = re.compile(r"eval/.*|(valid|test)/(loss|bits_per_byte|accuracy)")


def write_card(stored: StoredModel, folder: Path, adapter: bool) -> None:
    origin = origin_of(stored)
    for name, text in origin.licence.files.items() if origin else ():
        if LICENCE_FILE.fullmatch(name):  # a checkpoint may come from anyone
            _write(folder / name, text, may_replace=False)
    advice = None if adapter else llama_cpp_advice(*read_config(read_json(folder / CONFIG), CONFIG))
    text = "\n".join([*_head(stored, folder, adapter), *_body(stored, folder.resolve().name, advice), ""])
    path = folder / CARD
    old, mark, seal = path.read_text("utf-8", "replace").rpartition("<!--") if path.is_file() else ("", "", "")
    _write(path, text + _seal(text), may_replace=mark + seal == _seal(old))


def _seal(text: str) -> str:
    return _SEAL.format(hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16])


def _write(path: Path, text: str, may_replace: bool) -> None:
    data = text.encode(errors="replace")
    if may_replace or not path.exists():
        with atomic_file(path) as file:
            file.write(data)
    elif path.is_dir() or path.read_bytes() != data:
        notice(f"{path} is not Deepy's own, so it stays as it is. Check that it is true of this model.")


def _head(stored: StoredModel, folder: Path, adapter: bool) -> list[str]:
    origin = origin_of(stored)
    metadata: dict[str, Any] = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-classification" if stored.config.reward_head else "text-generation",
        "tags": ["deepy"],
    }
    if origin and origin.commit:
        name = origin.name.partition("@")[0]
        # An adapter may belong on a model that was itself trained from the origin.
        if not adapter or read_json(folder / ADAPTER_CONFIG)["base_model_name_or_path"] == name:
            metadata["base_model"] = name
    if origin:
        metadata |= origin.licence.metadata
    if stages := all_stages(stored):  # for a run that starts from this export
        metadata[CARD_KEY] = [stage.model_dump(exclude_none=True) for stage in stages]
    return ["---", yaml.safe_dump(metadata, sort_keys=False).rstrip(), "---", ""]


def _body(stored: StoredModel, title: str, advice: str | None) -> Iterator[str]:
    origin = origin_of(stored)
    settings = stored.settings
    yield f"# {_code(title)}\n"
    size = total_parameters(stored.config.without_adapters())
    yield f"A model of {size:,} parameters, exported by Deepy.\n"
    stages = all_stages(stored)
    if origin:
        yield f"It comes from {_code(public_name(origin))}, whose licence applies to it too.\n"
    if stages and stages[0].start and not (origin and stages[0].start == public_name(origin)):
        yield f"It began from the weights of {_code(stages[0].start)}.\n"
    if advice:
        yield f"{advice}\n"
    if isinstance(stored, DeepyCheckpoint) and (shares := stored.manifest.averaged):
        parts = {"/".join(Path(source).parts[-2:]): f"{share:.3g}" for source, share in shares.items()}
        yield from _table("Averaged checkpoints", ("checkpoint", "share"), parts)
    yield from _stages(stages)
    chosen = {key: _code(json.dumps(settings[key])) for key in _SETTINGS.split() if settings.get(key) is not None}
    yield from _table("Settings", ("key", "value"), chosen)
    yield from _table("Scores", ("metric", "value"), _scores(stored))


def _stages(stages: Sequence[Stage]) -> Iterator[str]:
    for number, stage in enumerate(stages, 1):
        yield "## Training\n" if len(stages) == 1 else f"## Training, stage {number} of {len(stages)}\n"
        yield (
            f"It trained for {stage.steps:,} steps with the objective {_code(stage.objective)}, "
            f"on samples that hold {stage.tokens:,} tokens, with any padding.\n"
        )
        yield from _rows(("dataset", "tokens"), {name: f"{tokens:,}" for name, tokens in stage.data.items()})


def _scores(stored: StoredModel) -> dict[str, str]:
    """What the run recorded at this very step. A log that several runs share does not tell which one this is."""
    run = storage_path(stored.source).parent
    try:
        runs = read_metrics(fetch_file(storage_path(stored.settings.get("log_dir") or run) / FILE_NAME)).runs
        curves = runs[json.loads((run / "run.json").read_bytes())["id"]]
    except (UserError, OSError, ValueError, KeyError, TypeError):
        return {}
    step = stored.progress.step if stored.progress else -1
    values = {name: curve[step] for name, curve in curves.items() if _SCORE.fullmatch(name) and step in curve}
    return {name: f"{value:.4f}" for name, value in values.items() if math.isfinite(value)}


def _table(title: str, header: tuple[str, str], rows: Mapping[str, str]) -> Iterator[str]:
    if rows:
        yield f"## {title}\n"
        yield from _rows(header, rows)


def _rows(header: tuple[str, str], rows: Mapping[str, str]) -> Iterator[str]:
    if rows:
        yield f"| {header[0]} | {header[1]} |\n|---|---|"
        yield from (f"| {_code(name)} | {value} |" for name, value in rows.items())
        yield ""


def _code(text: str) -> str:
    """Users' text, in which Markdown and HTML then mean nothing."""
    return "`" + re.sub(r"[`|\x00-\x1f]", " ", text) + "`"
