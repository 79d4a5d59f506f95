"""From the name of any model to a folder in Hugging Face's format."""

from collections.abc import Sequence
from pathlib import Path

from megatron.checkpoint import StoredModel, open_model
from megatron.checkpoint.huggingface.card import write_card
from megatron.checkpoint.huggingface.peft_writer import export_adapter
from megatron.checkpoint.huggingface.writer import ExportOptions, export_model
from megatron.checkpoint.neox.reader import NeoXCheckpoint
from megatron.checkpoint.reader import DeepyCheckpoint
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
    """Returns a line that says what was written. `config_files` are laid over a GPT-NeoX checkpoint's own."""
    stored = open_model(model, iteration, overrides=read_settings(config_files).values)
    if config_files and not isinstance(stored, NeoXCheckpoint):
        notice(f"--config_file is ignored, because {stored.source} holds its whole config")
    folder = local_path(output)
    source = Path(stored.source).resolve()
    if folder.resolve() in (source, source.parent if stored.progress else source):
        raise UserError(f"{folder} is the model that is being read. Choose another --output_dir.")
    write, weights = (export_adapter, stored) if options.adapter else (export_model, merge_adapters(stored))
    summary = write(weights, _tokenizer(stored, tokenizer), folder, options)
    write_card(stored, folder, options.adapter)
    _note_forgotten_origin(stored)
    return f"exported {stored.source} to {folder}: {summary}"


def _note_forgotten_origin(stored: StoredModel) -> None:
    if not isinstance(stored, DeepyCheckpoint) or "origin" in stored.manifest.model_fields_set:
        return
    if (load := stored.settings.get("load")) not in (None, stored.settings.get("save")):
        notice(
            f"{stored.source} is from an earlier Deepy, which kept no generation config. "
            f"If {load} has a generation_config.json, copy it into the export."
        )


def _tokenizer(stored: StoredModel, name: str | None) -> Tokenizer | None:
    if name is not None:
        kind = "SPMTokenizer" if name.endswith(".model") else "HFTokenizer"
        named = build_tokenizer(TokenizerConfig.model_validate({"tokenizer_type": kind, "vocab_file": name}))
        try:
            return inherit_metadata(named, stored.tokenizer())
        except UserError:  # the flag also stands in for a damaged tokenizer
            return named
    tokenizer = stored.tokenizer()
    if tokenizer is None:
        file = stored.settings.get("vocab_file")
        lack = f"the tokenizer file {file} was not found" if file else f"{stored.source} comes with no tokenizer"
        notice(f"{lack}, so the export has none and may lack an end-of-text id. Name one with --tokenizer")
    return tokenizer
