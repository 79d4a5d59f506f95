"""Which samples go into a filtered dataset."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from megatron.datamap.layouts import MapLayout
from megatron.datamap.samples import MapSamples
from megatron.jobs.scoring.folder import ScoreFolder
from megatron.messages import UserError, say
from megatron.paths import expand_path
from megatron.text.examples import ExampleFormat
from megatron.text.readers import ReadOptions, read_records
from megatron.text.records import Record, fold_case

_LIST_OF_IDS = re.compile(r"[0-9,\s]+")
# A file with one of these, if the input has no such field, comes from the scores or the page.
_COLUMNS_OF_SCORES = ("input_id", "token_count", "counted_tokens", "loss", "loss_percentile", "loss_change", "margin")


@dataclass(frozen=True)
class FilterConditions:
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
    """`own` or `position`. None where the ids themselves must tell."""


def select_samples(conditions: FilterConditions, samples: MapSamples, layouts: Sequence[MapLayout]) -> np.ndarray:
    """For each row of the scores, whether it meets every condition.

    A sample that is not on the map is in no cluster and has no outcome, so a condition that drops those spares it.
    """

    def of_all_rows(on_the_map: np.ndarray) -> np.ndarray:
        rows = np.zeros(len(samples.shown), bool)
        rows[samples.shown] = on_the_map
        return rows

    table = samples.scores.read(["token_count", "loss"])
    chosen = (table["token_count"].to_numpy() > 0) | _marked_bad(samples.scores)
    loss = table["loss"].to_numpy()
    if conditions.min_loss is not None:
        chosen &= loss >= conditions.min_loss
    if conditions.max_loss is not None:
        chosen &= loss <= conditions.max_loss
    finders: dict[str, Callable[[Sequence[str], str], np.ndarray]] = {
        "clusters": lambda names, action: of_all_rows(_in_clusters(layouts, names, action)),
        "outcomes": lambda names, action: of_all_rows(_with_outcomes(samples, names, action)),
        "disagreements": lambda _, action: of_all_rows(_disagreements(samples, action)),
        "ids": partial(_with_ids, samples.scores, conditions.id_kind),
    }
    for kind, find in finders.items():
        if names := getattr(conditions, f"keep_{kind}"):
            chosen &= find(names, "Keeping")
        if names := getattr(conditions, f"drop_{kind}"):
            chosen &= ~find(names, "Dropping")
    if not chosen.any():
        loss = samples.column("loss")
        raise UserError(f"No sample meets the conditions. Losses run from {loss.min():.3f} to {loss.max():.3f}.")
    return chosen


def _marked_bad(scores: ScoreFolder) -> np.ndarray:
    """The rows whose label marks their response as bad. They have no tokens, but KTO learns from them."""
    marked = np.zeros(scores.samples, bool)
    marks = ExampleFormat().label_filter
    for column in scores.manifest.columns:
        if fold_case(column.field) in marks.fields:
            values = map(column.restored, scores.read([column.name])[column.name].to_pylist())
            marked |= [marks.is_bad(Record({column.field: value}, "", 0)) for value in values]
    return marked


def _words(names: Sequence[str]) -> list[str]:
    return " ".join(names).replace(",", " ").split()


def _in_clusters(layouts: Sequence[MapLayout], names: Sequence[str], action: str) -> np.ndarray:
    clusters = {cluster.name: cluster for layout in layouts for cluster in layout.clusters}
    members = np.zeros(len(layouts[0].points), bool)
    for name in map(str.upper, _words(names)):
        if name not in clusters:
            known = " and ".join(f"{layout.clusters[0].name} to {layout.clusters[-1].name}" for layout in layouts)
            raise UserError(f"There is no cluster {name}. The map has {known}.")
        say(f"{action} {clusters[name].label(6)} ({len(clusters[name].members):,} samples)")
        members[clusters[name].members] = True
    return members


def _with_outcomes(samples: MapSamples, names: Sequence[str], action: str) -> np.ndarray:
    if (outcomes := samples.outcomes) is None:
        raise UserError("An outcome comes from comparing two models. Add --baseline with the earlier model's scores.")
    members = np.zeros(len(samples), bool)
    for name in map(str.lower, _words(names)):
        if name not in ("learned", "forgotten", "unchanged"):
            raise UserError(f"There is no outcome {name}. Give learned, forgotten or unchanged.")
        say(f"{action} the {name} ({np.count_nonzero(outcomes == name):,} samples)")
        members |= outcomes == name
    return members


def _disagreements(samples: MapSamples, action: str) -> np.ndarray:
    if not samples.scores.manifest.has_pairs:
        raise UserError(f"{samples.scores.path} holds no pairs, so there are no disagreements. Use --max-loss.")
    say(f"{action} the {samples.disagreements.sum():,} pairs whose chosen side the model does not prefer")
    return samples.disagreements


@dataclass(frozen=True)
class _Id:
    text: str
    record: Record | None = None
    """Where it was read. None for the command line."""

    def error(self, problem: str) -> UserError:
        return UserError(problem) if self.record is None else self.record.error(problem)


def _with_ids(scores: ScoreFolder, kind: str | None, names: Sequence[str], action: str) -> np.ndarray:
    """Each name is a list of ids, or a file of them. The ids of the command line are all of one kind."""
    index = _IdIndex(scores)
    if kind == "own" and not index.rows["own"]:
        raise UserError(f"The records of {scores.path} have no `id` of their own. Leave out --id-kind.")
    typed: list[_Id] = []
    lists: list[list[_Id]] = []
    for name in names:
        is_own_id = name in index.rows["own"] or set(_words([name])) & index.rows["own"].keys()
        if _LIST_OF_IDS.fullmatch(name) or (is_own_id and not os.path.exists(name)):
            typed += map(_Id, index.divide(name))
        else:
            lists.append(_ids_in_file(name, index))
    members = np.zeros(scores.samples, bool)
    for ids in filter(None, [typed, *lists]):
        found_kind = index.kind_by_fields(ids[0].record) if kind is None else kind
        found_kind = found_kind or index.kind_by_values(ids)
        rows = {row for entry in ids for row in index.find(entry, found_kind)}
        members[list(rows)] = True
        by = "their records' own `id`" if found_kind == "own" else "their positions"
        say(f"{action} {len(rows):,} samples by {by}")
    return members


class _IdIndex:
    """The rows of the scores by the map's id, which is a position, and by their records' own `id` field."""

    def __init__(self, scores: ScoreFolder) -> None:
        self._path = scores.path
        self._fields = {fold_case(column.field) for column in scores.manifest.columns}
        table = scores.read(["id", "token_count"])
        self._token_counts = table["token_count"].to_pylist()
        self.rows: dict[str, dict[str, list[int]]] = {"position": {}, "own": defaultdict(list)}
        for row, position in enumerate(table["id"].to_pylist()):
            self.rows["position"][str(position)] = [row]
        for column in [column for column in scores.manifest.columns if fold_case(column.field) == "id"][:1]:
            for row, value in enumerate(scores.read([column.name])[column.name].to_pylist()):
                if value is not None:
                    self.rows["own"][_as_text(column.restored(value))].append(row)

    def divide(self, text: str) -> list[str]:
        """An own id may hold commas and spaces."""
        return [text.strip()] if text.strip() in self.rows["own"] else _words([text])

    def kind_by_fields(self, record: Record | None) -> str | None:
        if not self.rows["own"]:
            return "position"
        if record is None or list(record.fields) == ["text"]:
            return None
        fields = set(map(fold_case, record.fields)) - {"id"}
        if (fields - self._fields) & set(_COLUMNS_OF_SCORES):
            return "position"
        return "own" if fields & self._fields else None

    def kind_by_values(self, ids: Sequence[_Id]) -> str:
        own = self.rows["own"]
        positions = self.rows["position"]
        if not all(entry.text in positions for entry in ids):
            return "own"
        clash = next((entry for entry in ids if entry.text in own and own[entry.text] != positions[entry.text]), None)
        if clash is None:
            return "position"
        raise clash.error(
            f"{clash.text} is the `id` field of one record, and the position of another, which is what the map and "
            "the report call an id.\nSay which you mean: --id-kind own or --id-kind position."
        )

    def find(self, entry: _Id, kind: str) -> list[int]:
        rows = self.rows[kind].get(entry.text)
        if not rows and kind == "own":
            raise entry.error(
                f"no record has the `id` {entry.text[:40]!r}. For the ids of the map, add --id-kind position."
            )
        if not rows:
            last = next(reversed(self.rows[kind]))
            problem = f"no sample has the id {entry.text[:40]!r}."
            raise entry.error(f"{problem} Ids are positions in the input, up to {last}.")
        record = entry.record
        if kind == "own" or record is None or record.key("token_count") is None:
            return rows
        if _as_text(record.value("token_count")) != str(self._token_counts[rows[0]]):
            raise record.error(f"this is not sample {entry.text} of {self._path}. Export from these scores' map.")
        return rows


def _ids_in_file(name: str, index: _IdIndex) -> list[_Id]:
    """The page's export in any of its formats, other records with an `id`, or a text file of ids."""
    ids = []
    for record in read_records([expand_path(name)], ReadOptions(text_split="line", fields=("id",))):
        if list(record.fields) == ["text"]:
            ids += [_Id(word, record) for word in index.divide(record.text("text"))]
        elif record.key("id") is None:
            raise record.error("there is no field 'id'. Give an export of the map's page, or a text file of ids.")
        else:
            record.fields = _without_long_texts(record.fields)
            ids.append(_Id(_as_text(record.value("id")), record))
    if not ids:
        raise UserError(f"{name} holds no ids. Export the selection again, or write one id on each line.")
    return ids


def _without_long_texts(fields: dict[str, object]) -> dict[str, object]:
    """An export holds whole samples. Of the other fields only the names are needed."""
    return {name: value if fold_case(name) in ("id", "token_count") else None for name, value in fields.items()}


def _as_text(value: object) -> str:
    """A spreadsheet writes 17 as 17.0."""
    return re.sub(r"^(\d+)\.0$", r"\1", str(value).strip())
