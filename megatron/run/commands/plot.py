"""`deepy plot`: draws the curves of one or several runs."""

import argparse
import fnmatch
from functools import partial
from pathlib import Path

from megatron.messages import UserError, notice, say
from megatron.paths import local_path
from megatron.plan.save_folder import read_identity
from megatron.run.arguments import Parser, check_picture
from megatron.storage.bucket import StoragePath, storage_path
from megatron.storage.cache import fetch_file
from megatron.tracking.metrics_file import AXIS_LABELS, FILE_NAME, Curves, convert_axis, read_metrics

_USUAL_METRICS = ("train/loss", "valid/loss", "train/lr", "train/grad_norm", "train/tokens_per_second", "train/mfu")
_MOST_PANELS = 60


def main(argv: list[str]) -> None:
    arguments = build_parser().parse_args(argv)
    output = arguments.output
    check_picture(output, "deepy plot")
    found = {label: run for path in arguments.runs for label, run in _read_runs(path).items()}
    runs = {label: curves for label, (curves, _) in found.items()}
    metrics = _choose_metrics(runs, arguments.metrics)
    placed = {label: convert_axis(arguments.x, curves, label, start) for label, (curves, start) in found.items()}

    from megatron.tracking.plot import draw, save_figure

    save_figure(partial(draw, placed, metrics, arguments.log_y, arguments.x, arguments.smooth), output)
    for label, curves in runs.items():
        last = {name: max(curves[name].items()) for name in metrics if name in curves}
        say("\n".join([label, *(f"  {name} {value:.6g} at step {step}" for name, (step, value) in last.items())]))
    say(f"wrote {output}")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="deepy plot", description="Plot the metrics of one or more runs.")
    parser.add_argument(
        "runs",
        nargs="+",
        type=storage_path,
        metavar="RUN",
        help=f"a run's `save` folder, its `log_dir`, or its {FILE_NAME}",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=local_path,
        default=Path("curves.png"),
        metavar="FILE",
        help="the image to write, as .png, .svg or .pdf (default: curves.png)",
    )
    parser.add_argument(
        "--metrics",
        nargs="+",
        metavar="NAME",
        help="metric names or patterns, such as `'valid/*'` (default: training and validation loss, learning rate, "
        "gradient norm, throughput and MFU)",
    )
    parser.add_argument("--log-y", action="store_true", help="use a logarithmic vertical axis")
    parser.add_argument("--x", choices=AXIS_LABELS, default="step", help="the horizontal axis (default: step)")
    parser.add_argument(
        "--smooth",
        type=_weight,
        default=0.0,
        metavar="W",
        help="smooth the training curves by a moving average with this weight on the past, such as 0.9",
    )
    return parser


def _weight(text: str) -> float:
    if not 0 <= (weight := float(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not from 0 to below 1")
    return weight


def _read_runs(given: StoragePath) -> dict[str, tuple[Curves, int]]:
    """Each run's curves, and the step that it began from."""
    is_folder = given.is_dir() if isinstance(given, Path) else not given.is_file()
    path = given / FILE_NAME if is_folder else given
    if not (copy := fetch_file(path)).exists():
        raise UserError(f"{path} does not exist. Name a run's `save` folder, or its `log_dir`.")
    metrics = read_metrics(copy)
    runs = {run: {name: c for name, c in curves.items() if c} for run, curves in metrics.runs.items()}
    runs = {run: curves for run, curves in runs.items() if curves}
    if is_folder and (identity := read_identity(given)) and identity.id in runs:
        runs = {identity.id: runs[identity.id]}  # others may have used this run's folder as their `log_dir`
    if not runs:
        raise UserError(
            f"{path} holds no records. Each line should be a JSON object with a whole `step` and numbers.\n"
            "A run writes its first one after `log_interval` steps."
        )
    if unreadable := metrics.unreadable_lines:
        more = f" and {len(unreadable) - 1} more lines" if len(unreadable) > 1 else ""
        notice(f"left out {path}:{unreadable[0]}{more}: not a whole record, as when a run is killed while writing.")
    label = str(path.parent if path.name == FILE_NAME and path.parent.name else path)
    saves = [metrics.saves.get(run) for run in runs]
    names = {run: save if save and saves.count(save) == 1 else run for run, save in zip(runs, saves, strict=True)}
    labels = {run: f"{label} ({names[run]})" if len(runs) > 1 else label for run in runs}
    return {labels[run]: (curves, metrics.starts.get(run, 0)) for run, curves in runs.items()}


def _choose_metrics(runs: dict[str, Curves], patterns: list[str] | None) -> list[str]:
    recorded = list(dict.fromkeys(name for curves in runs.values() for name in curves))
    chosen = [] if patterns else [name for name in _USUAL_METRICS if name in recorded] or recorded
    for pattern in patterns or ():
        if not (matches := [name for name in recorded if name == pattern or fnmatch.fnmatchcase(name, pattern)]):
            raise UserError(f"no run has a metric {pattern!r}. They have: {', '.join(recorded[:_MOST_PANELS])}.")
        chosen += [name for name in matches if name not in chosen]
    if len(chosen) > _MOST_PANELS:
        raise UserError(f"that makes {len(chosen)} panels, and {_MOST_PANELS} fit. Choose fewer with --metrics.")
    return chosen
