"""Rehearsals as text and as JSON. Every time is labelled as an estimate."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from benchmarks.rehearsal.case import Rehearsal
from benchmarks.rehearsal.estimate import COUNTED_IN_FLOPS, RATES, Estimate
from benchmarks.rehearsal.spills import Spill

LARGEST_ROWS = 12
CAVEAT = "All times are estimates at an H200's rates, from counted FLOPs and bytes. Nothing was measured."


def describe(rehearsal: Rehearsal, detail: bool) -> Iterator[str]:
    yield f"{rehearsal.case} (on {rehearsal.ranks} x null {rehearsal.gpu})"
    yield f"  path: {rehearsal.path}"
    yield from (f"  note: {note}" for note in rehearsal.notes)
    if estimate := rehearsal.estimate:
        kinds = ", ".join(f"{kind} {time:.1f}" for kind, time in estimate.milliseconds.items() if time)
        yield f"  estimated ms: {estimate.total_milliseconds:.1f} ({kinds})"
        yield f"  pointwise: {estimate.pointwise_gb:.1f} GB"
    yield f"  launches: {rehearsal.triton_launches} Triton, {rehearsal.torch_kernels} torch kernels"
    yield f"  syncs: {_counted(rehearsal.syncs)}"
    yield f"  collectives: {_counted(rehearsal.collectives)}"
    yield f"  graphs: {rehearsal.graphs}, with {sum(rehearsal.graph_breaks.values())} breaks"
    yield from (f"    {count} x {reason}" for reason, count in rehearsal.graph_breaks.items())
    yield f"  peak: {rehearsal.peak_gib:.2f} GiB"
    if estimate and detail:
        yield from _largest_rows(estimate)


def table(rehearsals: Sequence[Rehearsal]) -> Iterator[str]:
    rows = [_cells(rehearsal) for rehearsal in rehearsals]
    if not rows:
        return
    widths = {heading: max(len(heading), *(len(row[heading]) for row in rows)) for heading in rows[0]}
    headings = {heading: heading for heading in widths}
    rule = {heading: "-" * width for heading, width in widths.items()}
    for row in (headings, rule, *rows):
        cells = (text.ljust(widths[key]) if key == "case" else text.rjust(widths[key]) for key, text in row.items())
        yield f"| {' | '.join(cells)} |"
    yield ""
    for remark, numbers in _rows_by_remark(rehearsals).items():
        which = "every row" if len(numbers) == len(rows) else f"row {', '.join(map(str, numbers))}"
        yield f"{remark} ({which})"


def describe_spills(spills: Sequence[Spill]) -> Iterator[str]:
    yield "Kernels that spill registers, however they are tuned:" if spills else "No kernel has to spill registers."
    for spill in spills:
        yield f"  {spill.kernel} (sm_{spill.capability}): {spill.spilled_bytes} bytes at {spill.registers} registers"


def as_json(rehearsal: Rehearsal) -> dict[str, Any]:
    fields = asdict(rehearsal)
    if estimate := rehearsal.estimate:
        fields["estimate"]["estimated_ms"] = {**estimate.milliseconds, "sum": estimate.total_milliseconds}
        fields["estimate"]["pointwise_gb"] = estimate.pointwise_gb
    return fields


def _cells(rehearsal: Rehearsal) -> dict[str, str]:
    cells = {"case": rehearsal.case}
    if estimate := rehearsal.estimate:
        cells["estimated ms"] = f"{estimate.total_milliseconds:.1f}"
        cells[" + ".join(RATES)] = " + ".join(f"{time:.1f}" for time in estimate.milliseconds.values())
        cells["pointwise GB"] = f"{estimate.pointwise_gb:.1f}"
    counts = {
        "Triton": rehearsal.triton_launches,
        "torch": rehearsal.torch_kernels,
        "syncs": sum(rehearsal.syncs.values()),
        "collectives": sum(rehearsal.collectives.values()),
        "graphs": rehearsal.graphs,
        "breaks": sum(rehearsal.graph_breaks.values()),
    }
    return cells | {heading: str(count) for heading, count in counts.items()} | {"GiB": f"{rehearsal.peak_gib:.2f}"}


def _rows_by_remark(rehearsals: Sequence[Rehearsal]) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for number, rehearsal in enumerate(rehearsals, 1):
        for remark in (f"path: {rehearsal.path}", *(f"note: {note}" for note in rehearsal.notes)):
            rows.setdefault(remark, []).append(number)
    return dict(sorted(rows.items()))


def _largest_rows(estimate: Estimate) -> Iterator[str]:
    for kind, rate in RATES.items():
        unit, size = ("TFLOP", 1e12) if kind in COUNTED_IN_FLOPS else ("GB", 1e9)
        if total := estimate.amount(kind):
            yield f"  {kind}: {total / size:.1f} {unit}"
            for name, amount in estimate.largest(kind, LARGEST_ROWS):
                yield f"    {amount / size:8.1f} {unit:<5} {1e3 * amount / rate:7.1f} estimated ms  {name}"


def _counted(counts: Mapping[str, int]) -> str:
    parts = ", ".join(f"{count} x {name}" for name, count in counts.items())
    return f"{sum(counts.values())} ({parts})" if counts else "0"
