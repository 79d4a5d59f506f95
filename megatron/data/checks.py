"""What can be said about the data before the first step.

What can be said about pairs, rewards and precomputed log-probabilities before the first step.

Keeps the documents that a run trains on out of its validation and its test.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np

from megatron.config.schema.data import DataConfig
from megatron.data.description import labels_prefix, read_description
from megatron.data.index_cache import IndexCache
from megatron.data.indexed import IndexedDataset, dataset_exists
from megatron.data.order import OrderRules
from megatron.data.position import DataPosition
from megatron.data.samples import out_of_vocabulary_error, pair_spans
from megatron.data.sources import (
    ANY_LENGTH,
    IGNORED_LABEL,
    Source,
    SplitSources,
    iter_blocks,
    iter_windows,
    last_tokens,
)
from megatron.messages import UserError, notice

MANY_EPOCHS = 4
LISTED_SOURCES = 10
SEPARATOR_PROBES = 16
COMPARED_LABELS = 1 << 26
_LABEL_REMEDY = "Use the label dataset that `deepy preprocess` wrote together with these tokens."
_SPLIT_TITLES = {"valid": "validation", "test": "test"}


def check_datasets(sources: list[Source], vocab_size: int, eod_id: int, cache: IndexCache) -> None:
    """Check each dataset once, however many splits read it."""
    distinct = {(source.tokens.prefix, source.label_survey): source for source in sources}.values()
    for source in distinct:
        _, smallest, largest = source.token_survey
        if smallest < 0 or largest >= vocab_size:
            raise out_of_vocabulary_error(source.name, smallest if smallest < 0 else largest, vocab_size)
        if source.labels is not None and source.label_survey:
            check_labels_line_up(source.tokens, source.labels)
            if source.label_survey.largest >= vocab_size:
                raise out_of_vocabulary_error(source.labels.prefix, source.label_survey.largest, vocab_size)
            # Pairs compare responses, and teach no way to end one.
            if not source.examples and not any(one.rejected for one in sources):
                _check_learns_to_stop(source.labels, eod_id)
        else:
            _check_needs_no_labels(source, cache)
    # Fine-tuning examples end as their template says.
    bare = [source.name for source in distinct if source.labels is None and not _has_separators(source, eod_id)]
    if bare:
        more = f" and {len(bare) - 1} more datasets" if len(bare) > 1 else ""
        notice(
            f"the documents of {bare[0]}{more} have no separators: they do not end in the end-of-document token "
            f"({eod_id}). Preprocess with --append-eod, and with the tokenizer of this config."
        )


def _check_needs_no_labels(source: Source, cache: IndexCache) -> None:
    description = read_description(source.tokens.prefix, cache)
    beside = labels_prefix(source.tokens.prefix)
    labels = IndexedDataset(beside) if dataset_exists(beside) else None
    belong = labels is not None and np.array_equal(labels.sizes, source.tokens.sizes)
    if description is not None:
        needed = description.needs_labels
    else:
        needed = (
            labels is not None and belong and any((window == IGNORED_LABEL).any() for window in iter_windows(labels))
        )
    if not needed:
        return
    problem = f"{source.name} holds fine-tuning examples, and without their labels the prompts are trained on too."
    if belong:
        where = f"Set label_data_path (with lists, train_label_data_paths and so on) to {beside}."
    else:
        where = f"Put its labels beside it as {beside}.bin and .idx, or name them in label_data_path."
    remedy = f"{where}\nTo count every token, set that key to {source.name} itself."
    if source.version > 1:
        raise UserError(f"{problem}\n{remedy}")
    notice(f"warning: {problem} This run goes on as it began. For a new one:\n{remedy}")


def _check_learns_to_stop(labels: IndexedDataset, eod_id: int) -> None:
    """For datasets that do not describe themselves. Of the others, the run has taken the end token."""
    if not any((window == eod_id).any() for window in iter_windows(labels)):
        notice(
            f"warning: the responses in {labels.prefix} lack the tokenizer's end token ({eod_id}), so the model may "
            "never stop. Name the tokenizer that made them in vocab_file, or preprocess again, with a --max-length "
            "that holds a response."
        )


def check_labels_line_up(tokens: IndexedDataset, labels: IndexedDataset) -> None:
    problem = f"The labels in {labels.prefix} do not line up with {tokens.prefix}"
    if len(labels) != len(tokens):
        raise UserError(f"{problem}: they have {len(labels):,} documents, not {len(tokens):,}.\n{_LABEL_REMEDY}")
    if (unequal := labels.sizes != tokens.sizes).any():
        at = int(unequal.argmax())
        counts = f"{labels.sizes[at]:,} labels for {tokens.sizes[at]:,} tokens"
        raise UserError(f"{problem}: document {at:,} has {counts}.\n{_LABEL_REMEDY}")
    given = equal = 0
    read = iter_blocks if tokens.token_count <= COMPARED_LABELS else iter_windows
    for token_window, label_window in zip(read(tokens), read(labels), strict=True):
        given += int((label_window != IGNORED_LABEL).sum())
        equal += int((label_window == token_window).sum())
    if 2 * equal < given:
        raise UserError(f"{problem}: a label must be its own token's id, not shifted, or -100.\n{_LABEL_REMEDY}")


def _has_separators(source: Source, eod_id: int) -> bool:
    endings = last_tokens(source.tokens, SEPARATOR_PROBES)
    return 2 * int((endings == eod_id).sum()) >= len(endings)


def check_split(
    name: str, members: SplitSources, usable: list[int], config: DataConfig, rules: list[OrderRules]
) -> None:
    """`usable` counts the documents of each source that give samples, and `rules` has an entry for each source.

    Only `data_path` may leave a split without any, and never the training split.
    """
    if name == "train":
        _check_training_size(members, config, rules)
    for source, count, own in zip(members.sources, usable, rules, strict=True):
        if count:
            continue
        problem = _why_empty(source, config, own)
        if name == "train" or not config.data_path:
            raise UserError(f"{source.name} gives no {_SPLIT_TITLES.get(name, 'training')} samples: {problem}")
        notice(f"the {_SPLIT_TITLES[name]} split is empty, so there is no {_SPLIT_TITLES[name]} loss: {problem}")
    if name == "train":
        each = zip(members.sources, usable, rules, members.weights, strict=True)
        whole = [(source, count, own) for source, count, own, weight in each if weight and own.pack_impl != "packed"]
        for examples in (True, False):
            if alike := [entry for entry in whole if entry[0].examples == examples]:
                _report_long_documents([entry[0] for entry in alike], sum(entry[1] for entry in alike), alike[0][2])


def _check_training_size(members: SplitSources, config: DataConfig, rules: list[OrderRules]) -> None:
    drawn = members.drawn
    tokens = sum(source.token_count for source in drawn)
    if all(own.pack_impl == "packed" for own in rules) and 0 < tokens <= rules[0].seq_length:
        raise UserError(
            f"The training data ({drawn[0].name}) has {tokens:,} tokens, "
            f"and one sample needs {rules[0].seq_length + 1:,}.\n"
            f"Add data, lower seq_length{', or give training more of `split`' if config.data_path else ''}."
        )
    for source in drawn:
        if source.labels is not None and source.label_survey and source.label_survey.largest < 0:
            raise UserError(f"The labels in {source.labels.prefix} are all -100: nothing would be learned.")


def _why_empty(source: Source, config: DataConfig, rules: OrderRules) -> str:
    count = len(source.tokens)
    if not source.tokens.token_count:
        return f"{source.name} holds no tokens."
    if source.token_count:
        return f"every document is {_unusable(source, rules)}. Raise seq_length."
    if count == 1:
        return (
            f"{source.name} is one document, and `split` deals out whole documents. Divide the text with "
            "`deepy preprocess --text-split blank-line` (or `line`), or for raw text with the key text_split."
        )
    return f'split "{config.split}" gives it none of the {count:,} documents of {source.name}. Give it a larger share.'


def _unusable(source: Source, rules: OrderRules) -> str:
    capacity = f"{rules.seq_length + 1:,} tokens"
    reasons = [] if rules.allow_chopped else [f"longer than {capacity} (allow_chopped is false)"]
    if source.examples:
        return " or ".join(reasons) or "wholly masked"
    if rules.pack_impl == "unpacked":
        reasons.append(f"wholly masked in its first {capacity}")
    return " or ".join(reasons)


def _report_long_documents(sources: list[Source], usable: int, rules: OrderRules) -> None:
    """The sources are all examples, or none is."""
    total = sum(len(source.documents) for source in sources)
    if left_out := sum(int(np.count_nonzero(source.sizes)) for source in sources) - usable:
        notice(f"{left_out:,} of {total:,} training documents are left out, each being {_unusable(sources[0], rules)}.")
    sizes = [_longer_side(source) for source in sources]
    is_pairs = sources[0].rejected is not None
    spare = 0 if is_pairs and sources[0].examples else 1  # see pair_spans
    long = sum(int(np.count_nonzero(own > rules.seq_length + spare)) for own in sizes)
    if not (long and rules.allow_chopped):
        return
    enough = f"`seq_length: {max(int(own.max(initial=0)) for own in sizes) - spare}` would hold them all"
    if sources[0].examples:
        notice(f"{long:,} of {total:,} training examples are too long, and are cut in the prompt first. {enough}.")
        return
    unread = sum(int(np.maximum(own - (rules.seq_length + 1), 0).sum()) for own in sizes)
    share = unread / sum(int(own.sum(dtype=np.int64)) for own in sizes)
    could_pack = not is_pairs and sources[0].rewards is None
    notice(
        f"{long:,} of {total:,} training documents are longer than a sample and are cut, so {share:.1%} of the tokens "
        f"are never read. {enough}{', and `pack_impl: packed` would read them in pieces' if could_pack else ''}."
    )


def _longer_side(source: Source) -> np.ndarray:
    return source.sizes if source.rejected is None else np.maximum(source.sizes, source.rejected.sizes)


def report_repeats(names: list[str], samples: list[float], epochs: list[float], *, asked_epochs: int) -> None:
    """Say how often the run goes through each training source."""
    ranked = sorted(range(len(names)), key=lambda number: -epochs[number])
    shown = sorted(ranked[:LISTED_SOURCES])
    lines = [f"{names[number]}: {samples[number]:,.0f} samples, {epochs[number]:,.2f} epochs" for number in shown]
    if rest := ranked[LISTED_SOURCES:]:
        lines.append(f"{len(rest):,} more sources: at most {epochs[rest[0]]:,.2f} epochs")
    notice("training reads" + (f" {lines[0]}" if len(lines) == 1 else "".join(f"\n  {line}" for line in lines)))
    many = [number for number in ranked if epochs[number] > max(MANY_EPOCHS, 2 * asked_epochs)]
    if many:
        more = f", and {len(many) - 1:,} more sources over {MANY_EPOCHS} times" if len(many) > 1 else ""
        remedy = "Add data, or lower its weight or train_iters" if len(names) > 1 else "Add data or lower train_iters"
        notice(
            f"{names[many[0]]} will repeat {epochs[many[0]]:,.1f} times{more}, "
            f"so the model may learn it by heart. {remedy}."
        )


def report_unread_ends(names: list[str], epochs: list[float], requested: list[int]) -> None:
    """GPT-NeoX's `unpacked` order shuffles only as many documents as the run needs, which matters in a sorted file."""
    each = zip(epochs, names, requested, strict=True)
    if partly_read := [(share, name) for share, name, count in each if count and 0 < share < 0.99]:
        share, name = min(partly_read)
        notice(
            f"{name} is read in GPT-NeoX's order, so this run sees only the first {share:.1%} of it. "
            "To draw on all of it, give train_epochs in place of train_iters, or write it with `deepy preprocess`."
        )


_REMEDY = "Use the datasets that one `deepy preprocess` wrote together."


def check_preference_source(source: Source, seq_length: int, cache: IndexCache) -> None:
    sides = [source] if source.rejected is None else [source, source.rejected]
    for other in (sides[-1].tokens, source.rewards):
        if other is not None and len(other) != len(source.tokens):
            counts = f"{source.name} has {len(source.tokens):,} documents and {other.prefix} has {len(other):,}"
            raise UserError(f"{counts}, but they are read side by side.\n{_REMEDY}")
    for side in sides:
        if not (answered := side.has_label(ANY_LENGTH, cache)).all():
            first, more = side.documents[int(answered.argmin())], int((~answered).sum()) - 1
            raise UserError(
                f"Document {first:,} of {side.name}{f', like {more:,} more,' * bool(more)} has no response: none of "
                "its tokens has a label.\nTake such records out, and preprocess again."
            )
    if source.reference is not None:
        _check_references(source, sides, seq_length)
    if source.rewards is not None:
        _check_rewards(source.rewards)


def _check_references(source: Source, sides: list[Source], seq_length: int) -> None:
    """Those of a shortened pair must have been computed on it as it is shortened."""
    longest = np.maximum(sides[0].tokens.sizes, sides[1].tokens.sizes)
    shortened = np.flatnonzero(longest > seq_length) if source.examples else np.empty(0, np.int64)
    spans = [pair_spans(source, document, seq_length) for document in shortened.tolist()]
    for number, side in enumerate(sides):
        reference = side.reference
        assert reference is not None
        needed = np.minimum(side.tokens.sizes - 1, seq_length)
        needed[shortened] = [sum(span.length for span in pair[number]) - 1 for pair in spans]
        fits = len(reference) == len(needed) and reference.dtype.kind == "f"
        if not fits or (reference.sizes < needed).any() or (reference.sizes != needed)[shortened].any():
            raise UserError(
                f"{reference.prefix} does not hold a log-probability for each token of {side.tokens.prefix} that "
                f"`seq_length: {seq_length}` keeps.\n"
                "Write it again, with `deepy generate` and `text_gen_type: precompute`."
            )


def _check_rewards(rewards: IndexedDataset) -> None:
    if (rewards.sizes != 1).any() or not np.isfinite(rewards.tokens).all():
        raise UserError(f"{rewards.prefix} must hold one finite number for each document.\n{_REMEDY}")
    if (desirable := int((rewards.tokens > 0).sum())) in (0, len(rewards)):
        kind = "above 0, so all examples are desirable" if desirable else "0 or less, so no example is desirable"
        notice(f"every reward in {rewards.prefix} is {kind}. KTO works best with both kinds.")


PROBES = 256
"""The documents of each held-out dataset that are looked for in other datasets."""
SEARCHED_TOKENS = 1 << 30
# Any corpus repeats some documents by chance, above all short ones.
_MOST_SHARED = 0.2
_FEWEST_SHARED = 5
_SHORTEST_PROBE = 8
_SIGNED_TOKENS = 8
ALLOW_OVERLAP_HINT = "To measure on training data, set `allow_data_overlap: true`."


def check_held_out(members: Mapping[str, SplitSources], config: DataConfig) -> None:
    """`members` holds the splits that the run reads."""
    training = members["train"].drawn
    held_out = [(name, source) for name in members if name != "train" for source in members[name].drawn]
    trained_ranges: dict[str, list[Source]] = {}
    for source in training:
        trained_ranges.setdefault(source.token_survey.digest, []).append(source)
    for name, source in held_out:
        for trained in trained_ranges.get(source.token_survey.digest, ()):
            if not _intersect(source.documents, trained.documents):
                continue
            problem = f"{source.name} in {_key(name, config)} is the same data as {trained.name}, which is trained on"
            if source.as_gpt_neox and trained.as_gpt_neox:  # its configs often name one dataset for all splits
                notice(f"{problem}, so `{name}/loss` is no loss on held-out data.")
            else:
                raise UserError(f"{problem}.\n{_remedy(name, config)}")
    by_size = sorted((source for source in training if source.version > 1), key=lambda source: source.token_count)
    totals = accumulate(source.token_count for source in by_size)
    searched = [source for source, total in zip(by_size, totals, strict=True) if total <= SEARCHED_TOKENS]
    _search_other_datasets([entry for entry in held_out if not entry[1].as_gpt_neox], searched, config)


def check_not_trained_before(members: Mapping[str, SplitSources], position: DataPosition, config: DataConfig) -> None:
    """A config that goes on from a checkpoint may hold out what that was trained on, by another list or `split`."""
    before = [position.sources[member] for member in position.mixes[-1].members if position.consumed[member]]
    still_read = {source.fingerprint for source in members["train"].drawn}
    gone = [record for record in before if record.content not in still_read]
    for name in members.keys() - {"train"}:
        for source in members[name].drawn:
            for record in gone:
                same_dataset = record.dataset == source.token_survey.digest
                if same_dataset and _intersect(source.documents, range(*record.documents)):
                    raise UserError(
                        f"{_key(name, config)} holds out documents of {source.name} that the checkpoint was trained "
                        f"on.\nDivide the data as that run did. {ALLOW_OVERLAP_HINT}"
                    )


def _intersect(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)


def _key(split: str, config: DataConfig) -> str:
    if config.data_path:
        return "`split`"
    return "`blend_split`" if config.split_proportions(split) else f"`{split}_data_paths`"


def _remedy(split: str, config: DataConfig) -> str:
    if config.split_proportions(split):
        return f"Let each document lie in only one of `train_data_paths`. {ALLOW_OVERLAP_HINT}"
    return (
        f'Name other data there. Or remove `{split}_data_paths`, and hold out a share with `blend_split: "95,5"`. '
        f"{ALLOW_OVERLAP_HINT}"
    )


def _search_other_datasets(held_out: Sequence[tuple[str, Source]], training: list[Source], config: DataConfig) -> None:
    """Finds a held-out file that also went into a training dataset, as by a merge."""
    probes = [_probes(source) for _, source in held_out]
    wanted = {tokens.tobytes(): tokens for documents in probes for tokens in documents}
    if not wanted:
        return
    sizes = np.array([len(tokens) for tokens in wanted.values()])
    signatures = _signatures(np.concatenate(list(wanted.values())), np.cumsum(sizes) - sizes, sizes)
    holders: dict[bytes, list[Source]] = {}
    for source in training:
        for content in set(_candidates(source, sizes, signatures)) & wanted.keys():
            holders.setdefault(content, []).append(source)
    for (name, source), documents in zip(held_out, probes, strict=True):
        shared: Counter[str] = Counter()
        for tokens in documents:
            others = (one for one in holders.get(tokens.tobytes(), ()) if one.token_survey != source.token_survey)
            if (holder := next(others, None)) is not None:
                shared[holder.name] += 1
        # A small share of a small shard is a document or two, which may well be repeated elsewhere by chance.
        fewest = _FEWEST_SHARED if config.split_proportions(name) else min(_FEWEST_SHARED, len(documents))
        if shared.total() > _MOST_SHARED * len(documents) and shared.total() >= fewest:
            raise UserError(
                f"About {shared.total() / len(documents):.0%} of the documents of {source.name} in "
                f"{_key(name, config)} are also in {shared.most_common(1)[0][0]}, which is trained on.\n"
                f"Take them out of the training data. {ALLOW_OVERLAP_HINT}"
            )


def _probes(source: Source) -> list[np.ndarray]:
    """Distinct documents, spread over the source."""
    long_enough = source.documents.start + np.flatnonzero(source.sizes >= _SHORTEST_PROBE)
    chosen = long_enough[:: max(-(-len(long_enough) // PROBES), 1)]
    documents = (source.tokens[document].astype(np.int64) for document in chosen.tolist())
    return list({tokens.tobytes(): tokens for tokens in documents}.values())  # a crawl repeats its error pages


def _candidates(source: Source, sizes: np.ndarray, signatures: np.ndarray) -> Iterator[bytes]:
    """The documents that have the length and the signature of a probe."""
    own_sizes = source.tokens.sizes
    documents = source.documents.start + np.flatnonzero(np.isin(source.sizes, sizes))
    starts = np.cumsum(own_sizes, dtype=np.int64)[documents] - own_sizes[documents]
    alike = np.isin(_signatures(source.tokens.tokens, starts, own_sizes[documents]), signatures)
    return (source.tokens[document].astype(np.int64).tobytes() for document in documents[alike].tolist())


def _signatures(tokens: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A hash of each document's length and of a few tokens spread over it. It may overflow."""
    sizes = sizes.astype(np.int64)
    signatures = sizes
    for number in range(_SIGNED_TOKENS):
        signatures = signatures * 1_000_003 + tokens[starts + sizes * number // _SIGNED_TOKENS]
    return signatures
