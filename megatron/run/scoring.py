"""One rank of `deepy score`."""

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import StoredModel
from megatron.checkpoint.views import AsReference, has_lost_reference, merge_adapters
from megatron.config.custom import allow
from megatron.config.schema.data import TokenizerConfig, tokenizer_config
from megatron.config.schema.objectives import DEFAULT_BETA, objective_spec
from megatron.infer.likelihood import Scorer
from megatron.infer.stages import load_on_devices
from megatron.jobs.loading import explain_out_of_memory
from megatron.jobs.scoring.folder import MANIFEST, ScoreFolder, read_manifest, summarise
from megatron.jobs.scoring.inputs import DatasetSource, InputSource, RawSource, RecordEncoder
from megatron.jobs.scoring.job import PairScorer, ScoringJob
from megatron.jobs.scoring.scan import (
    TrainingRun,
    names_datasets,
    open_datasets,
    open_raw,
    scan_inputs,
    spans_from_flag,
    spans_from_run,
)
from megatron.kernels.device import DTYPES, faster_precision
from megatron.launch import RankInfo
from megatron.launch.rendezvous import claim_device, join_process_group, rendezvous
from megatron.messages import UserError, notice, say
from megatron.parallel.mesh import HostGroup
from megatron.run.text_arguments import example_format, read_options, resolve_cleaner
from megatron.text.examples import ExampleEncoder
from megatron.text.preferences import PairEncoder
from megatron.text.rewards import validate_label_counts
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.build import build_base_tokenizer, extend_tokenizer
from megatron.tokenizer.compatibility import find_vocabulary_mismatch, sample_vocabulary

# A rank that has done its share waits for the slowest. One that dies is noticed at once.
_PATIENCE = timedelta(days=7)
_MEETING_PATIENCE = timedelta(minutes=30)
_LESS_MEMORY = (
    "Lower --batch-size, which keeps what has been scored, "
    "or start afresh with --precision bfloat16 or a lower --max-length."
)
_RAW_FLAGS = (
    "prompt_field",
    "chosen_field",
    "instructions",
    "messages_field",
    "jsonl_keys",
    "text_split",
    "encoding",
    "format",
    "quoting",
    "ftfy",
    "reward_field",
)


def score_as_rank(arguments: argparse.Namespace, info: RankInfo) -> int:
    if info.world_size > 1:
        join_process_group(info, rendezvous(info, _MEETING_PATIENCE), "gloo", _MEETING_PATIENCE)
    group = HostGroup(_PATIENCE)
    output = arguments.output
    with explain_out_of_memory(gpu_hint=_LESS_MEMORY, host_hint=_LESS_MEMORY):
        job = _prepare(arguments, group, claim_device(info))
        job.run(output, group)
    if info.rank == 0:
        say(summarise(ScoreFolder(output), sum(part.bad for part in job.parts)))
    if info.world_size > 1:
        dist.destroy_process_group()
    return 0


def _prepare(arguments: argparse.Namespace, group: HostGroup, device: torch.device) -> ScoringJob:
    stored = open_model(arguments.model)
    if arguments.trust_code:
        allow(stored.config.custom_code)
    run = TrainingRun.from_settings(stored.settings, stored.progress.data_position if stored.progress else None)
    tokenizer = _tokenizer(arguments, stored)
    max_length = _max_length(arguments.max_length, stored.config.max_position_embeddings)
    inputs = _inputs(arguments, tokenizer, run, max_length)
    has_pairs = bool(arguments.chosen_field or (isinstance(inputs[0], DatasetSource) and inputs[0].rejected))
    if not has_pairs and (arguments.reference or stored.config.reward_head):
        subject = "--reference is for" if arguments.reference else f"{stored.source} is a reward model, which scores"
        raise UserError(f"{subject} pairs. Add --chosen-field and --rejected-field, or give their chosen dataset.")
    parts = scan_inputs(inputs, stored.config.vocab_rows, max_length, arguments.skip_bad_records, group)
    if isinstance(inputs[0], RawSource):
        validate_label_counts(sum(map(Counter, group.gather(dict(inputs[0].encode.mark_counts))), Counter()))
    readers = [given.reader for given in inputs if isinstance(given, RawSource)]
    if not arguments.text_split and len(whole := [file for r in readers for file in r.whole_text_files]) == 1:
        notice(f"{whole[0]} is one sample. To divide it, add --text-split line or --text-split blank-line.")
    spans = []
    if arguments.split:
        spans = spans_from_flag(arguments.split, parts, len(inputs))
    elif group.rank == 0:
        files = [file for reader in readers for file in reader.files]
        spans = spans_from_run(run, parts, [given.name for given in inputs], files, tokenizer)
    masked_id = tokenizer.eod_id if tokenizer is not None and run.config.eod_mask_loss else None
    if faster := faster_precision(arguments.precision, device):
        notice(f"{faster.reason} Try --precision {faster.name}, and compare a few losses: some models need fp32.")

    def scorer_of(weights: StoredModel) -> Scorer:
        model = load_on_devices(merge_adapters(weights), device, arguments.devices, DTYPES[arguments.precision])
        return Scorer(model, arguments.pooling, arguments.batch_size, masked_id)

    pairs = None
    if has_pairs:
        reference = _reference(arguments.reference, stored)
        beta_key = objective_spec(stored.settings.get("train_impl")).beta_key
        beta = stored.settings.get(beta_key) if beta_key else None
        pairs = PairScorer(scorer_of(reference) if reference else None, beta or (DEFAULT_BETA if reference else 1.0))
    return ScoringJob(
        stored.source, scorer_of(stored), tokenizer, inputs, parts, group.gather(spans)[0], max_length, pairs
    )


def _reference(name: str | None, stored: StoredModel) -> StoredModel | None:
    """By default that of the model's run, so that the margins are those of training."""
    run = stored.settings
    if name in (None, "none"):
        objective = objective_spec(run.get("train_impl"))
        if name or not objective.uses_reference(run):
            return None
        if has_lost_reference(stored):
            raise UserError(f"{stored.source} does not hold its reference. Add --reference with that model, or none.")
        return AsReference(stored)
    reference = open_model(name)
    own, other = stored.tokenizer(), reference.tokenizer()
    if stored.config.reward_head or reference.config.reward_head:
        raise UserError("--reference is for two language models, and a reward model needs none. Leave it out.")
    if reference.config.vocab_rows < min(own.vocab_size if own else 0, stored.config.vocab_rows) or (
        own and other and find_vocabulary_mismatch(sample_vocabulary(other), own)
    ):
        raise UserError(
            f"--reference {name} has another vocabulary than {stored.source}. Name the model that it began as."
        )
    return reference


def _tokenizer(arguments: argparse.Namespace, stored: StoredModel) -> Tokenizer | None:
    added = {"added_tokens": tuple(arguments.added_tokens)}
    if not (arguments.tokenizer_type or arguments.vocab_file or arguments.merge_file):
        own = stored.tokenizer()
        return own and extend_tokenizer(own, TokenizerConfig.model_validate(added), add_tokens=False)
    named = tokenizer_config(arguments.tokenizer_type, arguments.vocab_file, arguments.merge_file)
    base = build_base_tokenizer(named)
    # With the tokens that `deepy preprocess` adds for the same flags, if the model has been trained with them.
    grown = extend_tokenizer(base, named.model_copy(update=added | {"chat_template": arguments.chat_template}))
    own = stored.tokenizer()
    if own is None or (
        own.vocab_size >= grown.vocab_size and not find_vocabulary_mismatch(sample_vocabulary(grown), own)
    ):
        return grown
    return extend_tokenizer(base, named.model_copy(update=added), add_tokens=False)


def _max_length(asked: int | None, context: int) -> int:
    if asked is not None and asked < 2:
        raise UserError(f"--max-length {asked} leaves no token to predict. Give at least 2.")
    if asked is not None and asked > context:
        notice(f"samples are cut to the model's context of {context:,} tokens, which is less than --max-length.")
    return min(asked or context, context)


def _inputs(
    arguments: argparse.Namespace, tokenizer: Tokenizer | None, run: TrainingRun, max_length: int
) -> Sequence[InputSource]:
    # Unlike in `deepy preprocess`, --max-length also cuts plain documents.
    has_examples = (
        arguments.prompt_field or arguments.instructions or arguments.messages_field or arguments.chosen_field
    )
    form = example_format(arguments if has_examples else argparse.Namespace(**vars(arguments) | {"max_length": None}))
    if names_datasets(arguments.input):
        given = [name for name in _RAW_FLAGS if getattr(arguments, name)]
        if given or arguments.append_eod is not None:
            flag = (given or ["append_eod"])[0].replace("_", "-")
            raise UserError(f"--{flag} is for raw files, and a .bin/.idx dataset is scored as it is. Leave it out.")
        if tokenizer is None:
            notice(f"{arguments.model} has no tokenizer, so the `text` column is empty. --vocab-file names one.")
        return open_datasets(arguments.input, arguments.labels, run)
    if tokenizer is None:
        raise UserError(f"{arguments.model} has no tokenizer, and raw text needs one. Name it with --vocab-file.")
    if arguments.labels:
        raise UserError("--labels is for .bin/.idx inputs. With raw files, use --prompt-field and --response-field.")
    if form is not None and (arguments.jsonl_keys or arguments.append_eod is False):
        raise UserError("--jsonl-keys and --no-append-eod are for plain documents. Leave them out with responses.")
    examples: ExampleEncoder | PairEncoder | None = None
    if form is not None and form.chosen_field:
        if (arguments.output / MANIFEST).exists() and read_manifest(arguments.output).version < 3:
            form = replace(form, max_length=max_length)  # such a folder's fingerprint is of the pairs as they were cut
        examples = PairEncoder(tokenizer, form, resolve_cleaner(arguments))
    elif form is not None:
        examples = ExampleEncoder(tokenizer, form, resolve_cleaner(arguments))
    append_eod = arguments.append_eod is not False
    marks = None if form is None else form.label_filter
    encoder = RecordEncoder(
        tokenizer, examples, arguments.jsonl_keys or "text", append_eod, resolve_cleaner(arguments), marks
    )
    options = read_options(arguments, [encoder.text_field] if form is None else form.fields)
    return open_raw(arguments.input, options, encoder, run)
