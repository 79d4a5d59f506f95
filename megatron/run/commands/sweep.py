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
from megatron.launch import current_rank
from megatron.messages import UserError, say
from megatron.paths import local_path
from megatron.run.arguments import Parser, add_config_arguments, check_picture, overrides_from
from megatron.studies.sweep import Outcome, Sweep, parse_axis, points_of, written

TABLE, PICTURE = "sweep.csv", "sweep.png"


def main(argv: list[str]) -> int:
    args = build_parser().parse_intermixed_args(argv)
    if (rank := current_rank()) is not None and rank.world_size > 1:
        raise UserError("a sweep starts the ranks of its runs itself. Run it once, and set `num_gpus`.")
    check_picture(args.output / PICTURE, "deepy sweep")
    axes = [parse_axis(option) for option in args.grid]
    points, overrides = points_of(axes), overrides_from(args)
    fixed = {canonical_key(override.partition("=")[0].strip()) for override in overrides}
    if both := [key for key in points[0].values if canonical_key(key) in fixed]:
        raise UserError(f"`{both[0]}` is in --grid and in --set. Keep one.")
    outcomes = []
    for outcome in Sweep(args.configs, overrides, args.conf_dir, args.output).run(points):
        if outcome.last_step and args.metric not in outcome.curves:
            recorded = ", ".join(list(outcome.curves)[:40])
            raise UserError(f"the runs record no {args.metric}. Choose a --metric of these: {recorded}.")
        outcomes.append(outcome)
    if len(outcomes) < len(points):
        say(f"the sweep stopped in run {len(outcomes) + 1} of {len(points)}; the same command goes on from there")
        return 0

    from megatron.studies.pictures import draw_sweep
    from megatron.tracking.plot import save_figure

    _report(outcomes, args.metric, args.highest, args.output / TABLE)
    save_figure(partial(draw_sweep, outcomes, axes, args.metric, args.highest), args.output / PICTURE)
    say(f"wrote {args.output / TABLE} and {args.output / PICTURE}")
    return 0 if any(outcome.last_step for outcome in outcomes) else 1


def _report(outcomes: Sequence[Outcome], metric: str, highest: bool, path: Path) -> None:
    """The best run comes first, and those without a value last."""

    def rank(outcome: Outcome) -> float:
        return math.inf if math.isnan(value := outcome.final(metric)) else -value if highest else value

    rows = [[*outcomes[0].point.values, metric, "run"]]
    for outcome in sorted(outcomes, key=rank):
        value = f"{outcome.final(metric):.6g}" if outcome.last_step else "failed"
        rows.append([*map(written, outcome.point.values.values()), value, outcome.point.name])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    say("\n".join(["", *("  ".join(map(str.ljust, row[:-1], widths)).rstrip() for row in rows)]))
    csv.writer(text := io.StringIO()).writerows(rows)
    with atomic_file(path) as file:
        file.write(text.getvalue().encode())


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="deepy sweep", description="Run a hyperparameter grid search. Running the same command again resumes it."
    )
    add_config_arguments(parser)
    add = parser.add_argument
    add(
        "--grid",
        required=True,
        action="append",
        metavar="KEY=A,B",
        help="a key and the values to try; `KEY,KEY=[A,B],[C,D]` varies several keys together; repeatable",
    )
    add("--output", required=True, type=local_path, metavar="DIR", help="the folder for the runs, a table and a plot")
    add(
        "--metric",
        default="valid/loss",
        metavar="NAME",
        help="the metric by which runs are ranked, at their last step (default: valid/loss)",
    )
    add("--highest", action="store_true", help="rank the highest value first (default: the lowest)")
    return parser
