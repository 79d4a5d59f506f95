"""`export`: writes any stored model as a Hugging Face model or a PEFT adapter, with its tokenizer and model card."""

from collections.abc import Sequence
from pathlib import Path

from megatron.checkpoint.huggingface.card import write_card
from megatron.checkpoint.huggingface.peft_writer import export_adapter
from megatron.checkpoint.huggingface.writer import ExportOptions, export_model
from megatron.checkpoint.neox.reader import NeoXCheckpoint
from megatron.checkpoint.opening import open_model
from megatron.checkpoint.reader import DeepyCheckpoint
from megatron.checkpoint.stored import StoredModel
from megatron.checkpoint.views import merge_adapters
from megatron.config.loading import read_settings
from megatron.config.schema.data import TokenizerConfig
from megatron.messages import UserError, notice
from megatron.paths import local_path
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.build import build_tokenizer
from megatron.tokenizer.compatibility import inherit_metadata


def export(
    model: str | Path,
    output: str | Path,
    options: ExportOptions,
    iteration: int | None = None,
    config_files: Sequence[str] = (),
    tokenizer: str | None = None,
) -> str:
    """Export `model` to the folder `output`, and return a summary for the user.

    `config_files` override the configs that a GPT-NeoX checkpoint holds. `tokenizer` names a tokenizer to export in
    place of the model's own.
    """
    stored = open_model(model, iteration, overrides=read_settings(config_files).values)
    if config_files and not isinstance(stored, NeoXCheckpoint):
        notice(f"--config_file is ignored, because {stored.source} holds its whole config")
    folder = local_path(output)
    _validate_not_source(folder, stored)

    if options.adapter:
        summary = export_adapter(stored, _resolve_tokenizer(stored, tokenizer), folder, options)
    else:
        summary = export_model(merge_adapters(stored), _resolve_tokenizer(stored, tokenizer), folder, options)
    write_card(stored, folder, options.adapter)
    _warn_if_origin_unrecorded(stored)
    return f"exported {stored.source} to {folder}: {summary}"


def _validate_not_source(folder: Path, stored: StoredModel) -> None:
    """Refuse to write into the model's own folder, or into the folder of its run."""
    source = Path(stored.source).resolve()
    forbidden = [source]
    if stored.progress:
        forbidden.append(source.parent)
    if folder.resolve() in forbidden:
        raise UserError(f"{folder} is the model that is being read. Choose another --output_dir.")


def _resolve_tokenizer(stored: StoredModel, name: str | None) -> Tokenizer | None:
    if name is not None:
        tokenizer_type = "SPMTokenizer" if name.endswith(".model") else "HFTokenizer"
        named = build_tokenizer(TokenizerConfig.model_validate({"tokenizer_type": tokenizer_type, "vocab_file": name}))
        try:
            return inherit_metadata(named, stored.tokenizer())
        except UserError:  # --tokenizer can also replace a damaged tokenizer
            return named

    tokenizer = stored.tokenizer()
    if tokenizer is None:
        file = stored.settings.get("vocab_file")
        if file:
            cause = f"the tokenizer file {file} was not found"
        else:
            cause = f"{stored.source} comes with no tokenizer"
        notice(f"{cause}, so the export has none and may lack an end-of-text id. Name one with --tokenizer")
    return tokenizer


def _warn_if_origin_unrecorded(stored: StoredModel) -> None:
    """Warn about a fine-tuned checkpoint from before manifests had an `origin` field."""
    if not isinstance(stored, DeepyCheckpoint) or "origin" in stored.manifest.model_fields_set:
        return
    load = stored.settings.get("load")
    if load not in (None, stored.settings.get("save")):
        notice(
            f"{stored.source} is from an earlier Deepy, which kept no generation config. "
            f"If {load} has a generation_config.json, copy it into the export."
        )
