"""Which samples go into a filtered dataset."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from megatron.config.paths import expanded
from megatron.datamap.clusters import Layout
from megatron.datamap.samples import Samples
from megatron.messages import UserError, notice, say
from megatron.text.readers import ReadOptions, read_records
from megatron.text.records import Record

_ID = re.compile(r"0|[1-9][0-9]{0,17}")  # no leading zero, or 1,000 would be the ids 1 and 0
_LIST_OF_IDS = re.compile(r"[0-9,\s]+")


@dataclass(frozen=True)
class Conditions:
    min_loss: float | None = None
    max_loss: float | None = None
    keep_clusters: Sequence[str] | None = None
    drop_clusters: Sequence[str] | None = None
    keep_outcomes: Sequence[str] | None = None
    drop_outcomes: Sequence[str] | None = None
    keep_ids: Sequence[str] | None = None
    drop_ids: Sequence[str] | None = None


def choose(conditions: Conditions, samples: Samples, layouts: Sequence[Layout]) -> np.ndarray:
    """For each row of the scores, whether it meets every condition. One without a loss meets none."""
    loss = samples.column("loss")
    chosen = np.ones(len(samples), bool)
    if conditions.min_loss is not None:
        chosen &= loss >= conditions.min_loss
    if conditions.max_loss is not None:
        chosen &= loss <= conditions.max_loss
    finders: dict[str, Callable[[Sequence[str], str], np.ndarray]] = {
        "clusters": partial(_in_clusters, layouts),
        "outcomes": partial(_with_outcomes, samples),
        "ids": partial(_with_ids, samples),
    }
    for kind, find in finders.items():
        if names := getattr(conditions, f"keep_{kind}"):
            chosen &= find(names, "Keeping")
        if names := getattr(conditions, f"drop_{kind}"):
            chosen &= ~find(names, "Dropping")
    if not chosen.any():
        raise UserError(f"No sample meets the conditions. Losses run from {loss.min():.3f} to {loss.max():.3f}.")
    keep = samples.shown.copy()
    keep[samples.shown] = chosen
    return keep


def _words(names: Sequence[str]) -> list[str]:
    return " ".join(names).replace(",", " ").split()


def _in_clusters(layouts: Sequence[Layout], names: Sequence[str], action: str) -> np.ndarray:
    clusters = {cluster.name: cluster for layout in layouts for cluster in layout.clusters}
    members = np.zeros(len(layouts[0].points), bool)
    for name in map(str.upper, _words(names)):
        if name not in clusters:
            known = " and ".join(f"{layout.clusters[0].name} to {layout.clusters[-1].name}" for layout in layouts)
            raise UserError(f"There is no cluster {name}. The map has {known}.")
        say(f"{action} {clusters[name].label(6)} ({len(clusters[name].members):,} samples)")
        members[clusters[name].members] = True
    return members


def _with_outcomes(samples: Samples, names: Sequence[str], action: str) -> np.ndarray:
    if (outcomes := samples.outcomes) is None:
        raise UserError("An outcome comes from comparing two models. Add --baseline with the earlier model's scores.")
    members = np.zeros(len(samples), bool)
    for name in map(str.lower, _words(names)):
        if name not in ("learned", "forgotten", "unchanged"):
            raise UserError(f"There is no outcome {name}. Give learned, forgotten or unchanged.")
        say(f"{action} the {name} ({np.count_nonzero(outcomes == name):,} samples)")
        members |= outcomes == name
    return members


def _with_ids(samples: Samples, names: Sequence[str], action: str) -> np.ndarray:
    """Each name is a list of ids, or a file of them."""
    scored = samples.scores.read(["id", "token_count"]).to_pydict()
    token_counts = dict(zip(scored["id"], scored["token_count"], strict=True))
    ids: list[int] = []
    for name in names:
        if _LIST_OF_IDS.fullmatch(name):
            ids += (_known_id(word, token_counts, UserError) for word in _words([name]))
        elif found := list(_ids_in_file(name, token_counts, samples)):
            ids += found
        else:
            raise UserError(f"{name} holds no ids. Export the selection again, or write one id on each line.")
    members = np.isin(samples.column("id"), ids)
    say(f"{action} {members.sum():,} samples by their ids")
    return members


def _ids_in_file(name: str, token_counts: dict[int, int], samples: Samples) -> Iterator[int]:
    """The page's export in any of its formats, other records with an `id`, or a text file of ids."""
    unchecked = False
    for record in read_records([expanded(name)], ReadOptions(text_split="line", fields=("id",))):
        if list(record.fields) == ["text"]:
            yield from (_known_id(word, token_counts, record.bad) for word in _words([record.text("text")]))
            continue
        if record.key("id") is None:
            raise record.bad("there is no field 'id'. Give an export of the map's page, or a text file of ids.")
        yield (number := _known_id(_number(record, "id"), token_counts, record.bad))
        if record.key("token_count") is None:
            unchecked = True
        elif _number(record, "token_count") != str(token_counts[number]):
            raise record.bad(f"this is not sample {number} of {samples.scores.path}. Export from these scores' map.")
    if unchecked and any(column.field.casefold() == "id" for column in samples.scores.manifest.columns):
        notice(f"the ids in {name} are taken as the map's, which are positions in the input, not its own `id` field.")


def _number(record: Record, field: str) -> str:
    return str(record.value(field)).strip().removesuffix(".0")


def _known_id(word: str, token_counts: dict[int, int], error: Callable[[str], UserError]) -> int:
    if not _ID.fullmatch(word) or int(word) not in token_counts:
        raise error(f"no sample has the id {word[:40]!r}. Ids are positions in the input, up to {max(token_counts)}.")
    return int(word)
