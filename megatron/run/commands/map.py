"""`deepy map`: turn scores into an interactive map, a picture, a report and a filtered dataset."""

import argparse
from dataclasses import fields
from functools import partial
from typing import Any

from megatron.messages import UserError, import_extra
from megatron.paths import expand_path, local_path
from megatron.run.arguments import Parser, positive_int

_REQUIRED_LIBRARIES = ("pyarrow", "embedding_atlas", "matplotlib", "sklearn")
_CONDITION_PREFIXES = ("keep_", "drop_", "min_loss", "max_loss")


def main(argv: list[str]) -> None:
    arguments = build_parser().parse_args(argv)
    _validate_flags(arguments)
    for library in _REQUIRED_LIBRARIES:
        import_extra(library, "map", "deepy map")
    # Imported late, so that `--help` works without the optional libraries, and a missing one gets its install command.
    from megatron.datamap.build import MapOptions, build_map
    from megatron.datamap.selection import FilterConditions

    options = MapOptions(**_flags_for(MapOptions, arguments))
    conditions = FilterConditions(**_flags_for(FilterConditions, arguments))
    build_map(options, conditions)


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="deepy map", description="Turn scores into an interactive map, a PNG and a report of clusters by loss."
    )
    parser.add_argument("scores", type=local_path, metavar="SCORES", help="a folder that `deepy score` wrote")
    parser.add_argument(
        "--output", type=local_path, metavar="DIR", help="the folder to write the map in (default: SCORES-map)"
    )
    compare = parser.add_mutually_exclusive_group()
    compare.add_argument(
        "--baseline",
        type=local_path,
        metavar="SCORES",
        help="compare with an earlier model's scores of the same input; later commands on DIR keep comparing",
    )
    compare.add_argument(
        "--no-baseline", action="store_true", help="stop comparing with the baseline that is stored in DIR"
    )
    parser.add_argument("--serve", action="store_true", help="serve the map on 127.0.0.1 until Ctrl-C")
    parser.add_argument("--port", type=int, help="the port for --serve; 0 picks a free one (default: 5055)")
    group = parser.add_argument_group("layout (an option that is left out keeps the value stored in DIR)")
    group.add_argument(
        "--layout",
        choices=("model", "sentence", "both"),
        help="place the samples by the scored model's embeddings, by a general sentence embedding, or both "
        "(default: model)",
    )
    group.add_argument(
        "--sentence-model",
        type=expand_path,
        metavar="NAME",
        help="the sentence embedding model: a sentence-transformers folder or hub id",
    )
    group.add_argument(
        "--clusters",
        type=positive_int,
        metavar="N",
        help="the number of clusters (default: set by the number of samples)",
    )
    group = parser.add_argument_group("filtered dataset")
    group.add_argument(
        "--filtered",
        type=local_path,
        metavar="PATH",
        help="write the samples that meet every condition to this .jsonl file, or to this prefix for .bin/.idx input",
    )
    for kind, metavar, which in (
        ("clusters", "NAME", "in these clusters, such as M1 S4"),
        ("outcomes", "NAME", "with these outcomes against the baseline: learned, forgotten or unchanged"),
        ("ids", "ID", "with these ids, typed or listed in files such as the page's export"),
    ):
        add = partial(group.add_argument, nargs="+", action="extend", metavar=metavar)
        add(f"--keep-{kind}", help=f"keep only the samples {which}")
        add(f"--drop-{kind}", help=f"drop the samples {which}")
    group.add_argument(
        "--id-kind",
        choices=("own", "position"),
        help="whether ids are the records' own `id` field or positions in the input; needed only if they could be "
        "either",
    )
    add = partial(group.add_argument, action="store_true", default=None)
    add("--keep-disagreements", help="keep only the preference pairs whose chosen response the model does not prefer")
    add("--drop-disagreements", help="drop the preference pairs whose chosen response the model does not prefer")
    group.add_argument("--min-loss", type=float, metavar="X", help="keep only the samples whose loss is at least X")
    group.add_argument("--max-loss", type=float, metavar="X", help="keep only the samples whose loss is at most X")
    group = parser.add_argument_group("Nomic Atlas")
    group.add_argument(
        "--upload-nomic",
        metavar="NAME",
        help="upload the texts, losses and embeddings to Nomic as a private dataset of this name",
    )
    group.add_argument("--public", action="store_true", help="make the uploaded dataset public")
    return parser


def _flags_for(options_class: type, arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the flags that are named after a dataclass's fields."""
    return {field.name: getattr(arguments, field.name) for field in fields(options_class)}


def _validate_flags(arguments: argparse.Namespace) -> None:
    """Refuse a flag that would have no effect without another."""
    conditions = [value for name, value in vars(arguments).items() if name.startswith(_CONDITION_PREFIXES)]
    has_condition = any(value is not None for value in conditions)
    if has_condition != bool(arguments.filtered):
        raise UserError(
            "--filtered PATH goes with a condition, such as --drop-clusters, --drop-ids or --max-loss. Give both."
        )
    if arguments.id_kind and not (arguments.keep_ids or arguments.drop_ids):
        raise UserError("--id-kind is for --keep-ids and --drop-ids. Add one of those.")
    if arguments.public and not arguments.upload_nomic:
        raise UserError("--public is for --upload-nomic. Without that, nothing leaves this machine.")
    if arguments.port is not None and not arguments.serve:
        raise UserError("--port is for --serve. Add that.")
