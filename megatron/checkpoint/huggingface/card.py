"""Writes an export's model card (README.md) and licence files.

The card's YAML front matter has the hub's usual keys, the origin's licence, and the training history under
`deepy_stages`, from which a run that starts from the export reads it back. The card ends with a comment that holds a
checksum of the text above it. A later export replaces the card only if that checksum still matches, so a card that
somebody has written or edited is never lost.
"""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from megatron.checkpoint.format import Stage
from megatron.checkpoint.huggingface.config import read_config
from megatron.checkpoint.huggingface.files import ADAPTER_CONFIG, CONFIG
from megatron.checkpoint.huggingface.portability import llama_cpp_advice
from megatron.checkpoint.huggingface.reader import CARD_STAGES_KEY
from megatron.checkpoint.origin import CARD, LICENCE_FILE, Origin
from megatron.checkpoint.provenance import training_stages
from megatron.checkpoint.reader import DeepyCheckpoint
from megatron.checkpoint.stored import StoredModel
from megatron.cost.model import total_parameters
from megatron.files import atomic_file, read_json
from megatron.messages import UserError, notice
from megatron.storage.bucket import storage_path
from megatron.storage.cache import fetch_file
from megatron.tracking.metrics_file import FILE_NAME, read_metrics

_FOOTER = "<!-- Deepy rewrites this card at the next export, unless it has been edited: {} -->\n"
_SHOWN_SETTINGS = (
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "seq_length",
    "train_impl",
    "lora_rank",
    "optimizer",
    "weight_decay",
    "lr_decay_style",
    "min_lr",
    "cooldown_iters",
    "mup_base",
    "precision",
    "seed",
)
_SHOWN_METRIC = re.compile(r"eval/.*|(valid|test)/(loss|bits_per_byte|accuracy)")


def write_card(stored: StoredModel, folder: Path, adapter: bool) -> None:
    """Add the licence files and the model card to an exported model, or to an exported `adapter`."""
    origin = stored.origin
    if origin:
        for name, text in origin.licence.files.items():
            if LICENCE_FILE.fullmatch(name):  # the name comes from a checkpoint, which may come from anyone
                _write_text(folder / name, text, may_replace=False)

    advice = None
    if not adapter:
        advice = llama_cpp_advice(*read_config(read_json(folder / CONFIG), CONFIG))
    stages = training_stages(stored)
    lines = [
        *_front_matter(stored, origin, stages, folder, adapter),
        *_introduction(stored, origin, stages, folder.resolve().name, advice),
        *_averaging_section(stored),
        *_training_sections(stages),
        *_section("Settings", ("key", "value"), _shown_settings(stored.settings)),
        *_section("Scores", ("metric", "value"), _read_scores(stored)),
        "",
    ]
    text = "\n".join(lines)
    _write_text(folder / CARD, text + _footer(text), may_replace=_is_unedited(folder / CARD))


def _footer(text: str) -> str:
    return _FOOTER.format(hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16])


def _is_unedited(card: Path) -> bool:
    if not card.is_file():
        return False
    text, comment_start, comment = card.read_text("utf-8", "replace").rpartition("<!--")
    return comment_start + comment == _footer(text)


def _write_text(path: Path, text: str, may_replace: bool) -> None:
    data = text.encode(errors="replace")
    if may_replace or not path.exists():
        with atomic_file(path) as file:
            file.write(data)
    elif path.is_dir() or path.read_bytes() != data:
        notice(f"{path} is not Deepy's own, so it stays as it is. Check that it is true of this model.")


def _front_matter(
    stored: StoredModel, origin: Origin | None, stages: Sequence[Stage], folder: Path, adapter: bool
) -> list[str]:
    metadata: dict[str, Any] = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-classification" if stored.config.reward_head else "text-generation",
        "tags": ["deepy"],
    }
    if origin and origin.commit:
        hub_id = origin.repository_name
        # An adapter's base may be a model that was itself trained from the origin.
        if not adapter or read_json(folder / ADAPTER_CONFIG)["base_model_name_or_path"] == hub_id:
            metadata["base_model"] = hub_id
    if origin:
        metadata |= origin.licence.metadata
    if stages:
        metadata[CARD_STAGES_KEY] = [stage.model_dump(exclude_none=True) for stage in stages]
    return ["---", yaml.safe_dump(metadata, sort_keys=False).rstrip(), "---", ""]


def _introduction(
    stored: StoredModel, origin: Origin | None, stages: Sequence[Stage], title: str, advice: str | None
) -> list[str]:
    num_parameters = total_parameters(stored.config.without_adapters())
    lines = [f"# {_as_code(title)}\n", f"A model of {num_parameters:,} parameters, exported by Deepy.\n"]
    if origin:
        lines.append(f"It comes from {_as_code(origin.public_name)}, whose licence applies to it too.\n")
    start = stages[0].start if stages else None
    if start and not (origin and start == origin.public_name):
        lines.append(f"It began from the weights of {_as_code(start)}.\n")
    if advice:
        lines.append(f"{advice}\n")
    return lines


def _averaging_section(stored: StoredModel) -> list[str]:
    if not isinstance(stored, DeepyCheckpoint):
        return []
    rows = {}
    for source, weight in stored.manifest.averaged.items():
        run_and_step = "/".join(Path(source).parts[-2:])
        rows[run_and_step] = f"{weight:.3g}"
    return _section("Averaged checkpoints", ("checkpoint", "share"), rows)


def _training_sections(stages: Sequence[Stage]) -> list[str]:
    lines = []
    for number, stage in enumerate(stages, 1):
        if len(stages) == 1:
            lines.append("## Training\n")
        else:
            lines.append(f"## Training, stage {number} of {len(stages)}\n")
        lines.append(
            f"It trained for {stage.steps:,} steps with the objective {_as_code(stage.objective)}, "
            f"on samples that hold {stage.tokens:,} tokens, with any padding.\n"
        )
        lines += _table(("dataset", "tokens"), {name: f"{tokens:,}" for name, tokens in stage.data.items()})
    return lines


def _shown_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    return {key: _as_code(json.dumps(settings[key])) for key in _SHOWN_SETTINGS if settings.get(key) is not None}


def _read_scores(stored: StoredModel) -> dict[str, str]:
    """Return the validation and benchmark scores that the run logged at this checkpoint's step."""
    run = storage_path(stored.source).parent
    try:
        log_dir = storage_path(stored.settings.get("log_dir") or run)
        runs = read_metrics(fetch_file(log_dir / FILE_NAME)).runs
        # Several runs may share one log, so without the run's id there are no scores.
        curves = runs[json.loads((run / "run.json").read_bytes())["id"]]
    except (UserError, OSError, ValueError, KeyError, TypeError):
        return {}
    if stored.progress is None:
        return {}
    step = stored.progress.step
    scores = {}
    for name, curve in curves.items():
        if _SHOWN_METRIC.fullmatch(name) and step in curve and math.isfinite(curve[step]):
            scores[name] = f"{curve[step]:.4f}"
    return scores


def _section(title: str, header: tuple[str, str], rows: Mapping[str, str]) -> list[str]:
    """Return a heading and a table, or nothing if there are no rows."""
    if not rows:
        return []
    return [f"## {title}\n", *_table(header, rows)]


def _table(header: tuple[str, str], rows: Mapping[str, str]) -> list[str]:
    if not rows:
        return []
    lines = [f"| {header[0]} | {header[1]} |", "|---|---|"]
    for name, value in rows.items():
        lines.append(f"| {_as_code(name)} | {value} |")
    return [*lines, ""]


def _as_code(text: str) -> str:
    """Format a user's text as inline code, so that it cannot inject Markdown or HTML."""
    return "`" + re.sub(r"[`|\x00-\x1f]", " ", text) + "`"
