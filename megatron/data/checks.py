"""Checks of the data before the first step.

What would fail later, or train on the wrong thing, is an error. What is only unusual gets a notice. The checks cover
each dataset by itself, each split as a whole, preference data, and contamination: held-out documents that the run also
trains on. On a large corpus, they read only a sample.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from megatron.config.schema.data import DataConfig
from megatron.data.description import labels_prefix, read_description
from megatron.data.index_cache import IndexCache
from megatron.data.indexed import IGNORED_LABEL, IndexedDataset, dataset_exists
from megatron.data.order import OrderRules
from megatron.data.position import DataPosition
from megatron.data.samples import out_of_vocabulary_error, pair_spans
from megatron.data.sources import ANY_LENGTH, Source, SplitSources, iter_blocks, iter_windows, last_tokens
from megatron.messages import UserError, notice

MANY_EPOCHS = 4
_MAX_LISTED_SOURCES = 10
_SEPARATOR_PROBES = 16  # the documents whose last token is looked at
_MAX_COMPARED_LABELS = 1 << 26  # a larger label dataset is only sampled

SEARCHED_TOKENS = 1 << 30  # the most training tokens that are searched for held-out documents
_MAX_PROBES = 256  # the documents of each held-out source that are searched for
_MIN_PROBE_TOKENS = 8
_SIGNATURE_TOKENS = 8
# Any corpus repeats some documents by chance, above all short ones. So an error needs this share and number of probes.
_MAX_SHARED_FRACTION = 0.2
_MIN_SHARED_DOCUMENTS = 5

ALLOW_OVERLAP_HINT = "To measure on training data, set `allow_data_overlap: true`."
_LABELS_HINT = "Use the label dataset that `deepy preprocess` wrote together with these tokens."
_PREFERENCES_HINT = "Use the datasets that one `deepy preprocess` wrote together."
_SPLIT_TITLES = {"train": "training", "valid": "validation", "test": "test"}


# Datasets


def check_datasets(sources: list[Source], vocab_size: int, eod_id: int, cache: IndexCache) -> None:
    """Check each dataset's token ids, labels and document separators, once however many splits read it."""
    distinct = {}
    for source in sources:
        distinct[source.tokens.prefix, source.label_scan] = source
    has_pairs = any(source.rejected for source in sources)
    for source in distinct.values():
        if source.token_scan.smallest < 0:
            raise out_of_vocabulary_error(source.name, source.token_scan.smallest, vocab_size)
        if source.token_scan.largest >= vocab_size:
            raise out_of_vocabulary_error(source.name, source.token_scan.largest, vocab_size)
        if source.labels is None or source.label_scan is None:
            _check_needs_no_labels(source, cache)
            continue
        check_labels_line_up(source.tokens, source.labels)
        if source.label_scan.largest >= vocab_size:
            raise out_of_vocabulary_error(source.labels.prefix, source.label_scan.largest, vocab_size)
        # Examples are exempt, because the run takes its end token from their description. So are pairs, which compare
        # responses and do not teach the model to end one.
        if not source.examples and not has_pairs:
            _check_has_end_token(source.labels, eod_id)

    # Labelled data is exempt: fine-tuning examples end as their template says.
    unseparated = []
    for source in distinct.values():
        if source.labels is None and not _has_separators(source, eod_id):
            unseparated.append(source.name)
    if unseparated:
        names = unseparated[0]
        if len(unseparated) > 1:
            names += f" and {len(unseparated) - 1} more datasets"
        notice(
            f"the documents of {names} have no separators: they do not end in the end-of-document token "
            f"({eod_id}). Preprocess with --append-eod, and with the tokenizer of this config."
        )


def check_labels_line_up(tokens: IndexedDataset, labels: IndexedDataset) -> None:
    """Check that the labels have the tokens' lengths, and that at least half of those not masked equal their token."""
    problem = f"The labels in {labels.prefix} do not line up with {tokens.prefix}"
    if len(labels) != len(tokens):
        raise UserError(f"{problem}: they have {len(labels):,} documents, not {len(tokens):,}.\n{_LABELS_HINT}")
    differs = labels.sizes != tokens.sizes
    if differs.any():
        document = int(differs.argmax())
        counts = f"{labels.sizes[document]:,} labels for {tokens.sizes[document]:,} tokens"
        raise UserError(f"{problem}: document {document:,} has {counts}.\n{_LABELS_HINT}")

    num_labelled = 0
    num_equal = 0
    read = iter_blocks if tokens.token_count <= _MAX_COMPARED_LABELS else iter_windows
    for token_block, label_block in zip(read(tokens), read(labels), strict=True):
        num_labelled += int((label_block != IGNORED_LABEL).sum())
        num_equal += int((label_block == token_block).sum())
    if 2 * num_equal < num_labelled:
        raise UserError(f"{problem}: a label must be its own token's id, not shifted, or -100.\n{_LABELS_HINT}")


def _check_needs_no_labels(source: Source, cache: IndexCache) -> None:
    """Refuse fine-tuning examples for which the config names no labels."""
    description = read_description(source.tokens.prefix, cache)
    prefix = labels_prefix(source.tokens.prefix)
    labels = IndexedDataset(prefix) if dataset_exists(prefix) else None
    if labels is not None and not np.array_equal(labels.sizes, source.tokens.sizes):
        labels = None  # they belong to another dataset
    if description is not None:
        needs_labels = description.needs_labels
    else:
        needs_labels = labels is not None and _sample_contains(labels, IGNORED_LABEL)
    if not needs_labels:
        return

    problem = f"{source.name} holds fine-tuning examples, and without their labels the prompts are trained on too."
    if labels is not None:
        hint = f"Set label_data_path (with lists, train_label_data_paths and so on) to {prefix}."
    else:
        hint = f"Put its labels beside it as {prefix}.bin and .idx, or name them in label_data_path."
    hint += f"\nTo count every token, set that key to {source.name} itself."
    if source.version > 1:
        raise UserError(f"{problem}\n{hint}")
    notice(f"warning: {problem} This run goes on as it began. For a new one:\n{hint}")


def _check_has_end_token(labels: IndexedDataset, eod_id: int) -> None:
    if not _sample_contains(labels, eod_id):
        notice(
            f"warning: the responses in {labels.prefix} lack the tokenizer's end token ({eod_id}), so the model may "
            "never stop. Name the tokenizer that made them in vocab_file, or preprocess again, with a --max-length "
            "that holds a response."
        )


def _sample_contains(dataset: IndexedDataset, value: int) -> bool:
    return any((window == value).any() for window in iter_windows(dataset))


def _has_separators(source: Source, eod_id: int) -> bool:
    """Whether at least half of the first few documents end in the end-of-document token."""
    endings = last_tokens(source.tokens, _SEPARATOR_PROBES)
    return 2 * int((endings == eod_id).sum()) >= len(endings)


# Splits


def check_split(
    name: str, split: SplitSources, num_usable: list[int], config: DataConfig, rules: list[OrderRules]
) -> None:
    """Check that every source of a split gives samples, and report the training documents that are dropped or cut.

    `num_usable` counts each source's documents that go into samples, and `rules` has an entry for each source. Only a
    held-out split of `data_path` may be empty.
    """
    if name == "train":
        _check_training_size(split, config, rules)
    title = _SPLIT_TITLES[name]
    for source, count, source_rules in zip(split.sources, num_usable, rules, strict=True):
        if count:
            continue
        problem = _explain_empty(source, config, source_rules)
        if name == "train" or not config.data_path:
            raise UserError(f"{source.name} gives no {title} samples: {problem}")
        notice(f"the {title} split is empty, so there is no {title} loss: {problem}")
    if name == "train":
        _report_lost_tokens(split, num_usable, rules)


def report_repeats(names: list[str], samples: list[float], epochs: list[float], *, asked_epochs: int) -> None:
    """Report how often the run goes through each training source, and warn of many epochs."""
    by_epochs = sorted(range(len(names)), key=lambda source_id: -epochs[source_id])
    lines = []
    for source_id in sorted(by_epochs[:_MAX_LISTED_SOURCES]):
        lines.append(f"{names[source_id]}: {samples[source_id]:,.0f} samples, {epochs[source_id]:,.2f} epochs")
    unlisted = by_epochs[_MAX_LISTED_SOURCES:]
    if unlisted:
        lines.append(f"{len(unlisted):,} more sources: at most {epochs[unlisted[0]]:,.2f} epochs")
    if len(lines) == 1:
        notice(f"training reads {lines[0]}")
    else:
        notice("\n  ".join(["training reads", *lines]))

    repeated = [source_id for source_id in by_epochs if epochs[source_id] > max(MANY_EPOCHS, 2 * asked_epochs)]
    if repeated:
        problem = f"{names[repeated[0]]} will repeat {epochs[repeated[0]]:,.1f} times"
        if len(repeated) > 1:
            problem += f", and {len(repeated) - 1:,} more sources over {MANY_EPOCHS} times"
        hint = "Add data or lower train_iters"
        if len(names) > 1:
            hint = "Add data, or lower its weight or train_iters"
        notice(f"{problem}, so the model may learn it by heart. {hint}.")


def report_unread_ends(names: list[str], epochs: list[float], requested: list[int]) -> None:
    """Warn if GPT-NeoX's `unpacked` order reads only the start of a source, which matters in a sorted file."""
    partly_read = []
    for name, share, count in zip(names, epochs, requested, strict=True):
        if count and 0 < share < 0.99:  # a source with a count of 0 has no initial order
            partly_read.append((share, name))
    if partly_read:
        share, name = min(partly_read)
        notice(
            f"{name} is read in GPT-NeoX's order, so this run sees only the first {share:.1%} of it. "
            "To draw on all of it, give train_epochs in place of train_iters, or write it with `deepy preprocess`."
        )


def _check_training_size(split: SplitSources, config: DataConfig, rules: list[OrderRules]) -> None:
    active = split.active
    num_tokens = sum(source.token_count for source in active)
    seq_length = rules[0].seq_length
    if all(source_rules.pack_impl == "packed" for source_rules in rules) and 0 < num_tokens <= seq_length:
        hint = "Add data, lower seq_length"
        if config.data_path:
            hint += ", or give training more of `split`"
        raise UserError(
            f"The training data ({active[0].name}) has {num_tokens:,} tokens, "
            f"and one sample needs {seq_length + 1:,}.\n{hint}."
        )
    for source in active:
        if source.labels is not None and source.label_scan and source.label_scan.largest < 0:
            raise UserError(f"The labels in {source.labels.prefix} are all -100: nothing would be learned.")


def _explain_empty(source: Source, config: DataConfig, rules: OrderRules) -> str:
    count = len(source.tokens)
    if not source.tokens.token_count:
        return f"{source.name} holds no tokens."
    if source.token_count:
        return f"every document is {_explain_unusable(source, rules)}. Raise seq_length."
    if count == 1:
        return (
            f"{source.name} is one document, and `split` deals out whole documents. Divide the text with "
            "`deepy preprocess --text-split blank-line` (or `line`), or for raw text with the key text_split."
        )
    return f'split "{config.split}" gives it none of the {count:,} documents of {source.name}. Give it a larger share.'


def _explain_unusable(source: Source, rules: OrderRules) -> str:
    """List the reasons for which `usable_documents` can drop one of this source's documents."""
    capacity = f"{rules.seq_length + 1:,} tokens"
    reasons = []
    if not rules.allow_chopped:
        reasons.append(f"longer than {capacity} (allow_chopped is false)")
    if source.examples:
        return " or ".join(reasons) or "wholly masked"
    if rules.pack_impl == "unpacked":
        reasons.append(f"wholly masked in its first {capacity}")
    return " or ".join(reasons)


def _report_lost_tokens(split: SplitSources, num_usable: list[int], rules: list[OrderRules]) -> None:
    """Report the documents that are dropped or truncated. Packed text loses nothing."""
    # Examples and plain documents are truncated differently, so each kind gets a report.
    for examples in (True, False):
        sources = []
        source_rules = []
        total_usable = 0
        for source_id, source in enumerate(split.sources):
            if split.weights[source_id] and rules[source_id].pack_impl != "packed" and source.examples == examples:
                sources.append(source)
                source_rules.append(rules[source_id])
                total_usable += num_usable[source_id]
        if sources:
            _report_dropped(sources, total_usable, source_rules[0])
            _report_truncated(sources, source_rules[0])


def _report_dropped(sources: list[Source], num_usable: int, rules: OrderRules) -> None:
    total = 0
    num_nonempty = 0
    for source in sources:
        total += len(source.documents)
        num_nonempty += int(np.count_nonzero(source.sizes))
    num_dropped = num_nonempty - num_usable
    if num_dropped:
        reason = _explain_unusable(sources[0], rules)
        notice(f"{num_dropped:,} of {total:,} training documents are left out, each being {reason}.")


def _report_truncated(sources: list[Source], rules: OrderRules) -> None:
    """Report the documents that are longer than a sample. Either all sources hold examples, or none does."""
    if not rules.allow_chopped:
        return
    has_pairs = sources[0].rejected is not None
    has_examples = sources[0].examples
    # A row holds one token more than `seq_length`, except that of a pair of examples: see `pair_spans`.
    extra = 0 if has_pairs and has_examples else 1
    total = 0
    num_long = 0
    longest = 0
    num_tokens = 0
    num_unread = 0
    for source in sources:
        sizes = _longer_side_sizes(source)
        long_sizes = sizes[sizes > rules.seq_length + extra]
        total += len(sizes)
        num_long += len(long_sizes)
        longest = max(longest, int(long_sizes.max(initial=0)))
        num_tokens += int(sizes.sum(dtype=np.int64))
        num_unread += int((long_sizes - (rules.seq_length + 1)).sum(dtype=np.int64))
    if not num_long:
        return

    hint = f"`seq_length: {longest - extra}` would hold them all"
    if has_examples:
        notice(f"{num_long:,} of {total:,} training examples are too long, and are cut in the prompt first. {hint}.")
        return
    share = num_unread / num_tokens
    if not has_pairs and sources[0].rewards is None:
        hint += ", and `pack_impl: packed` would read them in pieces"
    notice(
        f"{num_long:,} of {total:,} training documents are longer than a sample and are cut, so {share:.1%} of the "
        f"tokens are never read. {hint}."
    )


def _longer_side_sizes(source: Source) -> np.ndarray:
    if source.rejected is None:
        return source.sizes
    return np.maximum(source.sizes, source.rejected.sizes)


# Preference data


def check_preference_source(source: Source, seq_length: int, cache: IndexCache) -> None:
    """Check that a source's pairs, rewards and precomputed log-probabilities belong together."""
    sides = [source]
    if source.rejected is not None:
        sides.append(source.rejected)
    for other in (sides[-1].tokens, source.rewards):
        if other is not None and len(other) != len(source.tokens):
            counts = f"{source.name} has {len(source.tokens):,} documents and {other.prefix} has {len(other):,}"
            raise UserError(f"{counts}, but they are read side by side.\n{_PREFERENCES_HINT}")
    for side in sides:
        _check_has_responses(side, cache)
    if source.reference is not None:
        _check_reference_log_probs(source, sides, seq_length)
    if source.rewards is not None:
        _check_rewards(source.rewards)


def _check_has_responses(side: Source, cache: IndexCache) -> None:
    has_response = side.has_label(ANY_LENGTH, cache)
    if has_response.all():
        return
    which = f"Document {side.documents[int(has_response.argmin())]:,} of {side.name}"
    num_others = int((~has_response).sum()) - 1
    if num_others:
        which += f", like {num_others:,} more,"
    raise UserError(
        f"{which} has no response: none of its tokens has a label.\nTake such records out, and preprocess again."
    )


def _check_reference_log_probs(source: Source, sides: list[Source], seq_length: int) -> None:
    """Check that every token that training keeps has a log-probability.

    Those of a truncated pair must have been computed on the truncated tokens, so their number must be exact.
    """
    truncated = np.empty(0, np.int64)
    if source.examples:
        truncated = np.flatnonzero(np.maximum(sides[0].tokens.sizes, sides[1].tokens.sizes) > seq_length)
    pairs = [pair_spans(source, document, seq_length) for document in truncated.tolist()]
    for number, side in enumerate(sides):
        reference = side.reference
        assert reference is not None
        needed = np.minimum(side.tokens.sizes - 1, seq_length)  # the first token has none
        for document, pair in zip(truncated, pairs, strict=True):
            needed[document] = sum(span.length for span in pair[number]) - 1
        is_valid = (
            len(reference) == len(needed)
            and reference.dtype.kind == "f"
            and (reference.sizes >= needed).all()
            and (reference.sizes == needed)[truncated].all()
        )
        if not is_valid:
            raise UserError(
                f"{reference.prefix} does not hold a log-probability for each token of {side.tokens.prefix} that "
                f"`seq_length: {seq_length}` keeps.\n"
                "Write it again, with `deepy generate` and `text_gen_type: precompute`."
            )


def _check_rewards(rewards: IndexedDataset) -> None:
    if (rewards.sizes != 1).any() or not np.isfinite(rewards.tokens).all():
        raise UserError(f"{rewards.prefix} must hold one finite number for each document.\n{_PREFERENCES_HINT}")
    num_desirable = int((rewards.tokens > 0).sum())
    if num_desirable == 0:
        kind = "0 or less, so no example is desirable"
    elif num_desirable == len(rewards):
        kind = "above 0, so all examples are desirable"
    else:
        return
    notice(f"every reward in {rewards.prefix} is {kind}. KTO works best with both kinds.")


# Contamination


def check_held_out(splits: Mapping[str, SplitSources], config: DataConfig) -> None:
    """Refuse validation and test data that the run also trains on. `splits` has those that the run reads.

    Overlapping ranges of one dataset are found exactly. Copies in another dataset are found by searching for a sample.
    """
    training = splits["train"].active
    held_out = _held_out_sources(splits)
    _check_ranges_disjoint(held_out, training, config)

    # Search the smallest training sources, as many as fit the budget.
    searched = []
    num_tokens = 0
    for source in sorted(training, key=lambda source: source.token_count):
        if source.version > 1 and num_tokens + source.token_count <= SEARCHED_TOKENS:
            searched.append(source)
            num_tokens += source.token_count
    _search_for_copies([(name, source) for name, source in held_out if not source.as_gpt_neox], searched, config)


def check_not_trained_before(splits: Mapping[str, SplitSources], position: DataPosition, config: DataConfig) -> None:
    """Refuse to hold out documents that the checkpoint was trained on, as a changed list or `split` can."""
    still_trained = {source.fingerprint for source in splits["train"].active}
    dropped = []
    for record_id in position.mixes[-1].members:
        record = position.sources[record_id]
        if position.consumed[record_id] and record.content not in still_trained:
            dropped.append(record)
    for name, source in _held_out_sources(splits):
        for record in dropped:
            is_same_dataset = record.dataset == source.token_scan.digest
            if is_same_dataset and _ranges_overlap(source.documents, range(*record.documents)):
                raise UserError(
                    f"{_config_key(name, config)} holds out documents of {source.name} that the checkpoint was trained "
                    f"on.\nDivide the data as that run did. {ALLOW_OVERLAP_HINT}"
                )


def _check_ranges_disjoint(held_out: Sequence[tuple[str, Source]], training: list[Source], config: DataConfig) -> None:
    """Refuse a held-out source that reads some of the same documents of one dataset as a training source."""
    by_digest: dict[str, list[Source]] = {}
    for source in training:
        by_digest.setdefault(source.token_scan.digest, []).append(source)
    for name, source in held_out:
        for trained in by_digest.get(source.token_scan.digest, ()):
            if not _ranges_overlap(source.documents, trained.documents):
                continue
            key = _config_key(name, config)
            problem = f"{source.name} in {key} is the same data as {trained.name}, which is trained on"
            if not (source.as_gpt_neox and trained.as_gpt_neox):
                raise UserError(f"{problem}.\n{_overlap_hint(name, config)} {ALLOW_OVERLAP_HINT}")
            # GPT-NeoX's configs often name one dataset for all splits, so for its data this is only a notice.
            notice(f"{problem}, so `{name}/loss` is no loss on held-out data.")


def _search_for_copies(held_out: Sequence[tuple[str, Source]], training: list[Source], config: DataConfig) -> None:
    """Detect a held-out file that also went into a training dataset, as by a merge.

    A few held-out documents serve as probes. Training documents are filtered by length and then by a cheap signature,
    and only those that remain are read and compared in full.
    """
    probes = []
    all_probes: dict[bytes, np.ndarray] = {}
    for _, source in held_out:
        source_probes = _choose_probes(source)
        probes.append(source_probes)
        all_probes |= source_probes
    if not all_probes:
        return
    sizes = np.array([len(tokens) for tokens in all_probes.values()])
    signatures = _signatures(np.concatenate(list(all_probes.values())), np.cumsum(sizes) - sizes, sizes)
    found_in: dict[bytes, list[Source]] = {}
    for source in training:
        for content in set(_candidate_documents(source, sizes, signatures)) & all_probes.keys():
            found_in.setdefault(content, []).append(source)

    for (name, source), source_probes in zip(held_out, probes, strict=True):
        shared: Counter[str] = Counter()  # by the training source that has a copy
        for content in source_probes:
            for trained in found_in.get(content, ()):
                if trained.token_scan != source.token_scan:
                    shared[trained.name] += 1
                    break
        num_probes = len(source_probes)
        # A tiny held-out file is refused if all of it is shared. A tiny share of a dataset is not: that is a document
        # or two, which may well be repeated elsewhere by chance.
        min_shared = _MIN_SHARED_DOCUMENTS
        if not config.split_proportions(name):
            min_shared = min(min_shared, num_probes)
        if shared.total() > _MAX_SHARED_FRACTION * num_probes and shared.total() >= min_shared:
            raise UserError(
                f"About {shared.total() / num_probes:.0%} of the documents of {source.name} in "
                f"{_config_key(name, config)} are also in {shared.most_common(1)[0][0]}, which is trained on.\n"
                f"Take them out of the training data. {ALLOW_OVERLAP_HINT}"
            )


def _choose_probes(source: Source) -> dict[bytes, np.ndarray]:
    """Return documents from all over a source, keyed by content, so that a crawl's repeated error page counts once."""
    long_enough = source.documents.start + np.flatnonzero(source.sizes >= _MIN_PROBE_TOKENS)
    stride = max(math.ceil(len(long_enough) / _MAX_PROBES), 1)
    probes = {}
    for document in long_enough[::stride].tolist():
        tokens = source.tokens[document].astype(np.int64)
        probes[tokens.tobytes()] = tokens
    return probes


def _candidate_documents(source: Source, probe_sizes: np.ndarray, probe_signatures: np.ndarray) -> Iterator[bytes]:
    """Yield the content of each document that has the length and the signature of a probe."""
    sizes = source.tokens.sizes
    documents = source.documents.start + np.flatnonzero(np.isin(source.sizes, probe_sizes))
    starts = np.cumsum(sizes, dtype=np.int64)[documents] - sizes[documents]
    matches = np.isin(_signatures(source.tokens.tokens, starts, sizes[documents]), probe_signatures)
    for document in documents[matches].tolist():
        yield source.tokens[document].astype(np.int64).tobytes()


def _signatures(tokens: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return int64 [docs]: a polynomial hash of each document's length and a few tokens. Overflow is harmless."""
    sizes = sizes.astype(np.int64)
    signatures = sizes
    for number in range(_SIGNATURE_TOKENS):
        signatures = signatures * 1_000_003 + tokens[starts + sizes * number // _SIGNATURE_TOKENS]
    return signatures


def _held_out_sources(splits: Mapping[str, SplitSources]) -> list[tuple[str, Source]]:
    held_out = []
    for name, split in splits.items():
        if name == "train":
            continue
        for source in split.active:
            held_out.append((name, source))
    return held_out


def _ranges_overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)


def _config_key(split: str, config: DataConfig) -> str:
    """Return the key that gives a held-out split its data, for messages."""
    if config.data_path:
        return "`split`"
    if config.split_proportions(split):
        return "`blend_split`"
    return f"`{split}_data_paths`"


def _overlap_hint(split: str, config: DataConfig) -> str:
    if config.split_proportions(split):
        return "Let each document lie in only one of `train_data_paths`."
    return f'Name other data there. Or remove `{split}_data_paths`, and hold out a share with `blend_split: "95,5"`.'
