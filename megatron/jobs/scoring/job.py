"""Runs `deepy score` on one rank: opens the model and the input, and scores this rank's share of the missing parts.

Ranks exchange the results of the scan, and wait for each other at the end. In between each works alone, with its own
copy of the model, and writes its own files.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import torch

from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import StoredModel
from megatron.checkpoint.views import AsReference, has_lost_reference, merge_adapters
from megatron.config.custom import allow
from megatron.config.schema.compute import Precision
from megatron.config.schema.data import TokenizerConfig
from megatron.config.schema.objectives import DEFAULT_BETA, objective_spec
from megatron.data.digests import dataset_digest
from megatron.infer.likelihood import Pooling, Scorer, Scores
from megatron.infer.stages import load_on_devices
from megatron.jobs.scoring import folder
from megatron.jobs.scoring.inputs import (
    DatasetSource,
    InputSource,
    Part,
    RawSource,
    RecordEncoder,
    ScoringInput,
    TrainingRun,
    enumerate_parts,
    open_datasets,
    open_raw,
)
from megatron.jobs.scoring.scan import (
    UNUSED,
    PartStats,
    SplitRange,
    fingerprint,
    merge_fields,
    scan_inputs,
    scan_part,
    split_of,
    splits_from_flag,
    splits_from_run,
)
from megatron.kernels.device import DTYPES, faster_precision
from megatron.messages import UserError, notice, say, tell
from megatron.model import LanguageModel
from megatron.objectives.preference import bradley_terry, implicit_rewards
from megatron.parallel.mesh import HostGroup
from megatron.progress import ProgressLine
from megatron.text.examples import ExampleEncoder, ExampleFormat
from megatron.text.preferences import PairEncoder
from megatron.text.readers import ReadOptions
from megatron.text.records import BadRecord, to_json
from megatron.text.rewards import validate_label_counts
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.build import build_base_tokenizer, extend_tokenizer
from megatron.tokenizer.compatibility import find_vocabulary_mismatch, sample_vocabulary

Row = dict[str, Any]


@dataclass(frozen=True)
class RawTextOptions:
    """How raw files are read and tokenised, as by the same flags of `deepy preprocess`."""

    read: ReadOptions
    examples: ExampleFormat | None
    """None for plain documents."""
    text_field: str
    append_eod: bool
    clean: Callable[[str], str]


@dataclass(frozen=True)
class ScoreOptions:
    """The flags of `deepy score`."""

    model: str
    inputs: Sequence[str]
    output: Path
    raw_text: RawTextOptions | None
    """None if the inputs are `.bin/.idx` datasets."""
    labels: Sequence[str] | None
    split: Sequence[str] | None
    reference: str | None
    tokenizer: TokenizerConfig | None
    """None for the model's own."""
    added_tokens: tuple[str, ...]
    chat_template: str | None
    max_length: int | None
    pooling: Pooling
    precision: Precision
    batch_size: int | None
    devices: int
    skip_bad_records: bool
    trust_code: bool


def score(options: ScoreOptions, group: HostGroup, device: torch.device) -> None:
    """Score the inputs into the output folder, and print a summary. All ranks of `group` must call this."""
    job = _prepare_job(options, group, device)
    job.run(options.output, group)
    if group.rank == 0:
        bad_records = sum(part.bad_records for part in job.parts)
        say(folder.summarise(folder.ScoreFolder(options.output), bad_records))


@dataclass(frozen=True)
class PairScorer:
    """Measures how far a model prefers the chosen side of each pair, as training does."""

    reference: Scorer | None
    beta: float

    def score(
        self, scorer: Scorer, samples: Sequence[ScoringInput], on_batch: Callable[[int], None]
    ) -> tuple[Scores, dict[str, Any]]:
        """Return the chosen sides' scores with the pairs' losses in them, and the columns that only pairs have."""
        sides = [side for sample in samples for side in sample.sides]  # chosen, rejected, chosen, ...
        policy = scorer.score(sides, on_batch)
        reference_log_probs = None
        if self.reference:
            reference_log_probs = torch.from_numpy(self.reference.score(sides).sums)
        rewards = implicit_rewards(torch.from_numpy(policy.sums), reference_log_probs, self.beta)
        terms = bradley_terry(rewards[::2], rewards[1::2])

        # A pair has a loss only if both of its sides have a token that counts.
        counted = policy.counted[::2] * (policy.counted[1::2] > 0)
        scores = replace(policy, counted=counted, losses=terms["loss"].numpy(), embeddings=policy.embeddings[::2])
        columns = {name: terms[name].numpy() for name in ("margin", "chosen_reward", "rejected_reward")}
        # Free of the reference and of beta, so that any two models' scores can be compared.
        columns["raw_margin"] = policy.sums[::2] - policy.sums[1::2]
        return scores, columns


class _PartOffsets(NamedTuple):
    """Where a part starts, counted over all inputs."""

    sample_id: int
    record: int
    document: int


@dataclass
class ScoringJob:
    """A loaded model and a scanned input. Everything in it is the same on all ranks."""

    model_name: str
    scorer: Scorer
    tokenizer: Tokenizer | None
    sources: Sequence[InputSource]
    parts: Sequence[PartStats]
    splits: Sequence[SplitRange]
    max_length: int
    pairs: PairScorer | None = None

    def run(self, output: Path, group: HostGroup) -> None:
        """Score the parts that `output` lacks, which the ranks take in turn."""
        missing, manifest = self._open_folder(output, group)
        own_parts = set(missing[group.rank :: group.size])
        total_tokens = sum(self.parts[number].tokens for number in missing)
        # Ranks do not communicate while they work, so the first takes its own pace for everyone's.
        progress_scale = 0.0
        if group.rank == 0:
            progress_scale = total_tokens / max(sum(self.parts[number].tokens for number in own_parts), 1)

        with closing(ProgressLine("Scoring", total_tokens, "tokens")) as progress:

            def on_batch(num_tokens: int) -> None:
                progress.advance(progress_scale * num_tokens)

            if own_parts:  # otherwise the input need not be read again
                for number, (_, part) in enumerate_parts(self.sources):
                    if number in own_parts:
                        folder.write_part(output, number, self._score_part(number, part, manifest, on_batch))
        group.any(True)  # a barrier
        if group.rank == 0 and folder.missing_parts(output, manifest):
            raise UserError(
                f"{output} lacks files that other ranks wrote. --output must be a folder that all hosts share."
            )

    def _open_folder(self, output: Path, group: HostGroup) -> tuple[list[int], folder.Manifest]:
        """Start or resume the folder on the first rank, and return its missing parts and its manifest on all."""
        missing = None
        if group.rank == 0:
            missing = folder.start_or_resume(output, self._build_manifest())
        missing = group.gather(missing)[0]
        stored = None
        if group.rank == 0:
            if len(missing) < len(self.parts):
                num_left = sum(self.parts[number].samples for number in missing)
                tell(f"Resuming {output}: {num_left:,} samples are left")
            # A folder of an earlier format is finished in that format, so that it still reads as one table.
            stored = folder.read_manifest(output).model_dump()
        return missing, folder.Manifest.model_validate(group.gather(stored)[0])

    def _build_manifest(self) -> folder.Manifest:
        model = self.scorer.model
        tokenizer_fingerprint = ""
        if self.tokenizer and isinstance(self.sources[0], DatasetSource):  # it decodes the `text` column
            tokenizer_fingerprint = self.tokenizer.fingerprint()
        fingerprints = {
            "model": _fingerprint_model(model),
            "input": fingerprint([part.record_digest for part in self.parts]),
            "tokens": fingerprint([part.token_digest + part.label_digest for part in self.parts]),
            "rejected_labels": fingerprint([part.rejected_label_digest for part in self.parts]),
            "tokenizer": tokenizer_fingerprint,
        }
        options: dict[str, Any] = {
            "precision": str(next(model.parameters()).dtype).removeprefix("torch."),
            "pooling": self.scorer.pooling,
            "max_length": self.max_length,
            "eod_mask_loss": self.scorer.masked_input_id is not None,
            "split": [list(split_range) for split_range in self.splits],
            "set of file names": fingerprint([name for source in self.sources for name in _file_names(source)]),
        }
        if self.pairs is not None:
            options["reference"] = self.pairs.reference and _fingerprint_model(self.pairs.reference.model)
            options["beta"] = self.pairs.beta
            options["reward_model"] = model.config.reward_head
        return folder.Manifest(
            model=self.model_name,
            inputs=[_describe_source(source) for source in self.sources],
            fingerprints=fingerprints,
            options=options,
            columns=self._plan_columns(),
            part_samples=[part.samples for part in self.parts],
        )

    def _plan_columns(self) -> list[folder.Column]:
        num_records = sum(part.records - part.bad_records for part in self.parts)
        taken = [*folder.OWN_COLUMNS, folder.EMBEDDING]
        if self.pairs:
            taken += folder.PAIR_COLUMNS
        shared = ["source"]
        encoders = [source.encoder for source in self.sources if isinstance(source, RawSource)]
        if all(encoder.examples is None and encoder.text_field == "text" for encoder in encoders):
            shared.append("text")
        return folder.plan_columns(merge_fields(self.parts), num_records, taken, shared)

    @cached_property
    def _offsets(self) -> list[_PartOffsets]:
        offsets = [_PartOffsets(0, 0, 0)]
        for part in self.parts:
            sample_id, record, document = offsets[-1]
            sample_id += part.samples + part.bad_records  # a bad record keeps its id, so that ids stay positions
            offsets.append(_PartOffsets(sample_id, record + part.records, document + part.documents))
        return offsets

    def _score_part(
        self, number: int, part: Part, manifest: folder.Manifest, on_batch: Callable[[int], None]
    ) -> pa.Table:
        rows, samples = self._read_part(number, part, manifest)
        if self.pairs is None:
            scores = self.scorer.score(samples, on_batch)
        else:
            scores, pair_columns = self.pairs.score(self.scorer, samples, on_batch)
            for name, values in pair_columns.items():
                for row, value in zip(rows, values.tolist(), strict=True):
                    row[name] = value
        for row, counted, loss in zip(rows, scores.counted.tolist(), scores.losses.tolist(), strict=True):
            row["counted_tokens"] = counted
            row["loss"] = loss if counted else None
        schema = pa.schema(manifest.own_columns | {column.name: column.type for column in manifest.columns})
        embeddings = pa.FixedSizeListArray.from_arrays(scores.embeddings.ravel(), scores.embeddings.shape[1])
        return pa.Table.from_pylist(rows, schema).append_column(folder.EMBEDDING, embeddings)

    def _read_part(self, number: int, part: Part, manifest: folder.Manifest) -> tuple[list[Row], list[ScoringInput]]:
        """Return the part's truncated samples, each with the columns of its row that do not need the model."""
        scanned = self.parts[number]
        source = self.sources[scanned.source]
        entries = list(part)
        rescanned = PartStats(number, scanned.source)
        scan_part(entries, rescanned, self.max_length)
        if rescanned.record_digest != scanned.record_digest:
            raise UserError(f"{source.name} changed while it was being scored. Score it again into another folder.")

        # A folder of format 2 is finished as it began, with the ends cut off its long pairs.
        truncate_pair_prompt = manifest.has_pairs and manifest.version > 2 and source.holds_examples
        rows = []
        samples = []
        sample_id, first_record, document = self._offsets[number]
        for record, entry in enumerate(entries, first_record):
            if isinstance(entry, BadRecord):
                sample_id += 1
                continue
            for sample in entry:
                split = UNUSED
                if sample.is_document:
                    split = split_of(self.splits, document)
                    document += 1
                truncated = sample.truncate(self.max_length, truncate_pair_prompt)
                samples.append(truncated)
                described = self._describe_sample(truncated, source.name, manifest.columns)
                rows.append({"id": sample_id, "record": record, "split": split, **described})
                sample_id += 1
        return rows, samples

    def _describe_sample(self, sample: ScoringInput, source_name: str, columns: Sequence[folder.Column]) -> Row:
        record = sample.record
        if record is None and self.tokenizer is not None:
            sample = sample.with_decoded_text(self.tokenizer)
        row: Row = {
            "token_count": len(sample.tokens),
            "cut_tokens": sample.truncated_tokens,
            "text": sample.text or "",
            "response_start": sample.response_start,
        }
        if sample.rejected:
            row["rejected_response"] = (sample.rejected.text or "")[sample.rejected.response_start or 0 :]
        if record is None:
            return row | {"source": os.path.basename(source_name), "file": source_name}

        row["file"] = _valid_unicode(record.file)
        row["line"] = record.line
        row["source"] = os.path.basename(row["file"])
        if isinstance(record.fields.get("source"), str):
            row["source"] = _valid_unicode(record.fields["source"])
        for column in columns:
            if column.name not in ("text", "source"):
                row[column.name] = column.stored(record.fields)
        original = to_json(record.fields)
        is_restorable = folder.restore_record(columns, row) == original
        # In a folder of format 1, this name may be that of an input field's column, which must stay.
        row.setdefault("record_json", None if is_restorable else original)
        return row


def _prepare_job(options: ScoreOptions, group: HostGroup, device: torch.device) -> ScoringJob:
    """Open and scan the input, and only then load the weights, so that a mistake shows early."""
    stored = open_model(options.model)
    if options.trust_code:
        allow(stored.config.custom_code)
    run = TrainingRun.from_settings(stored.settings, stored.progress.data_position if stored.progress else None)
    tokenizer = _resolve_tokenizer(options, stored)
    max_length = _resolve_max_length(options.max_length, stored.config.max_position_embeddings)
    sources = _open_sources(options, tokenizer, run, max_length)
    has_pairs = _holds_pairs(sources[0])
    if not has_pairs and (options.reference or stored.config.reward_head):
        subject = "--reference is for" if options.reference else f"{stored.source} is a reward model, which scores"
        raise UserError(f"{subject} pairs. Add --chosen-field and --rejected-field, or give their chosen dataset.")

    parts = scan_inputs(sources, stored.config.vocab_rows, max_length, options.skip_bad_records, group)
    raw_sources = [source for source in sources if isinstance(source, RawSource)]
    if options.raw_text is not None:
        _validate_raw_sources(raw_sources, options.raw_text, group)
    splits = []
    if options.split:
        splits = splits_from_flag(options.split, parts, len(sources))
    elif group.rank == 0:
        files = [file for source in raw_sources for file in source.reader.files]
        splits = splits_from_run(run, parts, [source.name for source in sources], files, tokenizer)

    faster = faster_precision(options.precision, device)
    if faster:
        notice(f"{faster.reason} Try --precision {faster.name}, and compare a few losses: some models need fp32.")
    masked_input_id = None
    if tokenizer is not None and run.config.eod_mask_loss:
        masked_input_id = tokenizer.eod_id

    def load_scorer(weights: StoredModel) -> Scorer:
        model = load_on_devices(merge_adapters(weights), device, options.devices, DTYPES[options.precision])
        return Scorer(model, options.pooling, options.batch_size, masked_input_id)

    pairs = None
    if has_pairs:
        reference = _open_reference(options.reference, stored)
        reference_scorer = load_scorer(reference) if reference else None
        pairs = PairScorer(reference_scorer, _resolve_beta(stored, has_reference=reference is not None))
    scorer = load_scorer(stored)
    splits = [SplitRange(*values) for values in group.gather(splits)[0]]
    return ScoringJob(stored.source, scorer, tokenizer, sources, parts, splits, max_length, pairs)


def _resolve_tokenizer(options: ScoreOptions, stored: StoredModel) -> Tokenizer | None:
    added = {"added_tokens": options.added_tokens}
    if options.tokenizer is None:
        own = stored.tokenizer()
        return own and extend_tokenizer(own, TokenizerConfig.model_validate(added), add_tokens=False)
    base = build_base_tokenizer(options.tokenizer)
    # `deepy preprocess` adds tokens for the same flags. They are used only if the model has been trained with them.
    with_template = options.tokenizer.model_copy(update=added | {"chat_template": options.chat_template})
    extended = extend_tokenizer(base, with_template)
    own = stored.tokenizer()
    if own is None:
        return extended
    if own.vocab_size >= extended.vocab_size and not find_vocabulary_mismatch(sample_vocabulary(extended), own):
        return extended
    return extend_tokenizer(base, options.tokenizer.model_copy(update=added), add_tokens=False)


def _resolve_max_length(requested: int | None, context_length: int) -> int:
    if requested is None:
        return context_length
    if requested < 2:
        raise UserError(f"--max-length {requested} leaves no token to predict. Give at least 2.")
    if requested > context_length:
        notice(f"samples are cut to the model's context of {context_length:,} tokens, which is less than --max-length.")
    return min(requested, context_length)


def _open_sources(
    options: ScoreOptions, tokenizer: Tokenizer | None, run: TrainingRun, max_length: int
) -> Sequence[InputSource]:
    raw_text = options.raw_text
    if raw_text is None:
        if tokenizer is None:
            notice(f"{options.model} has no tokenizer, so the `text` column is empty. --vocab-file names one.")
        return open_datasets(options.inputs, options.labels, run)
    if tokenizer is None:
        raise UserError(f"{options.model} has no tokenizer, and raw text needs one. Name it with --vocab-file.")

    encoder = RecordEncoder(tokenizer, None, raw_text.text_field, raw_text.append_eod, raw_text.clean)
    form = raw_text.examples
    if form is not None:
        encoder.label_filter = form.label_filter
        if form.chosen_field:
            if (options.output / folder.MANIFEST).exists() and folder.read_manifest(options.output).version < 3:
                form = replace(form, max_length=max_length)  # such a folder's fingerprint is of the truncated pairs
            encoder.examples = PairEncoder(tokenizer, form, raw_text.clean)
        else:
            encoder.examples = ExampleEncoder(tokenizer, form, raw_text.clean)
    return open_raw(options.inputs, raw_text.read, encoder, run)


def _holds_pairs(source: InputSource) -> bool:
    if isinstance(source, RawSource):
        return isinstance(source.encoder.examples, PairEncoder)
    return isinstance(source, DatasetSource) and source.rejected is not None


def _validate_raw_sources(sources: Sequence[RawSource], options: RawTextOptions, group: HostGroup) -> None:
    """Run the checks of `deepy preprocess` that need all records to have been read."""
    label_counts: Counter[str] = Counter()
    for rank_counts in group.gather(dict(sources[0].encoder.label_counts)):  # all sources share the encoder
        label_counts += Counter(rank_counts)
    validate_label_counts(label_counts)
    unsplit_files = [file for source in sources for file in source.reader.whole_text_files]
    if not options.read.text_split and len(unsplit_files) == 1:
        notice(f"{unsplit_files[0]} is one sample. To divide it, add --text-split line or --text-split blank-line.")


def _open_reference(name: str | None, stored: StoredModel) -> StoredModel | None:
    """Open `--reference`. The default is the reference of the model's run, which gives the margins of training."""
    if name == "none":
        return None
    if name is None:
        if not objective_spec(stored.settings.get("train_impl")).uses_reference(stored.settings):
            return None
        if has_lost_reference(stored):
            raise UserError(f"{stored.source} does not hold its reference. Add --reference with that model, or none.")
        return AsReference(stored)

    reference = open_model(name)
    tokenizer = stored.tokenizer()
    reference_tokenizer = reference.tokenizer()
    if stored.config.reward_head or reference.config.reward_head:
        raise UserError("--reference is for two language models, and a reward model needs none. Leave it out.")
    if tokenizer is not None:
        lacks_rows = reference.config.vocab_rows < min(tokenizer.vocab_size, stored.config.vocab_rows)
        if lacks_rows or (
            reference_tokenizer and find_vocabulary_mismatch(sample_vocabulary(reference_tokenizer), tokenizer)
        ):
            raise UserError(
                f"--reference {name} has another vocabulary than {stored.source}. Name the model that it began as."
            )
    return reference


def _resolve_beta(stored: StoredModel, has_reference: bool) -> float:
    """Return the beta of the model's run. Without one, it is DPO's default beside a reference, and otherwise 1."""
    beta_key = objective_spec(stored.settings.get("train_impl")).beta_key
    if beta_key and stored.settings.get(beta_key):
        return stored.settings[beta_key]
    return DEFAULT_BETA if has_reference else 1.0


def _describe_source(source: InputSource) -> folder.InputEntry:
    if not isinstance(source, DatasetSource):
        return folder.InputEntry(name=source.name)
    return folder.InputEntry(
        name=source.name,
        tokens=os.path.abspath(source.name),
        labels=None if source.labels is None else os.path.abspath(source.labels.prefix),
        rejected=None if source.rejected is None else _describe_source(source.rejected),
        datasets={kind: os.path.abspath(prefix) for kind, prefix in source.datasets.items()},
        digests={kind: dataset_digest(prefix) for kind, prefix in source.datasets.items()},
    )


def _file_names(source: InputSource) -> list[str]:
    """Return the names that become the `source` column."""
    files = source.reader.files if isinstance(source, RawSource) else [source.name]
    return [ascii(os.path.basename(file)) for file in files]


def _fingerprint_model(model: LanguageModel) -> str:
    """Return a hash of the model's config, and of its weights as they were loaded."""
    digest = hashlib.sha256(model.config.model_dump_json(exclude_defaults=True).encode())
    for _, parameter in sorted(model.canonical_parameters().items()):
        digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _valid_unicode(text: str) -> str:
    """Replace lone surrogates, which Parquet's strings cannot hold."""
    return text.encode(errors="replace").decode()
