"""Export: writes any stored model as a Hugging Face folder.

1. portability.py ranks the architectures that can express the model.
2. The config and tokenizer files (`ExportMetadata`) are written for the best one. They are the origin's files, updated
   for what the run changed.
3. Those files are loaded with `transformers`, as the recipient will load them, and compared with the run. If they
   differ, the next architecture is tried.
4. The weights are converted and streamed into safetensors shards, so memory use does not grow with the model.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.checkpoint.huggingface.config import (
    origin_family,
    read_config,
    read_origin_config,
    revise_config,
    write_config,
)
from megatron.checkpoint.huggingface.families.base import Family
from megatron.checkpoint.huggingface.families.dense import PHI3
from megatron.checkpoint.huggingface.files import (
    CONFIG,
    FILE_LIST_KEY,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    plan_shards,
    staged_output,
    validate_no_foreign_files,
    write_shard,
    write_shard_index,
)
from megatron.checkpoint.huggingface.portability import (
    Fit,
    llama_cpp_advice,
    needs_copy_of_head,
    portable_fits,
    usable_fits,
)
from megatron.checkpoint.huggingface.weights import FittedWeights, Link, TensorMap
from megatron.checkpoint.neox.reader import NeoXCheckpoint
from megatron.checkpoint.origin import Origin, flatten_ids
from megatron.checkpoint.provenance import SPECIAL_TOKEN_KEYS, end_of_reply_ids, generation_config
from megatron.checkpoint.stored import WEIGHTS, StoredModel, View, tensor_specs, unwrap_views
from megatron.config.architecture import architecture_differences
from megatron.config.errors import show
from megatron.config.schema.model import ModelConfig
from megatron.files import read_json
from megatron.kernels.device import DTYPES
from megatron.messages import UserError, notice
from megatron.tokenizer.base import (
    SENTENCEPIECE_FILE,
    HuggingFaceTokenizer,
    Tokenizer,
    added_tokens_decoder,
    write_json,
)
from megatron.tokenizer.compatibility import fits_embedding

# Keys of the origin's config.json that refer to code, files or tensors which an export does not have.
_DROPPED_CONFIG_KEY = re.compile(
    r"_.*|auto_map|custom_pipelines|tokenizer_class|transformers_weights|architectures|quantization_config"
    r"|(.*_)?(mtp|nextn)_.*"
)
_NEW_PAD_TOKEN = "<|padding|>"

# Tokenizers with the same vocabulary tend to disagree on spaces, digits, contractions, accents and unknown characters.
_PROBE_TEXTS = (
    "It is a truth universally acknowledged, that a single man must be in want of a wife.",
    " Two  spaces,\ta tab and a last space ",
    "Lines end.\nThey're blank,\n\n    or DON'T start at 0!\r\n",
    "In 1813, 1234567 copies cost $3.50 (f(x)=a_b+1).",
    "naïve café, cafe\u0301, Größe, привет, 中文 and 😀",
)
_NUM_SAMPLED_TOKENS = 1024
_TOKENS_PER_SAMPLED_TEXT = 16
_MAX_TIE_MISMATCHES = 2


@dataclass(frozen=True)
class ExportOptions:
    family: Family | None = None
    """By default the family of the model's origin, or else the one that fits best."""
    dtype: torch.dtype | None = None
    """By default the precision that the model was trained or stored in."""
    save_tokenizer: bool = True
    pad_token_id: int | None = None
    max_shard_bytes: int = 5 * 10**9
    adapter: bool = False
    """Write the LoRA adapters alone, in PEFT's format, instead of merging them."""
    transformers_only: bool = False
    """Write the model even if llama.cpp would compute it differently."""


def export_model(stored: StoredModel, tokenizer: Tokenizer | None, folder: Path, options: ExportOptions) -> str:
    """Write the model's config, tokenizer and weights to `folder`, and return a summary for the user."""
    if tokenizer is not None and options.save_tokenizer:
        _validate_vocab_size(stored, tokenizer)
    if stored.config.reward_head:
        stored, tokenizer = with_padding_token(stored, tokenizer, options.pad_token_id, options.save_tokenizer)
    metadata = build_metadata(stored, tokenizer, options.pad_token_id)
    fits = usable_fits(stored.config, stored.source, options.family, origin_family(metadata.origin))
    # A model that GPT-NeoX's own script converts is never refused for llama.cpp's sake.
    if not (options.transformers_only or isinstance(unwrap_views(stored), NeoXCheckpoint)):
        fits = portable_fits(fits, stored.source, metadata.origin, stored.settings.get("seq_length"))
    dtype = options.dtype or _default_dtype(stored)
    dtype_name = str(dtype).removeprefix("torch.")
    if not options.save_tokenizer:
        tokenizer = None

    with staged_output(folder) as staging:
        fit = _write_metadata(staging, metadata, fits, tokenizer, dtype_name)
        advice = llama_cpp_advice(fit.family, fit.config)
        if advice:
            notice(advice)

        content = read_json(staging / CONFIG)
        tensor_map = TensorMap(fit.family, fit.config, content)
        _write_weights(staging, folder, stored, fit, tensor_map, dtype, options.max_shard_bytes)

    num_parameters = sum(math.prod(shape) for link in tensor_map.links for shape in link.hf_shapes.values())
    summary = f"{content['architectures'][0]}, {num_parameters:,} parameters in {dtype_name}"
    if fit.additions:
        summary += f", with {' and '.join(dict.fromkeys(fit.additions))}"
    return summary


def checked_cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a tensor for export. Refuse one that is not finite, or that would overflow `dtype`."""
    largest = float(torch.stack(tensor.aminmax()).abs().max())
    if not math.isfinite(largest):
        raise UserError(f"{name} holds NaN or infinity, so the model is of no use. Export an earlier step.")
    if largest > torch.finfo(dtype).max:
        raise UserError(f"{name} holds the value {largest:g}, which {dtype} cannot. Use --precision bf16 or fp32.")
    return tensor.to(dtype)


def _validate_vocab_size(stored: StoredModel, tokenizer: Tokenizer) -> None:
    rows = stored.config.vocab_rows
    # The model's own tokenizer is read only if necessary, since --tokenizer may be replacing a damaged one.
    if tokenizer.vocab_size > rows and not fits_embedding(tokenizer, rows, stored.tokenizer()):
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, and {stored.source} only {rows} embedding rows. "
            "Name the right one with --tokenizer, or add --no_save_tokenizer."
        )


def _write_weights(
    staging: Path,
    folder: Path,
    stored: StoredModel,
    fit: Fit,
    tensor_map: TensorMap,
    dtype: torch.dtype,
    max_shard_bytes: int,
) -> None:
    """Write the shards into `staging`, which must hold the export's other files already. `folder` is its target."""
    links = list(tensor_map.links)
    if needs_copy_of_head(fit.family, fit.config):
        links.append(Link(tensor_map.link_of["embed.weight"].specs, [fit.family.head_weight]))
    shapes: dict[str, tuple[int, ...]] = {}
    dtypes: dict[str, torch.dtype] = {}
    for link in links:
        shapes.update(link.hf_shapes)
        dtypes.update(dict.fromkeys(link.hf_names, _link_dtype(link, dtype)))
    shards = plan_shards(shapes, dtypes, max_shard_bytes)
    if len(shards) > 1:
        write_shard_index(staging, shards, dtypes)

    # All names are known now, so a conflict is reported before the slow part.
    files = sorted([*shards, *(path.name for path in staging.iterdir())])
    validate_no_foreign_files(folder, files)
    tensors = _convert_tensors(FittedWeights(stored, fit), links, dtype)
    for file, shard in shards.items():
        write_shard(staging / file, shard, dtypes, tensors, {FILE_LIST_KEY: json.dumps(files)})


def _default_dtype(stored: StoredModel) -> torch.dtype:
    """Return the run's precision, or else the dtype in which the weights are stored."""
    if stored.settings.get("precision") in DTYPES:
        return DTYPES[stored.settings["precision"]]
    # Check a norm and a matrix, since some models keep their norms in a wider dtype than their matrices.
    prefixes = ("final_norm.", "blocks.0.attention.out.")
    dtypes = {stored.read(name).dtype for name in tensor_specs(stored.config) if name.startswith(prefixes)}
    if len(dtypes) == 1:
        return dtypes.pop()
    return torch.float32


def _link_dtype(link: Link, default: torch.dtype) -> torch.dtype:
    if any(spec.keeps_fp32 for spec in link.specs.values()):
        return torch.float32
    return default


def _convert_tensors(weights: FittedWeights, links: list[Link], default_dtype: torch.dtype) -> Iterator[Tensor]:
    for link in links:
        dtype = _link_dtype(link, default_dtype)
        yield from link.to_hf(
            [checked_cast(name, weights.read(name, spec), dtype) for name, spec in link.specs.items()]
        )


# The config and tokenizer files


@dataclass(frozen=True)
class ExportMetadata:
    """What goes into an export's config and tokenizer files, whichever family is chosen."""

    model: ModelConfig
    origin: Origin | None
    token_ids: Mapping[str, Any]
    """The BOS, EOS and padding ids of config.json."""
    generation: Mapping[str, Any]
    """The content of generation_config.json."""
    tokenizer_changes: Mapping[str, Any]
    """New values for entries of tokenizer_config.json, if it has those entries."""
    requested_pad_token_id: int | None

    def without_origin(self) -> "ExportMetadata":
        """Return a copy that keeps only the token ids of the origin's files."""
        generation = {key: value for key, value in self.generation.items() if key in SPECIAL_TOKEN_KEYS}
        return replace(self, origin=None, generation=generation)

    def write_configs(self, folder: Path, fit: Fit, dtype_name: str) -> None:
        """Write config.json and, except for a reward model, generation_config.json."""
        model = self.model.model_copy(update={"attention_scale": fit.config.attention_scale})
        if self.origin:
            kept = {key: value for key, value in self.origin.config.items() if not _DROPPED_CONFIG_KEY.fullmatch(key)}
            content = revise_config(kept, fit.family, model, self.origin.name)
        else:
            content = write_config(fit.family, model)
        # Without a version, transformers mistakes a large Mistral tokenizer for a faulty one, and advises changing it.
        version_entry = {"transformers_version": version("transformers")}
        dtype_entries = {"dtype": dtype_name, "torch_dtype": dtype_name}
        write_json(folder / CONFIG, {**content, **self.token_ids, **dtype_entries, **version_entry})
        if not self.model.reward_head:
            write_json(folder / GENERATION_CONFIG, {**self.generation, **version_entry})

    def write_tokenizer(self, folder: Path, tokenizer: Tokenizer, family: Family | None = None) -> None:
        """Save the tokenizer, and adjust its tokenizer_config.json for this export."""
        tokenizer.save_huggingface(folder)
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        settings = read_json(folder / TOKENIZER_CONFIG)
        settings |= {key: value for key, value in self.tokenizer_changes.items() if key in settings}
        settings.pop("processor_class", None)  # an export has no image processor

        if self.requested_pad_token_id is not None:
            settings["pad_token"] = backend.id_to_token(self.requested_pad_token_id)
        elif self.model.reward_head:
            # The tokenizer must pad with the token that the classifier skips. An ordinary token is not named here,
            # because that would turn it into a special token.
            pad_token_id = self.token_ids["pad_token_id"]
            added = backend.get_added_tokens_decoder()
            if pad_token_id is None:
                settings["pad_token"] = None
            elif pad_token_id in added:
                settings["pad_token"] = added[pad_token_id].content

        if (folder / SENTENCEPIECE_FILE).exists():
            # llama.cpp's converter then reads that file, and looks only here for the tokens that it lacks.
            settings["added_tokens_decoder"] = added_tokens_decoder(backend)
        elif family is PHI3 and isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
            settings["tokenizer_class"] = "GPT2Tokenizer"  # llama.cpp's converter recognises Phi-4's BPE by this name
        write_json(folder / TOKENIZER_CONFIG, settings)


def build_metadata(stored: StoredModel, tokenizer: Tokenizer | None, pad_token_id: int | None) -> ExportMetadata:
    """Collect the metadata for an export of `stored`. `pad_token_id` is the one that the user asked for, if any."""
    origin = stored.origin
    generation = generation_config(stored, tokenizer)
    if origin:
        origin = origin.for_tokenizer(tokenizer)

    token_ids = _config_token_ids(origin, generation)
    if stored.config.reward_head:
        token_ids["pad_token_id"] = _reward_pad_token_id(stored, tokenizer, pad_token_id)
    if pad_token_id is not None:
        vocab_size = tokenizer.vocab_size if tokenizer else stored.config.vocab_rows
        if not 0 <= pad_token_id < vocab_size:
            raise UserError(f"--pad-token-id {pad_token_id} is not a token of the vocabulary.")
        token_ids["pad_token_id"] = pad_token_id
        generation["pad_token_id"] = pad_token_id

    # The length limits follow a change of the context length.
    context_length = stored.config.max_position_embeddings
    origin_length = None
    if origin:
        origin_length = read_origin_config(origin).max_position_embeddings
    if origin_length is not None and generation.get("max_length") == origin_length:
        generation["max_length"] = context_length
    tokenizer_changes = {}
    if origin_length != context_length:
        tokenizer_changes["model_max_length"] = context_length
    return ExportMetadata(stored.config, origin, token_ids, generation, tokenizer_changes, pad_token_id)


def _write_metadata(
    staging: Path, metadata: ExportMetadata, fits: list[Fit], tokenizer: Tokenizer | None, dtype_name: str
) -> Fit:
    """Write all but the weights for each fit in turn, and return the first that `transformers` loads correctly."""
    failures: list[str] = []
    # The origin's own files may have settings that transformers refuses. That must not block the export of trained
    # weights, so all fits are tried again without those settings.
    for attempt, fit in product([metadata, metadata.without_origin()], fits):
        if tokenizer is not None:
            metadata.write_tokenizer(staging, tokenizer, fit.family)
        attempt.write_configs(staging, fit, dtype_name)
        problem = _find_round_trip_problem(staging, fit, tokenizer)
        if problem:
            failures.append(f"as {fit.family.architecture}, {problem}")
            continue
        if attempt is not metadata:
            notice(
                f"of its source's config and generation config, the export keeps only token ids, because {failures[0]}"
            )
        elif failures:
            notice(f"the export is a {fit.family.architecture}, because {failures[0]}")
        return fit
    raise UserError(
        f"the export would not behave as the run did: {failures[0]}.\n"
        "Leave out --architecture if you gave it. For the weights without the tokenizer, add --no_save_tokenizer."
    )


def _config_token_ids(origin: Origin | None, generation: Mapping[str, Any]) -> dict[str, Any]:
    """Return the special token ids for config.json: the origin's, with any stop token that training has added."""
    token_ids = {key: generation.get(key) for key in SPECIAL_TOKEN_KEYS}
    token_ids["pad_token_id"] = None
    known_stop_ids: set[int] = set()
    if origin:
        token_ids |= {key: origin.config[key] for key in SPECIAL_TOKEN_KEYS if key in origin.config}
        known_stop_ids.update(flatten_ids(origin.generation.get("eos_token_id")))
    stop_ids = list(flatten_ids(token_ids["eos_token_id"]))
    known_stop_ids.update(stop_ids)

    new_stop_ids = [i for i in flatten_ids(generation.get("eos_token_id")) if i not in known_stop_ids]
    if new_stop_ids:
        stop_ids = new_stop_ids + stop_ids
        token_ids["eos_token_id"] = stop_ids if len(stop_ids) > 1 else stop_ids[0]
    return token_ids


# A reward model's padding token
#
# `transformers` reads the reward at the last token that is not padding, and TRL pads with the EOS token if the
# tokenizer names no other. The padding token is therefore part of the function that the exported classifier computes.


def with_padding_token(
    stored: StoredModel, tokenizer: Tokenizer | None, requested: int | None, may_add: bool
) -> tuple[StoredModel, Tokenizer | None]:
    """Return the reward model with `reward_pad_token_id` decided, and its tokenizer.

    If no existing token is safe and `may_add` is set, the tokenizer gets a new one, and the embedding a row for it.
    """
    pad_token_id = _reward_pad_token_id(stored, tokenizer, requested)
    if pad_token_id is None and may_add and isinstance(tokenizer, HuggingFaceTokenizer):
        tokenizer = tokenizer.with_padding_token(_NEW_PAD_TOKEN)
        pad_token_id = tokenizer.backend.get_vocab()[_NEW_PAD_TOKEN]
    rows = stored.config.vocab_rows
    if tokenizer and pad_token_id is not None and pad_token_id >= rows:
        rows = math.ceil(tokenizer.vocab_size / 8) * 8
    config = stored.config.model_copy(update={"reward_pad_token_id": pad_token_id, "padded_vocab_size": rows})
    return _WithZeroEmbeddingRows(stored, config), tokenizer


def base_keeps_rewards(stored: StoredModel, tokenizer: Tokenizer | None, origin: Origin) -> bool:
    """Return whether an adapter on `origin` would read rewards at the same token as the run.

    PEFT takes the padding token from the base model's config.
    """
    pad_token_id = stored.config.reward_pad_token_id
    if pad_token_id is None:
        return origin.config.get("pad_token_id") not in _stop_token_ids(stored, tokenizer)
    return read_origin_config(origin).reward_pad_token_id == pad_token_id


class _WithZeroEmbeddingRows(View):
    """Pads the embedding with zero rows, up to the vocabulary size of `config`."""

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        tensor = self.stored.read(name, kind)
        num_new_rows = self.config.vocab_rows - self.stored.config.vocab_rows
        if name == "embed.weight" and num_new_rows:
            return F.pad(tensor, (0, 0, 0, num_new_rows))
        return tensor


def _reward_pad_token_id(stored: StoredModel, tokenizer: Tokenizer | None, requested: int | None) -> int | None:
    """Return a padding token with which `transformers` gives the model's own rewards, or None if there is none."""
    current = stored.config.reward_pad_token_id
    stop_ids = _stop_token_ids(stored, tokenizer)
    if requested in (None, current):
        if current is not None:
            return current
        return _find_spare_pad_token(tokenizer, stop_ids)
    if requested in stop_ids:
        raise UserError(
            f"--pad-token-id {requested} ends a text, and {stored.source} reads its reward at that token. "
            "`transformers` would take it for padding, and read the one before.\n"
            "Leave the flag out, and the export gets a safe one."
        )
    if current in stop_ids:
        raise UserError(
            f"{stored.source} reads its reward before the end token {current}, which is its padding. With "
            f"--pad-token-id {requested}, `transformers` would read it at the end token.\n"
            "Leave the flag out to keep the rewards."
        )
    return requested


def _stop_token_ids(stored: StoredModel, tokenizer: Tokenizer | None) -> set[int]:
    if tokenizer is None:
        return set(flatten_ids(generation_config(stored, None).get("eos_token_id")))
    return {tokenizer.eod_id, *end_of_reply_ids(tokenizer)}


def _find_spare_pad_token(tokenizer: Tokenizer | None, stop_ids: set[int]) -> int | None:
    """Return a padding token of the tokenizer's that is neither a stop token nor BOS.

    BOS is ruled out because `transformers` does not train the padding token's embedding.
    """
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return None
    candidates = [tokenizer.special_tokens.get("pad_token")]
    for added in tokenizer.backend.get_added_tokens_decoder().values():
        if added.special and "pad" in added.content.lower():
            candidates.append(added.content)
    for token in candidates:
        if token and token != tokenizer.special_tokens.get("bos_token"):
            token_id = tokenizer.backend.token_to_id(token)
            if token_id not in stop_ids:
                return token_id
    return None


# The round trip through transformers


def _find_round_trip_problem(folder: Path, fit: Fit, tokenizer: Tokenizer | None) -> str | None:
    """Load the folder's config and tokenizer with `transformers`, and describe the first difference from the run.

    Return None if there is no difference. The weights need not be there yet.
    """
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig

    try:
        hf_config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if (folder / GENERATION_CONFIG).exists():
            GenerationConfig.from_pretrained(folder)
        hf_tokenizer = None
        if tokenizer:
            hf_tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

        _, config = read_config(hf_config.to_dict(), CONFIG)
        if (
            architecture_differences(config, fit.config)
            or config.max_position_embeddings != fit.config.max_position_embeddings
        ):
            return "transformers reads its config.json as another model"
        if fit.config.reward_head and type(hf_config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            return "transformers has no sequence classifier of this family"
        if tokenizer:
            return _find_tokenizer_problem(hf_tokenizer, tokenizer)
        return None
    except Exception as error:  # the library's checks raise many kinds
        return f"transformers cannot load it: {' '.join(str(error).split())[:300]}"


def _find_tokenizer_problem(hf_tokenizer: Any, tokenizer: Tokenizer) -> str | None:
    def encodes_differently(text: str) -> bool:
        return hf_tokenizer.encode(text, verbose=False) != tokenizer.encode(text)

    added = []
    promoted: set[str] = set()
    chat_template = None
    if isinstance(tokenizer, HuggingFaceTokenizer):
        added = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()]
        # An ordinary token that is given a role, as by --pad-token-id, becomes special. The user asked for that.
        promoted = set(hf_tokenizer.all_special_tokens).difference(added)
        chat_template = tokenizer.chat_template
    subject = f"transformers loads its tokenizer as {type(hf_tokenizer).__name__}, which"

    texts = [*_PROBE_TEXTS, *_sample_vocabulary_texts(tokenizer), *(f"a{token} b {token}" for token in added)]
    mismatched = []
    for text in texts:
        if not any(token in text for token in promoted) and encodes_differently(text):
            mismatched.append(text)
    if mismatched:
        # A converted unigram model may break a tie between two segmentations of an odd word the other way.
        is_converted = not isinstance(tokenizer, HuggingFaceTokenizer)
        may_be_ties = is_converted and mismatched[0] not in _PROBE_TEXTS and len(mismatched) <= _MAX_TIE_MISMATCHES
        if not may_be_ties:
            return f"{subject} gives other ids than the run's for {show(mismatched[0])}"

    ids = tokenizer.encode(_PROBE_TEXTS[0])
    if hf_tokenizer.decode(ids, clean_up_tokenization_spaces=False) != tokenizer.decode(ids):
        return f"{subject} turns ids into other text than the run's"
    if hf_tokenizer.eos_token_id != tokenizer.eod_id or len(hf_tokenizer) > tokenizer.vocab_size:
        return f"{subject} has other special tokens than the run's"
    # Compared by lines, because transformers normalises line endings, as Jinja does.
    if chat_template and hf_tokenizer.get_chat_template().splitlines() != chat_template.splitlines():
        return f"{subject} has another chat template than the run's"

    for token in sorted(promoted):
        if encodes_differently(f"a{token}{token} {token}s"):
            notice(
                f"{show(token)} is a special token in the export only, so text that contains it gets other ids there"
            )
    return None


def _sample_vocabulary_texts(tokenizer: Tokenizer) -> list[str]:
    """Return texts in the tokenizer's own languages, made of evenly spaced tokens that encoding can produce."""
    stride = max(tokenizer.vocab_size // _NUM_SAMPLED_TOKENS, 1)
    ids = [i for i in range(0, tokenizer.vocab_size, stride) if i in tokenizer.encode(tokenizer.decode([i]))]
    texts = []
    for start in range(0, len(ids), _TOKENS_PER_SAMPLED_TEXT):
        texts.append(tokenizer.decode(ids[start : start + _TOKENS_PER_SAMPLED_TEXT]))
    return texts
