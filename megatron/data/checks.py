"""What can be said about the data before the first step."""

import numpy as np

from megatron.config.schema.data import DataConfig
from megatron.data.description import labels_prefix, read_description
from megatron.data.index_cache import IndexCache
from megatron.data.indexed import IndexedDataset, dataset_exists
from megatron.data.members import IGNORED_LABEL, Members, Source
from megatron.data.order import OrderRules
from megatron.data.samples import beyond_vocabulary
from megatron.data.survey import blocks, last_tokens, windows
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
            raise beyond_vocabulary(source.name, smallest if smallest < 0 else largest, vocab_size)
        if source.labels is not None and source.label_survey:
            check_labels_line_up(source.tokens, source.labels)
            if source.label_survey.largest >= vocab_size:
                raise beyond_vocabulary(source.labels.prefix, source.label_survey.largest, vocab_size)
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
        needed = labels is not None and belong and any((window == IGNORED_LABEL).any() for window in windows(labels))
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
    if not any((window == eod_id).any() for window in windows(labels)):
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
    read = blocks if tokens.token_count <= COMPARED_LABELS else windows
    for token_window, label_window in zip(read(tokens), read(labels), strict=True):
        given += int((label_window != IGNORED_LABEL).sum())
        equal += int((label_window == token_window).sum())
    if 2 * equal < given:
        raise UserError(f"{problem}: a label must be its own token's id, not shifted, or -100.\n{_LABEL_REMEDY}")


def _has_separators(source: Source, eod_id: int) -> bool:
    endings = last_tokens(source.tokens, SEPARATOR_PROBES)
    return 2 * int((endings == eod_id).sum()) >= len(endings)


def check_split(name: str, members: Members, usable: list[int], config: DataConfig, rules: list[OrderRules]) -> None:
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


def _check_training_size(members: Members, config: DataConfig, rules: list[OrderRules]) -> None:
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
