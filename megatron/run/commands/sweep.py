"""`deepy sweep`: train once for each point of a grid of keys, and compare the runs."""

import argparse
import csv
import io
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from megatron.config.neox_keys import canonical_key
from megatron.files import atomic_file
from megatron.launch.ranks import current_rank
from megatron.messages import UserError, say
from megatron.paths import local_path
from megatron.run.arguments import Parser, add_config_arguments, overrides_from, validate_plot_path
from megatron.studies.sweep import GridAxis, Outcome, Sweep, Values, format_value, grid_points, parse_axis

_TABLE_FILE = "sweep.csv"
_PLOT_FILE = "sweep.png"


def main(argv: list[str]) -> int:
    args = build_parser().parse_intermixed_args(argv)
    rank = current_rank()
    if rank is not None and rank.world_size > 1:
        raise UserError("a sweep starts the ranks of its runs itself. Run it once, and set `num_gpus`.")
    table_path = args.output / _TABLE_FILE
    plot_path = args.output / _PLOT_FILE
    validate_plot_path(plot_path, "deepy sweep")
    axes = [parse_axis(option) for option in args.grid]
    points = grid_points(axes)
    overrides = overrides_from(args)
    fixed_keys = {canonical_key(override.partition("=")[0].strip()) for override in overrides}
    for key in points[0].values:
        if canonical_key(key) in fixed_keys:
            raise UserError(f"`{key}` is in --grid and in --set. Keep one.")

    outcomes = []
    for outcome in Sweep(args.configs, overrides, args.conf_dir, args.output).run(points):
        if outcome.last_step and args.metric not in outcome.curves:
            recorded = ", ".join(list(outcome.curves)[:40])
            raise UserError(f"the runs record no {args.metric}. Choose a --metric of these: {recorded}.")
        outcomes.append(outcome)
    if len(outcomes) < len(points):
        say(f"the sweep stopped in run {len(outcomes) + 1} of {len(points)}; the same command goes on from there")
        return 0

    _write_table(outcomes, args.metric, args.highest, table_path)
    _write_plot(outcomes, axes, args.metric, args.highest, plot_path)
    say(f"wrote {table_path} and {plot_path}")
    return 0 if any(outcome.last_step for outcome in outcomes) else 1


def _write_table(outcomes: Sequence[Outcome], metric: str, highest: bool, path: Path) -> None:
    """Print the runs and save them as CSV, with the best first and those without a value last."""

    def sort_key(outcome: Outcome) -> float:
        value = outcome.final(metric)
        if math.isnan(value):
            return math.inf
        return -value if highest else value

    rows = [[*outcomes[0].point.values, metric, "run"]]
    for outcome in sorted(outcomes, key=sort_key):
        value = f"{outcome.final(metric):.6g}" if outcome.last_step else "failed"
        rows.append([*map(format_value, outcome.point.values.values()), value, outcome.point.name])

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [""]
    for row in rows:
        lines.append("  ".join(map(str.ljust, row[:-1], widths)).rstrip())  # the run's name only repeats its values
    say("\n".join(lines))

    text = io.StringIO()
    csv.writer(text).writerows(rows)
    with atomic_file(path) as file:
        file.write(text.getvalue().encode())


def _write_plot(outcomes: Sequence[Outcome], axes: Sequence[GridAxis], metric: str, highest: bool, path: Path) -> None:
    """Plot the metric. The last --grid is the x axis, the one before it gives the lines, and the others the panels."""
    from megatron.tracking.plot import GridLabels, draw_sweep, save_figure

    # The product of no axes is one point without values, which gives a single panel or line without a label.
    grid = GridLabels(
        panels=[_label(point.values) for point in grid_points(axes[:-2])],
        lines=[_label(point.values) for point in grid_points(axes[-2:-1])],
        ticks=[", ".join(map(format_value, values.values())) for values in axes[-1]],
        x_axis=", ".join(axes[-1][0]),
    )
    final_values = [outcome.final(metric) for outcome in outcomes]
    save_figure(partial(draw_sweep, final_values, grid, metric, highest), path)


def _label(values: Values) -> str:
    return ", ".join(f"{key}={format_value(value)}" for key, value in values.items())


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="deepy sweep", description="Run a hyperparameter grid search. Running the same command again resumes it."
    )
    add_config_arguments(parser)
    parser.add_argument(
        "--grid",
        required=True,
        action="append",
        metavar="KEY=A,B",
        help="a key and the values to try; `KEY,KEY=[A,B],[C,D]` varies several keys together; repeatable",
    )
    parser.add_argument(
        "--output", required=True, type=local_path, metavar="DIR", help="the folder for the runs, a table and a plot"
    )
    parser.add_argument(
        "--metric",
        default="valid/loss",
        metavar="NAME",
        help="the metric by which runs are ranked, at their last step (default: valid/loss)",
    )
    parser.add_argument("--highest", action="store_true", help="rank the highest value first (default: the lowest)")
    return parser
