"""`deepy plot`: draw the curves of one or several runs."""

import argparse
import fnmatch
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from megatron.messages import UserError, notice, say
from megatron.paths import local_path
from megatron.plan.save_folder import read_identity
from megatron.run.arguments import Parser, validate_plot_path
from megatron.storage.bucket import StoragePath, storage_path
from megatron.storage.cache import fetch_file
from megatron.tracking.metrics_file import FILE_NAME, Curves, Metrics, read_metrics

_DEFAULT_METRICS = ("train/loss", "valid/loss", "train/lr", "train/grad_norm", "train/tokens_per_second", "train/mfu")
_AXES = ("step", "tokens", "time")
_MAX_PANELS = 60


@dataclass(frozen=True)
class _Run:
    curves: Curves
    start_step: int


def main(argv: list[str]) -> None:
    args = build_parser().parse_args(argv)
    validate_plot_path(args.output, "deepy plot")
    runs: dict[str, _Run] = {}
    for path in args.runs:
        runs |= _read_runs(path)
    metrics = _choose_metrics(runs, args.metrics)

    from megatron.tracking.plot import convert_axis, draw_curves, save_figure

    curves = {label: convert_axis(args.x, run.curves, label, run.start_step) for label, run in runs.items()}
    save_figure(partial(draw_curves, curves, metrics, args.log_y, args.x, args.smooth), args.output)
    for label, run in runs.items():
        say(label)
        for name in metrics:
            if name in run.curves:
                step, value = max(run.curves[name].items())
                say(f"  {name} {value:.6g} at step {step}")
    say(f"wrote {args.output}")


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
    parser.add_argument("--x", choices=_AXES, default="step", help="the horizontal axis (default: step)")
    parser.add_argument(
        "--smooth",
        type=_smoothing_weight,
        default=0.0,
        metavar="W",
        help="smooth the training curves by a moving average with this weight on the past, such as 0.9",
    )
    return parser


def _smoothing_weight(text: str) -> float:
    weight = float(text)
    if not 0 <= weight < 1:
        raise argparse.ArgumentTypeError(f"{text} is not from 0 to below 1")
    return weight


def _read_runs(given: StoragePath) -> dict[str, _Run]:
    """Read a metrics file, or the one in a folder, and return its runs by their labels in the legend."""
    # In a bucket, a folder is only a prefix of other names.
    is_folder = given.is_dir() if isinstance(given, Path) else not given.is_file()
    path = given / FILE_NAME if is_folder else given
    local_copy = fetch_file(path)
    if not local_copy.exists():
        raise UserError(f"{path} does not exist. Name a run's `save` folder, or its `log_dir`.")
    metrics = read_metrics(local_copy)

    curves_by_id = {}
    for run_id, all_curves in metrics.runs.items():
        curves = {name: curve for name, curve in all_curves.items() if curve}
        if curves:
            curves_by_id[run_id] = curves
    identity = read_identity(given) if is_folder else None
    if identity and identity.id in curves_by_id:  # others may have used this run's folder as their `log_dir`
        curves_by_id = {identity.id: curves_by_id[identity.id]}
    if not curves_by_id:
        raise UserError(
            f"{path} holds no records. Each line should be a JSON object with a whole `step` and numbers.\n"
            "A run writes its first one after `log_interval` steps."
        )
    if metrics.unreadable_lines:
        first, *others = metrics.unreadable_lines
        more = f" and {len(others)} more lines" if others else ""
        notice(f"left out {path}:{first}{more}: not a whole record, as when a run is killed while writing.")
    return _label_runs(curves_by_id, metrics, path)


def _label_runs(curves_by_id: dict[str, Curves], metrics: Metrics, path: StoragePath) -> dict[str, _Run]:
    """Label the runs of one file with its folder, or with the file itself if it has another name than usual."""
    file_label = str(path)
    if path.name == FILE_NAME and path.parent.name:
        file_label = str(path.parent)
    save_folders = [metrics.saves.get(run_id) for run_id in curves_by_id]
    runs = {}
    for (run_id, curves), save in zip(curves_by_id.items(), save_folders, strict=True):
        label = file_label
        if len(curves_by_id) > 1:  # runs that share a file are told apart by their `save`, or else by their ids
            name = save if save and save_folders.count(save) == 1 else run_id
            label = f"{file_label} ({name})"
        runs[label] = _Run(curves, metrics.starts.get(run_id, 0))
    return runs


def _choose_metrics(runs: dict[str, _Run], patterns: list[str] | None) -> list[str]:
    """Return the recorded metrics that match `patterns`, in the patterns' order, or else the default ones."""
    recorded = list(dict.fromkeys(name for run in runs.values() for name in run.curves))
    chosen = []
    if not patterns:
        chosen = [name for name in _DEFAULT_METRICS if name in recorded] or recorded
    for pattern in patterns or ():
        matches = [name for name in recorded if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            raise UserError(f"no run has a metric {pattern!r}. They have: {', '.join(recorded[:_MAX_PANELS])}.")
        chosen += [name for name in matches if name not in chosen]
    if len(chosen) > _MAX_PANELS:
        raise UserError(f"that makes {len(chosen)} panels, and {_MAX_PANELS} fit. Choose fewer with --metrics.")
    return chosen
