"""Runs the model over samples in batches of like length.

Scores preference pairs: how far the model prefers the chosen side, as training measures it.

Scores the parts that a folder lacks, shared out over the ranks.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from megatron.data.digests import dataset_digest
from megatron.infer.likelihood import Scorer, Scores
from megatron.jobs.scoring import folder
from megatron.jobs.scoring.folder import Column, plan_columns, restore_record
from megatron.jobs.scoring.inputs import DatasetSource, InputSource, Part, RawSource, ScoringInput, enumerate_parts
from megatron.jobs.scoring.scan import UNUSED, PartStats, SplitRange, all_fields, fingerprint, scan_part, split_of
from megatron.messages import UserError, tell
from megatron.model import LanguageModel
from megatron.objectives.preference import bradley_terry, implicit_rewards
from megatron.parallel.mesh import HostGroup
from megatron.progress import ProgressLine
from megatron.text.records import BadRecord, to_json
from megatron.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class PairScorer:
    reference: Scorer | None
    beta: float

    def score(
        self, scorer: Scorer, samples: Sequence[ScoringInput], on_batch: Callable[[int], None]
    ) -> tuple[Scores, dict[str, np.ndarray]]:
        """The chosen sides' scores, but with the pairs' losses; and the columns that only pairs have."""
        sides = [side for sample in samples for side in sample.sides]
        own = scorer.score(sides, on_batch)
        reference_log_probs = None
        if self.reference:
            reference_log_probs = torch.from_numpy(self.reference.score(sides).sums)
        rewards = implicit_rewards(torch.from_numpy(own.sums), reference_log_probs, self.beta)
        terms = bradley_terry(rewards[::2], rewards[1::2])
        counted = own.counted[::2] * (own.counted[1::2] > 0)
        scores = replace(own, counted=counted, losses=terms["loss"].numpy(), embeddings=own.embeddings[::2])
        columns = {name: terms[name].numpy() for name in ("margin", "chosen_reward", "rejected_reward")}
        # Free of the reference and of beta, so that any two models' scores can be compared.
        columns["raw_margin"] = own.sums[::2] - own.sums[1::2]
        return scores, columns


@dataclass
class ScoringJob:
    model_name: str
    scorer: Scorer
    tokenizer: Tokenizer | None
    inputs: Sequence[InputSource]
    parts: Sequence[PartStats]
    spans: Sequence[SplitRange]
    max_length: int
    pairs: PairScorer | None = None

    def run(self, output: Path, group: HostGroup) -> None:
        missing = group.gather(folder.start_or_resume(output, self._manifest()) if group.rank == 0 else None)[0]
        if group.rank == 0 and len(missing) < len(self.parts):
            left = sum(self.parts[number].samples for number in missing)
            tell(f"Resuming {output}: {left:,} samples are left")
        # A folder of an earlier format is finished in that format, so that it still reads as one table.
        stored = group.gather(folder.read_manifest(output).model_dump() if group.rank == 0 else None)[0]
        manifest = folder.Manifest.model_validate(stored)
        mine = set(missing[group.rank :: group.size])
        total, my_total = (sum(self.parts[number].tokens for number in numbers) for numbers in (missing, mine))
        # Ranks do not talk while they work, so the first takes its own pace for everyone's.
        weight = total / max(my_total, 1) if group.rank == 0 else 0
        with closing(ProgressLine("Scoring", total, "tokens")) as progress:
            for number, (_, part) in enumerate_parts(self.inputs) if mine else ():
                if number in mine:
                    rows, samples = self._read(number, part, manifest)
                    scores = self._score(samples, rows, lambda tokens: progress.advance(weight * tokens))
                    folder.write_part(output, number, self._table(rows, scores, manifest))
        group.any(True)  # waits for the others
        if group.rank == 0 and folder.missing_parts(output, manifest):
            raise UserError(
                f"{output} lacks files that other ranks wrote. --output must be a folder that all hosts share."
            )

    def _score(
        self, samples: list[ScoringInput], rows: list[dict[str, Any]], on_batch: Callable[[int], None]
    ) -> Scores:
        """Adds to the rows what only pairs have."""
        if self.pairs is None:
            return self.scorer.score(samples, on_batch)
        scores, columns = self.pairs.score(self.scorer, samples, on_batch)
        for number, row in enumerate(rows):
            row |= {name: values[number].item() for name, values in columns.items()}
        return scores

    def _pair_options(self) -> dict[str, Any]:
        if self.pairs is None:
            return {}
        return {
            "reference": self.pairs.reference and _fingerprint_model(self.pairs.reference.model),
            "beta": self.pairs.beta,
            "reward_model": self.scorer.model.config.reward_head,
        }

    def _columns(self) -> list[Column]:
        records = sum(part.records - part.bad for part in self.parts)
        encoders = [given.encode for given in self.inputs if isinstance(given, RawSource)]
        plain = all(encoder.examples is None and encoder.text_field == "text" for encoder in encoders)
        taken = [*folder.OWN_COLUMNS, folder.EMBEDDING, *(folder.PAIR_COLUMNS if self.pairs else ())]
        return plan_columns(all_fields(self.parts), records, taken, ["source", "text"] if plain else ["source"])

    @cached_property
    def _starts(self) -> list[tuple[int, ...]]:
        """Each part's first id, record and document. A bad record keeps its id, so that ids stay positions."""
        counts = [(part.samples + part.bad, part.records, part.documents) for part in self.parts]
        return list(zip(*(accumulate(column, initial=0) for column in zip(*counts, strict=True)), strict=True))

    def _manifest(self) -> folder.Manifest:
        model = self.scorer.model
        decodes = self.tokenizer if isinstance(self.inputs[0], DatasetSource) else None
        return folder.Manifest(
            model=self.model_name,
            inputs=[_describe_input(given) for given in self.inputs],
            fingerprints={
                "model": _fingerprint_model(model),
                "input": fingerprint([part.record_digest for part in self.parts]),
                "tokens": fingerprint([part.token_digest + part.label_digest for part in self.parts]),
                "rejected_labels": fingerprint([part.rejected_label_digest for part in self.parts]),
                "tokenizer": decodes.fingerprint() if decodes else "",
            },
            options={
                "precision": str(next(model.parameters()).dtype).removeprefix("torch."),
                "pooling": self.scorer.pooling,
                "max_length": self.max_length,
                "eod_mask_loss": self.scorer.masked_input_id is not None,
                "split": [list(span) for span in self.spans],
                "set of file names": fingerprint([name for given in self.inputs for name in _file_names(given)]),
                **self._pair_options(),
            },
            columns=self._columns(),
            part_samples=[part.samples for part in self.parts],
        )

    def _read(
        self, number: int, part: Part, manifest: folder.Manifest
    ) -> tuple[list[dict[str, Any]], list[ScoringInput]]:
        known, entries = self.parts[number], list(part)
        given = self.inputs[known.input]
        name = given.name
        # A folder of format 2 is finished as it began, with the ends cut off its long pairs.
        cuts_prompts = manifest.has_pairs and manifest.version > 2 and given.holds_examples
        scan_part(entries, found := PartStats(number, known.input), self.max_length)
        if found.record_digest != known.record_digest:
            raise UserError(f"{name} changed while it was being scored. Score it again into another folder.")
        rows, samples = [], []
        next_id, first_record, document = self._starts[number]
        for record, entry in enumerate(entries, first_record):
            if isinstance(entry, BadRecord):
                next_id += 1
                continue
            for sample in entry:
                split = split_of(self.spans, document) if sample.is_document else UNUSED
                samples.append(sample.within(self.max_length, cuts_prompts))
                described = self._describe(samples[-1], name, manifest.columns)
                rows.append({"id": next_id, "record": record, "split": split, **described})
                next_id, document = next_id + 1, document + sample.is_document
        return rows, samples

    def _describe(self, sample: ScoringInput, input_name: str, columns: Sequence[Column]) -> dict[str, Any]:
        record = sample.record
        if record is None and self.tokenizer is not None:
            sample = sample.decoded(self.tokenizer)
        row: dict[str, Any] = {"token_count": len(sample.tokens), "cut_tokens": sample.cut}
        row |= {"text": sample.text or "", "response_start": sample.response_start}
        if rejected := sample.rejected:
            row["rejected_response"] = (rejected.text or "")[rejected.response_start or 0 :]
        if record is None:
            return row | {"source": os.path.basename(input_name), "file": input_name}
        file = record.file.encode(errors="replace").decode()
        source = record.fields.get("source")
        source = source.encode(errors="replace").decode() if isinstance(source, str) else os.path.basename(file)
        row |= {"source": source, "file": file, "line": record.line}
        row |= {
            column.name: column.stored(record.fields) for column in columns if column.name not in ("text", "source")
        }
        whole = to_json(record.fields)
        return {"record_json": None if restore_record(columns, row) == whole else whole} | row

    def _table(self, rows: list[dict[str, Any]], scores: Scores, manifest: folder.Manifest) -> pa.Table:
        for row, counted, loss in zip(rows, scores.counted.tolist(), scores.losses.tolist(), strict=True):
            row |= {"counted_tokens": counted, "loss": loss if counted else None}
        schema = pa.schema(manifest.own_columns | {column.name: column.type for column in manifest.columns})
        embeddings = pa.FixedSizeListArray.from_arrays(scores.embeddings.ravel(), scores.embeddings.shape[1])
        return pa.Table.from_pylist(rows, schema).append_column(folder.EMBEDDING, embeddings)


def _describe_input(given: InputSource) -> folder.InputEntry:
    if not isinstance(given, DatasetSource):
        return folder.InputEntry(name=given.name)
    labels = None if given.labels is None else os.path.abspath(given.labels.prefix)
    return folder.InputEntry(
        name=given.name,
        tokens=os.path.abspath(given.name),
        labels=labels,
        rejected=_describe_input(given.rejected) if given.rejected else None,
        datasets={kind: os.path.abspath(prefix) for kind, prefix in given.datasets.items()},
        digests={kind: dataset_digest(prefix) for kind, prefix in given.datasets.items()},
    )


def _file_names(given: InputSource) -> list[str]:
    """They become the `source` column."""
    return [
        ascii(os.path.basename(file)) for file in (given.reader.files if isinstance(given, RawSource) else [given.name])
    ]


def _fingerprint_model(model: LanguageModel) -> str:
    digest = hashlib.sha256(model.config.model_dump_json(exclude_defaults=True).encode())
    for _, parameter in sorted(model.canonical_parameters().items()):
        digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
