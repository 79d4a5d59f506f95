"""Selects the samples for a filtered dataset, by loss, cluster, outcome, disagreement or id.

An id is of one of two kinds. A `position` is a sample's place in the input, which is what the map and the report call
its id. An `own` id is the `id` field of the input's records. Unless `--id-kind` says which is meant, that is inferred
from the other fields in a file of ids, or else from the values.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatron.datamap.layouts import MapLayout
from megatron.datamap.samples import MapSamples
from megatron.jobs.scoring.folder import ScoreFolder
from megatron.messages import UserError, say
from megatron.paths import expand_path
from megatron.text.examples import ExampleFormat
from megatron.text.readers import ReadOptions, read_records
from megatron.text.records import Record, fold_case

_LIST_OF_NUMBERS = re.compile(r"[0-9,\s]+")
# A file of ids that has one of these fields, where the input does not, was exported from the scores or the page.
_SCORE_COLUMNS = {"input_id", "token_count", "counted_tokens", "loss", "loss_percentile", "loss_change", "margin"}


@dataclass(frozen=True)
class FilterConditions:
    """The conditions of `deepy map --filtered`, named after its flags. A sample must meet all of them."""

    min_loss: float | None = None
    max_loss: float | None = None
    keep_clusters: Sequence[str] | None = None
    drop_clusters: Sequence[str] | None = None
    keep_outcomes: Sequence[str] | None = None
    drop_outcomes: Sequence[str] | None = None
    keep_disagreements: bool | None = None
    drop_disagreements: bool | None = None
    keep_ids: Sequence[str] | None = None
    drop_ids: Sequence[str] | None = None
    id_kind: str | None = None
    """`own` or `position`. None infers it."""


def select_samples(conditions: FilterConditions, samples: MapSamples, layouts: Sequence[MapLayout]) -> np.ndarray:
    """Return bool [rows of the scores]: whether each row meets every condition.

    A sample that is not on the map is in no cluster and has no outcome, so a condition that drops those leaves it in.
    """
    scores = samples.scores
    table = scores.read(["token_count", "loss"])
    selected = (table["token_count"].to_numpy() > 0) | _is_labelled_bad(scores)
    loss = table["loss"].to_numpy()
    if conditions.min_loss is not None:
        selected &= loss >= conditions.min_loss
    if conditions.max_loss is not None:
        selected &= loss <= conditions.max_loss

    if conditions.keep_clusters:
        selected &= _match_clusters(samples, layouts, conditions.keep_clusters, "Keeping")
    if conditions.drop_clusters:
        selected &= ~_match_clusters(samples, layouts, conditions.drop_clusters, "Dropping")
    if conditions.keep_outcomes:
        selected &= _match_outcomes(samples, conditions.keep_outcomes, "Keeping")
    if conditions.drop_outcomes:
        selected &= ~_match_outcomes(samples, conditions.drop_outcomes, "Dropping")
    if conditions.keep_disagreements:
        selected &= _match_disagreements(samples, "Keeping")
    if conditions.drop_disagreements:
        selected &= ~_match_disagreements(samples, "Dropping")
    if conditions.keep_ids:
        selected &= _match_ids(scores, conditions.id_kind, conditions.keep_ids, "Keeping")
    if conditions.drop_ids:
        selected &= ~_match_ids(scores, conditions.id_kind, conditions.drop_ids, "Dropping")

    if not selected.any():
        loss = samples.column("loss")
        raise UserError(f"No sample meets the conditions. Losses run from {loss.min():.3f} to {loss.max():.3f}.")
    return selected


def _is_labelled_bad(scores: ScoreFolder) -> np.ndarray:
    """Find the rows whose label marks their response as bad. They have no scored tokens, but KTO learns from them."""
    is_bad = np.zeros(scores.samples, bool)
    label_filter = ExampleFormat().label_filter
    for column in scores.manifest.columns:
        if fold_case(column.field) in label_filter.fields:
            values = map(column.restored, scores.read([column.name])[column.name].to_pylist())
            is_bad |= [label_filter.is_bad(Record({column.field: value}, "", 0)) for value in values]
    return is_bad


# Each `_match_` function prints what it found, after the verb in `action`, and returns bool [rows of the scores].


def _match_clusters(samples: MapSamples, layouts: Sequence[MapLayout], names: Sequence[str], action: str) -> np.ndarray:
    clusters = {}
    for layout in layouts:
        for cluster in layout.clusters:
            clusters[cluster.name] = cluster
    matches = np.zeros(len(samples), bool)
    for name in map(str.upper, _split_words(names)):
        if name not in clusters:
            known = " and ".join(f"{layout.clusters[0].name} to {layout.clusters[-1].name}" for layout in layouts)
            raise UserError(f"There is no cluster {name}. The map has {known}.")
        cluster = clusters[name]
        say(f"{action} {cluster.label(6)} ({len(cluster.members):,} samples)")
        matches[cluster.members] = True
    return _expand_to_all_rows(samples, matches)


def _match_outcomes(samples: MapSamples, names: Sequence[str], action: str) -> np.ndarray:
    outcomes = samples.outcomes
    if outcomes is None:
        raise UserError("An outcome comes from comparing two models. Add --baseline with the earlier model's scores.")
    matches = np.zeros(len(samples), bool)
    for name in map(str.lower, _split_words(names)):
        if name not in ("learned", "forgotten", "unchanged"):
            raise UserError(f"There is no outcome {name}. Give learned, forgotten or unchanged.")
        say(f"{action} the {name} ({np.count_nonzero(outcomes == name):,} samples)")
        matches |= outcomes == name
    return _expand_to_all_rows(samples, matches)


def _match_disagreements(samples: MapSamples, action: str) -> np.ndarray:
    if not samples.scores.manifest.has_pairs:
        raise UserError(f"{samples.scores.path} holds no pairs, so there are no disagreements. Use --max-loss.")
    say(f"{action} the {samples.disagreements.sum():,} pairs whose chosen side the model does not prefer")
    return _expand_to_all_rows(samples, samples.disagreements)


def _match_ids(scores: ScoreFolder, kind: str | None, names: Sequence[str], action: str) -> np.ndarray:
    """Each name is a list of ids, or a file of them. The typed ids are of one kind, as are those of each file."""
    index = _IdIndex(scores)
    own_ids = index.rows["own"]
    if kind == "own" and not own_ids:
        raise UserError(f"The records of {scores.path} have no `id` of their own. Leave out --id-kind.")
    typed: list[_Id] = []
    files: list[list[_Id]] = []
    for name in names:
        has_own_id = name in own_ids or any(word in own_ids for word in _split_words([name]))
        if _LIST_OF_NUMBERS.fullmatch(name) or (has_own_id and not os.path.exists(name)):
            typed += map(_Id, index.split_ids(name))
        else:
            files.append(_read_id_file(name, index))

    matches = np.zeros(scores.samples, bool)
    for ids in filter(None, [typed, *files]):
        group_kind = kind or index.kind_from_fields(ids[0].record) or index.kind_from_values(ids)
        rows = set()
        for entry in ids:
            rows.update(index.find(entry, group_kind))
        matches[list(rows)] = True
        how = "their records' own `id`" if group_kind == "own" else "their positions"
        say(f"{action} {len(rows):,} samples by {how}")
    return matches


@dataclass(frozen=True)
class _Id:
    text: str
    record: Record | None = None
    """Where it was read. None for the command line."""

    def error(self, problem: str) -> UserError:
        if self.record is None:
            return UserError(problem)
        return self.record.error(problem)


class _IdIndex:
    """Finds the rows of the scores by either kind of id."""

    def __init__(self, scores: ScoreFolder) -> None:
        self._path = scores.path
        self._input_fields = {fold_case(column.field) for column in scores.manifest.columns}
        table = scores.read(["id", "token_count"])
        self._token_counts = table["token_count"].to_pylist()
        self.rows: dict[str, dict[str, list[int]]] = {"position": {}, "own": defaultdict(list)}
        """By the kind of id, and then by the id. Several rows can have one own id."""
        for row, position in enumerate(table["id"].to_pylist()):
            self.rows["position"][str(position)] = [row]
        column = next((column for column in scores.manifest.columns if fold_case(column.field) == "id"), None)
        if column is not None:
            for row, value in enumerate(scores.read([column.name])[column.name].to_pylist()):
                if value is not None:
                    self.rows["own"][_id_text(column.restored(value))].append(row)

    def split_ids(self, text: str) -> list[str]:
        """Split a list at commas and spaces, unless the whole text is an own id, which may contain them."""
        if text.strip() in self.rows["own"]:
            return [text.strip()]
        return _split_words([text])

    def kind_from_fields(self, record: Record | None) -> str | None:
        """Infer the kind of a file's ids from its first record's other fields. Returns None if they do not tell."""
        if not self.rows["own"]:
            return "position"
        if record is None or _is_plain_line(record):
            return None
        fields = set(map(fold_case, record.fields)) - {"id"}
        if (fields - self._input_fields) & _SCORE_COLUMNS:
            return "position"
        if fields & self._input_fields:
            return "own"
        return None

    def kind_from_values(self, ids: Sequence[_Id]) -> str:
        """Infer the kind of ids from their values. Refuse an id that means a different row under each kind."""
        own = self.rows["own"]
        positions = self.rows["position"]
        if not all(entry.text in positions for entry in ids):
            return "own"
        for entry in ids:
            if entry.text in own and own[entry.text] != positions[entry.text]:
                raise entry.error(
                    f"{entry.text} is the `id` field of one record, and the position of another, which is what the map "
                    "and the report call an id.\nSay which you mean: --id-kind own or --id-kind position."
                )
        return "position"

    def find(self, entry: _Id, kind: str) -> list[int]:
        """Return the rows that have an id."""
        rows = self.rows[kind].get(entry.text)
        if not rows:
            quoted = repr(entry.text[:40])
            if kind == "own":
                raise entry.error(f"no record has the `id` {quoted}. For the ids of the map, add --id-kind position.")
            last = next(reversed(self.rows[kind]))
            raise entry.error(f"no sample has the id {quoted}. Ids are positions in the input, up to {last}.")
        # An export from the page has token counts, which reveal one that was made from another map.
        record = entry.record
        if kind == "own" or record is None or record.key("token_count") is None:
            return rows
        if _id_text(record.value("token_count")) != str(self._token_counts[rows[0]]):
            raise record.error(f"this is not sample {entry.text} of {self._path}. Export from these scores' map.")
        return rows


def _read_id_file(name: str, index: _IdIndex) -> list[_Id]:
    """Read the ids from the page's export in any of its formats, other records with an `id`, or a text file."""
    ids = []
    for record in read_records([expand_path(name)], ReadOptions(text_split="line", fields=("id",))):
        if _is_plain_line(record):
            ids += [_Id(word, record) for word in index.split_ids(record.text("text"))]
            continue
        if record.key("id") is None:
            raise record.error("there is no field 'id'. Give an export of the map's page, or a text file of ids.")
        # An export holds whole samples. Free their texts: of the other fields, only the names are needed.
        record.fields = dict(record.fields)
        for field in record.fields:
            if fold_case(field) not in ("id", "token_count"):
                record.fields[field] = None
        ids.append(_Id(_id_text(record.value("id")), record))
    if not ids:
        raise UserError(f"{name} holds no ids. Export the selection again, or write one id on each line.")
    return ids


def _is_plain_line(record: Record) -> bool:
    return list(record.fields) == ["text"]


def _id_text(value: object) -> str:
    """Return an id as text. A spreadsheet writes 17 as 17.0, which is undone here."""
    return re.sub(r"^(\d+)\.0$", r"\1", str(value).strip())


def _split_words(names: Sequence[str]) -> list[str]:
    return " ".join(names).replace(",", " ").split()


def _expand_to_all_rows(samples: MapSamples, matches: np.ndarray) -> np.ndarray:
    """bool [samples on the map] -> bool [rows of the scores]."""
    rows = np.zeros(len(samples.shown), bool)
    rows[samples.shown] = matches
    return rows
