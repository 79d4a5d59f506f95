"""A run's position in its training data, as checkpoints store it.

The position holds enough to rebuild the whole sample order: every source that the run has read, and every blend and
global batch size that it has used. So a run can resume under a changed config, and `deepy inspect` can show any earlier
step. The field names below are the keys of the stored JSON.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from megatron.messages import UserError

FORMAT_VERSION = 2


@dataclass(frozen=True)
class SourceRecord:
    """A source that the run reads, or once read."""

    key: str
    """A hash of the source's content and of every setting that decides its samples."""
    name: str
    requested: int
    """The number of samples that its initial order was built for. 0 if it has had fresh epochs from the start."""
    version: int = 1
    """`Source.version`. The fields below are empty in a position of version 1, whose keys hash only a sample."""
    content: str = ""
    """`Source.fingerprint`."""
    dataset: str = ""
    """The digest of the whole token dataset, whichever `documents` the source reads."""
    documents: tuple[int, int] = (0, 0)
    examples: bool = False

    def is_same_source(self, later: "SourceRecord") -> bool:
        """Whether a later position's record is of this source. Its name may differ, and so may its key's version."""
        was_upgraded = bool(later.content and not self.content)
        return self.requested == later.requested and (self.key == later.key or was_upgraded)


@dataclass(frozen=True)
class Mix:
    """The blend that is in force from sample `start` on."""

    start: int
    members: tuple[int, ...]
    """The sources that the config listed, in its order, as indices into `DataPosition.sources`."""
    weights: tuple[float, ...]
    """One for each member."""
    consumed: tuple[int, ...]
    """The samples taken from each source before `start`, for every source that the run had read by then."""
    period: int | None = None
    """The pattern of sources repeats after this many samples."""
    replay: bool = False
    """Whether the samples themselves repeat each period too, as under GPT-NeoX's `train_epochs`."""


@dataclass(frozen=True)
class Pace:
    """The global batch size that is in force after `steps_done` steps, which consumed `start` samples."""

    steps_done: int
    start: int
    global_batch: int

    def samples(self, step: int) -> range:
        """Return the stream positions that a step reads. The run's first step is 1."""
        start = self.start + (step - 1 - self.steps_done) * self.global_batch
        return range(start, start + self.global_batch)


@dataclass(frozen=True)
class DataPosition:
    """The state of the training data in a checkpoint.

    A GPT-NeoX checkpoint gives only `samples_consumed`. Its run is assumed to have had the present config throughout.
    """

    samples_consumed: int
    settings: dict[str, Any] = field(default_factory=dict)
    """The config keys that decide the samples, so that a message can name the one that has changed."""
    sources: tuple[SourceRecord, ...] = ()
    consumed: tuple[int, ...] = ()
    """The samples taken from each of `sources`."""
    mixes: tuple[Mix, ...] = ()
    """Every blend that the run has used, in order."""
    paces: tuple[Pace, ...] = ()
    """Every global batch size that the run has used, in order."""
    known_digests: dict[str, str] = field(default_factory=dict)
    """The digests of large files, by `file_stamp`. With them, a resume with an empty cache need not read the corpus."""

    def step_samples(self, step: int) -> range:
        """Return the stream positions that a step reads, under the batch size of its time. The first step is 1."""
        pace = next(pace for pace in reversed(self.paces) if pace.steps_done < step)
        return pace.samples(step)

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **_ADAPTER.dump_python(self, mode="json")}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "DataPosition":
        values = dict(stored)
        version = values.pop("format_version", FORMAT_VERSION)
        if version not in (1, FORMAT_VERSION):
            raise UserError(f"The checkpoint's data position has format version {version}. Upgrade Deepy to read it.")
        try:
            return _ADAPTER.validate_python(values)
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise UserError(f"The checkpoint's data position is damaged at `{where}`. Use another step.") from None


_ADAPTER = TypeAdapter(DataPosition)
