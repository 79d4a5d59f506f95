"""Where a run stands in its training data, as checkpoints store it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from megatron.messages import UserError

FORMAT_VERSION = 2


@dataclass(frozen=True)
class SourceRecord:
    key: str
    """Stands for the source's content and for every setting that decides its samples."""
    name: str
    requested: int
    """The sample count that its first order was built for. 0 if it has had fresh epochs from the start."""
    version: int = 1
    """`Source.version`. The fields below are empty in a position of version 1, whose keys cover only a sample."""
    content: str = ""
    """`Source.fingerprint`."""
    dataset: str = ""
    """The digest of its tokens, whichever `documents` of them it reads."""
    documents: tuple[int, int] = (0, 0)
    examples: bool = False

    def became(self, later: "SourceRecord") -> bool:
        """Whether a later position's record is of the same source, whose name and kind of key may have changed."""
        return self.requested == later.requested and (self.key == later.key or bool(later.content and not self.content))


@dataclass(frozen=True)
class Mix:
    """The blend from one sample on. It has an entry for each source that the run had met by then."""

    start: int
    members: tuple[int, ...]
    """The sources that the config listed, in its order, as positions in `DataPosition.sources`."""
    weights: tuple[float, ...]
    """One for each member."""
    consumed: tuple[int, ...]
    """Samples that each source had given before `start`."""
    period: int | None = None
    """The pattern of sources starts again after this many samples."""
    replay: bool = False
    """The samples start again too, as under GPT-NeoX's `train_epochs`."""


@dataclass(frozen=True)
class Pace:
    """The global batch from one step on."""

    steps_done: int
    start: int
    global_batch: int

    def samples(self, step: int) -> range:
        start = self.start + (step - 1 - self.steps_done) * self.global_batch
        return range(start, start + self.global_batch)


@dataclass(frozen=True)
class DataPosition:
    """With `samples_consumed` alone, the run is taken to have used the present config from its start."""

    samples_consumed: int
    settings: dict[str, Any] = field(default_factory=dict)
    """The keys that decide the samples, kept to name what has changed."""
    sources: tuple[SourceRecord, ...] = ()
    consumed: tuple[int, ...] = ()
    """Samples that each source has given."""
    mixes: tuple[Mix, ...] = ()
    paces: tuple[Pace, ...] = ()
    known_digests: dict[str, str] = field(default_factory=dict)
    """Of the large files, by `file_stamp`. They spare a resume with an empty cache from reading the corpus."""

    def step_samples(self, step: int) -> range:
        """The positions that step number `step` reads. The first step is 1."""
        return next(pace for pace in reversed(self.paces) if pace.steps_done < step).samples(step)

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **_ADAPTER.dump_python(self, mode="json")}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "DataPosition":
        values = dict(stored)
        if (version := values.pop("format_version", FORMAT_VERSION)) not in (1, FORMAT_VERSION):
            raise UserError(f"The checkpoint's data position has format version {version}. Upgrade Deepy to read it.")
        try:
            return _ADAPTER.validate_python(values)
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise UserError(f"The checkpoint's data position is damaged at `{where}`. Use another step.") from None


_ADAPTER = TypeAdapter(DataPosition)
