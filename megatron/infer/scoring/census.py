"""A first pass over the input. It finds bad records before the model runs, and tells each rank its samples' ids."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import numpy as np

from megatron.infer.scoring.columns import Kind, common_kind, kind_of
from megatron.infer.scoring.parts import Input, Part, Sample, digest_tokens, numbered_parts
from megatron.messages import UserError, notice
from megatron.parallel.host_group import HostGroup
from megatron.text.examples import IGNORED
from megatron.text.records import BadRecord, to_json

_BAD_RECORDS_SHOWN = 5


@dataclass
class PartFacts:
    number: int
    input: int
    records: int = 0
    samples: int = 0
    documents: int = 0
    """Samples that a training dataset of this input holds."""
    tokens: int = 0
    """After cutting."""
    bad: int = 0
    complaints: list[str] = field(default_factory=list)
    differences: dict[str, int] = field(default_factory=dict)
    """How many records' tokens differ from them, in each way."""
    token_digest: str = ""
    label_digest: str = ""
    rejected_label_digest: str = ""
    record_digest: str = ""
    fields: dict[str, tuple[Kind, int]] = field(default_factory=dict)
    """Each field's kind, and how many records have it."""


def take_census(
    inputs: Sequence[Input], vocab_rows: int, max_length: int, skip_bad: bool, group: HostGroup
) -> list[PartFacts]:
    """Ranks take turns at tokenising parts, and each gets the facts of all."""
    mine = []
    for number, (input_number, part) in numbered_parts(inputs):
        if number % group.size == group.rank:
            facts = PartFacts(number, input_number)
            samples = describe_part(part, facts, max_length)
            _check_ids([side for sample in samples for side in sample.sides], vocab_rows, inputs[input_number].name)
            mine.append(asdict(facts))
            if facts.bad and not skip_bad:
                break
    parts = sorted((PartFacts(**facts) for share in group.gather(mine) for facts in share), key=lambda p: p.number)
    complaints = [complaint for part in parts for complaint in part.complaints]
    if complaints and not skip_bad:
        raise UserError(f"{complaints[0]}\nTo leave such records out, add --skip-bad-records.")
    for complaint in complaints[:_BAD_RECORDS_SHOWN]:
        notice(f"skipped {complaint}")
    for difference, count in sorted(sum((Counter(part.differences) for part in parts), Counter()).items()):
        notice(f"{difference} in {count:,} records. Their losses are of the tokens that training would get.")
    if not any(part.tokens for part in parts):
        raise UserError(f"There is nothing to score: {', '.join(given.name for given in inputs[:3])} has no tokens.")
    return parts


def describe_part(part: Part, facts: PartFacts, max_length: int) -> list[Sample]:
    """Fills in `facts`, and returns the samples."""
    samples: list[Sample] = []
    content = hashlib.sha256()
    for entry in part:
        facts.records += 1
        if isinstance(entry, BadRecord):
            facts.bad += 1
            facts.complaints = [*facts.complaints, str(entry)][:_BAD_RECORDS_SHOWN]
            content.update(b"bad\n")
            continue
        samples += entry
        for difference in {difference for sample in entry for difference in sample.differences}:
            facts.differences[difference] = facts.differences.get(difference, 0) + 1
        if (record := entry[0].record) is not None:
            content.update(f"{to_json(record.fields)}\n".encode())
            for name, value in record.fields.items():
                kind, count = facts.fields.get(name, ("null", 0))
                facts.fields[name] = common_kind(kind, kind_of(value)), count + 1
    documents = [sample for sample in samples if sample.is_document]
    facts.samples, facts.documents = len(samples), len(documents)
    facts.tokens = sum(min(len(side.tokens), max_length) for sample in samples for side in sample.sides)
    facts.token_digest = digest_tokens(sample.tokens for sample in documents)
    facts.label_digest = digest_tokens(sample.labels for sample in documents if sample.labels is not None)
    if rejected := [sample.rejected for sample in documents if sample.rejected]:
        facts.label_digest += digest_tokens(side.tokens for side in rejected)
        facts.rejected_label_digest = digest_tokens(side.labels for side in rejected if side.labels is not None)
    facts.record_digest = content.hexdigest()[:32] if facts.fields else facts.token_digest
    return samples


def all_fields(parts: Sequence[PartFacts]) -> dict[str, tuple[Kind, int]]:
    fields: dict[str, tuple[Kind, int]] = {}
    for part in parts:
        for name, (kind, count) in part.fields.items():
            known, total = fields.get(name, ("null", 0))
            fields[name] = common_kind(known, kind), total + count
    return fields


def fingerprint(digests: Sequence[str]) -> str:
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:32]


def _check_ids(samples: Sequence[Sample], vocab_rows: int, name: str) -> None:
    labels = [sample.labels[sample.labels != IGNORED] for sample in samples if sample.labels is not None]
    ids = np.concatenate([np.zeros(1, np.int64), *(sample.tokens for sample in samples), *labels])
    if (wrong := ids[(ids < 0) | (ids >= vocab_rows)]).size:
        remedy = "Name the label dataset with --labels." if wrong[0] == IGNORED else "Use the model's own tokenizer."
        raise UserError(f"{name} holds token id {wrong[0]}, but the model has ids 0 to {vocab_rows - 1}. {remedy}")
