"""Keeps the documents that a run trains on out of its validation and its test."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np

from megatron.config.schema.data import DataConfig
from megatron.data.members import Members, Source
from megatron.data.position import DataPosition
from megatron.messages import UserError, notice

PROBES = 256
"""The documents of each held-out dataset that are looked for in other datasets."""
SEARCHED_TOKENS = 1 << 30
# Any corpus repeats some documents by chance, above all short ones.
_MOST_SHARED = 0.2
_FEWEST_SHARED = 5
_SHORTEST_PROBE = 8
_SIGNED_TOKENS = 8
TO_ALLOW = "To measure on training data, set `allow_data_overlap: true`."


def check_held_out(members: Mapping[str, Members], config: DataConfig) -> None:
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


def check_not_trained_before(members: Mapping[str, Members], position: DataPosition, config: DataConfig) -> None:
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
                        f"on.\nDivide the data as that run did. {TO_ALLOW}"
                    )


def _intersect(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)


def _key(split: str, config: DataConfig) -> str:
    if config.data_path:
        return "`split`"
    return "`blend_split`" if config.split_proportions(split) else f"`{split}_data_paths`"


def _remedy(split: str, config: DataConfig) -> str:
    if config.split_proportions(split):
        return f"Let each document lie in only one of `train_data_paths`. {TO_ALLOW}"
    return (
        f'Name other data there. Or remove `{split}_data_paths`, and hold out a share with `blend_split: "95,5"`. '
        f"{TO_ALLOW}"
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
                f"Take them out of the training data. {TO_ALLOW}"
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
