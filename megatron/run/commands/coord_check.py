"""`deepy coord-check`: see whether activations keep their size as a model gets wider."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

from megatron.config.build import build_config
from megatron.messages import UserError, say
from megatron.paths import local_path
from megatron.run.arguments import (
    Parser,
    add_config_arguments,
    overrides_from,
    positive_int,
    settings_from,
    validate_plot_path,
)


def main(argv: list[str]) -> int:
    args = build_parser().parse_intermixed_args(argv)
    validate_plot_path(args.output, "deepy coord-check")
    settings = settings_from(args)
    config, _ = build_config(replace(settings, values=settings.values | {"use_mup": None}))
    model = config.model
    base_width = model.base_size.hidden_size or model.hidden_size
    widths = sorted(set(args.widths or [base_width * factor for factor in (1, 2, 4, 8)]))
    if len(widths) < 2:
        raise UserError("--widths needs two widths or more.")

    # Imported late, so that a mistake is reported without waiting for torch.
    from megatron.studies.coord_check import MAX_SLOPE, keys_at_width, measure_changes, steepest_slope
    from megatron.tracking.plot import draw_coordinates, save_figure

    shapes = {width: keys_at_width(model, width) for width in widths}
    changes: dict[str, dict[str, dict[int, float]]] = {"muP": {}, "standard": {}}  # then by activation, and by width
    for title, by_activation in changes.items():
        for width, shape in shapes.items():
            keys = shape | {"mup_base.hidden_size": base_width, "use_mup": title == "muP"}
            sizes = measure_changes(args.configs, overrides_from(args), args.conf_dir, keys, args.steps)
            say(f"{title:<8} {width:>6}  " + "  ".join(f"{name} {size:.3g}" for name, size in sizes.items()))
            for name, size in sizes.items():
                by_activation.setdefault(name, {})[width] = size
    save_figure(partial(draw_coordinates, changes), args.output)

    mup_slope = steepest_slope(changes["muP"])
    standard_slope = steepest_slope(changes["standard"])
    say(f"the steepest change goes as width^{mup_slope:.2f} under muP, and width^{standard_slope:.2f} without")
    if abs(mup_slope) <= MAX_SLOPE:
        say(f"muP holds at these widths. Wrote {args.output}")
        return 0
    say(f"muP does not hold at these widths. Wrote {args.output}")
    return 1


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="deepy coord-check",
        description="Run muP's coordinate check: train a few steps at several widths, with and without muP.",
    )
    add_config_arguments(parser)
    parser.add_argument(
        "--widths",
        nargs="+",
        type=positive_int,
        metavar="N",
        help="the values of `hidden_size` to compare (default: 1, 2, 4 and 8 times the base width)",
    )
    parser.add_argument(
        "--steps",
        type=positive_int,
        default=4,
        metavar="N",
        help="the number of steps to train at the peak learning rate (default: 4)",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=local_path,
        default=Path("coordinates.png"),
        metavar="FILE",
        help="the image to write, as .png, .svg or .pdf (default: coordinates.png)",
    )
    return parser
