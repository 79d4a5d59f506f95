"""Formats rehearsals as text and as JSON. Every time is labelled as an estimate."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from benchmarks.rehearsal.case import Rehearsal
from benchmarks.rehearsal.estimate import COUNTED_IN_FLOPS, RATES, Estimate
from benchmarks.rehearsal.spills import Spill

KERNELS_PER_KIND = 12
CAVEAT = "All times are estimates at an H200's rates, from counted FLOPs and bytes. Nothing was measured."


def describe(rehearsal: Rehearsal, detail: bool) -> Iterator[str]:
    """Yield the lines that report one rehearsal. `detail` adds the largest kernels of each kind."""
    yield f"{rehearsal.case} (on {rehearsal.ranks} x null {rehearsal.gpu})"
    yield f"  path: {rehearsal.path}"
    for note in rehearsal.notes:
        yield f"  note: {note}"
    estimate = rehearsal.estimate
    if estimate:
        kinds = ", ".join(f"{kind} {time:.1f}" for kind, time in estimate.milliseconds.items() if time)
        yield f"  estimated ms: {estimate.total_milliseconds:.1f} ({kinds})"
        yield f"  pointwise: {estimate.pointwise_gb:.1f} GB"
    yield f"  launches: {rehearsal.triton_launches} Triton, {rehearsal.torch_kernels} torch kernels"
    yield f"  syncs: {_format_counts(rehearsal.syncs)}"
    yield f"  collectives: {_format_counts(rehearsal.collectives)}"
    yield f"  graphs: {rehearsal.graphs}, with {sum(rehearsal.graph_breaks.values())} breaks"
    for reason, count in rehearsal.graph_breaks.items():
        yield f"    {count} x {reason}"
    yield f"  peak: {rehearsal.peak_gib:.2f} GiB"
    if estimate and detail:
        yield from _describe_largest_kernels(estimate)


def format_table(rehearsals: Sequence[Rehearsal]) -> Iterator[str]:
    """Yield a Markdown table with one row per rehearsal, followed by the runs' paths and notes."""
    rows = [_table_row(rehearsal) for rehearsal in rehearsals]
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
    estimate = rehearsal.estimate
    if estimate:
        fields["estimate"]["estimated_ms"] = {**estimate.milliseconds, "sum": estimate.total_milliseconds}
        fields["estimate"]["pointwise_gb"] = estimate.pointwise_gb
    return fields


def _table_row(rehearsal: Rehearsal) -> dict[str, str]:
    cells = {"case": rehearsal.case}
    estimate = rehearsal.estimate
    if estimate:
        cells["estimated ms"] = f"{estimate.total_milliseconds:.1f}"
        cells[" + ".join(RATES)] = " + ".join(f"{time:.1f}" for time in estimate.milliseconds.values())
        cells["pointwise GB"] = f"{estimate.pointwise_gb:.1f}"
    cells["Triton"] = str(rehearsal.triton_launches)
    cells["torch"] = str(rehearsal.torch_kernels)
    cells["syncs"] = str(sum(rehearsal.syncs.values()))
    cells["collectives"] = str(sum(rehearsal.collectives.values()))
    cells["graphs"] = str(rehearsal.graphs)
    cells["breaks"] = str(sum(rehearsal.graph_breaks.values()))
    cells["GiB"] = f"{rehearsal.peak_gib:.2f}"
    return cells


def _rows_by_remark(rehearsals: Sequence[Rehearsal]) -> dict[str, list[int]]:
    """Return, for each distinct `path:` or `note:` line, the numbers of the rows that printed it."""
    rows: dict[str, list[int]] = {}
    for number, rehearsal in enumerate(rehearsals, 1):
        for remark in (f"path: {rehearsal.path}", *(f"note: {note}" for note in rehearsal.notes)):
            rows.setdefault(remark, []).append(number)
    return dict(sorted(rows.items()))


def _describe_largest_kernels(estimate: Estimate) -> Iterator[str]:
    for kind, rate in RATES.items():
        total = estimate.amount(kind)
        if not total:
            continue
        if kind in COUNTED_IN_FLOPS:
            unit = "TFLOP"
            scale = 1e12
        else:
            unit = "GB"
            scale = 1e9
        yield f"  {kind}: {total / scale:.1f} {unit}"
        for name, amount in estimate.largest(kind, KERNELS_PER_KIND):
            yield f"    {amount / scale:8.1f} {unit:<5} {1e3 * amount / rate:7.1f} estimated ms  {name}"


def _format_counts(counts: Mapping[str, int]) -> str:
    if not counts:
        return "0"
    parts = ", ".join(f"{count} x {name}" for name, count in counts.items())
    return f"{sum(counts.values())} ({parts})"
