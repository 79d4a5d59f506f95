"""`deepy coord-check`: see whether activations keep their size as a model gets wider."""

import argparse
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

from megatron.config.build import build_config
from megatron.messages import UserError, say
from megatron.paths import local_path
from megatron.run.arguments import (
    Parser,
    add_config_arguments,
    check_picture,
    overrides_from,
    positive_int,
    settings_from,
)

# A change that grows as the width to this power doubles over a 16-fold range.
_STEEPEST = 0.25


def main(argv: list[str]) -> int:
    args = build_parser().parse_intermixed_args(argv)
    check_picture(args.output, "deepy coord-check")
    settings = settings_from(args)
    model = build_config(replace(settings, values=settings.values | {"use_mup": None}))[0].model
    base = model.base_size.hidden_size or model.hidden_size
    widths = sorted(set(args.widths or [base * factor for factor in (1, 2, 4, 8)]))
    if len(widths) < 2:
        raise UserError("--widths needs two widths or more.")

    from megatron.studies.coord_check import measure, widened
    from megatron.studies.pictures import draw_coordinates
    from megatron.tracking.plot import save_figure

    shapes = {width: widened(model, width) | {"mup_base.hidden_size": base} for width in widths}
    changes: dict[str, dict[str, dict[int, float]]] = {"muP": {}, "standard": {}}
    for title, found in changes.items():
        for width, shape in shapes.items():
            keys = shape | {"use_mup": title == "muP"}
            sizes = measure(args.configs, overrides_from(args), args.conf_dir, keys, args.steps)
            say(f"{title:<8} {width:>6}  " + "  ".join(f"{name} {size:.3g}" for name, size in sizes.items()))
            for name, size in sizes.items():
                found.setdefault(name, {})[width] = size
    save_figure(partial(draw_coordinates, changes), args.output)
    slopes = {title: max(map(_slope, found.values()), key=abs) for title, found in changes.items()}
    say(f"the steepest change goes as width^{slopes['muP']:.2f} under muP, and width^{slopes['standard']:.2f} without")
    holds = abs(slopes["muP"]) <= _STEEPEST
    say(f"muP {'holds' if holds else 'does not hold'} at these widths. Wrote {args.output}")
    return int(not holds)


def _slope(sizes: dict[int, float]) -> float:
    """From the narrowest to the widest. What is frozen does not change at all."""
    (narrow, first), *_, (wide, last) = sizes.items()
    return math.log(last / first) / math.log(wide / narrow) if first and last else 0.0


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="deepy coord-check",
        description="Run muP's coordinate check: train a few steps at several widths, with and without muP.",
    )
    add_config_arguments(parser)
    add = parser.add_argument
    add(
        "--widths",
        nargs="+",
        type=positive_int,
        metavar="N",
        help="the values of `hidden_size` to compare (default: 1, 2, 4 and 8 times the base width)",
    )
    add(
        "--steps",
        type=positive_int,
        default=4,
        metavar="N",
        help="the number of steps to train at the peak learning rate (default: 4)",
    )
    add(
        "-o",
        "--output",
        type=local_path,
        default=Path("coordinates.png"),
        metavar="FILE",
        help="the image to write, as .png, .svg or .pdf (default: coordinates.png)",
    )
    return parser
