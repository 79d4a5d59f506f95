"""`deepy map`: scores as an interactive map, a picture, a report and a filtered dataset."""

import argparse
from functools import partial

from megatron.config.paths import expanded, local_path
from megatron.messages import UserError, import_extra
from megatron.run.arguments import Parser
from megatron.run.commands.preprocess import _positive as positive

_LIBRARIES = ("pyarrow", "embedding_atlas", "matplotlib", "sklearn")
_CONDITIONS = ("keep_", "drop_", "min_loss", "max_loss")


def main(argv: list[str]) -> None:
    arguments = _parser().parse_args(argv)
    conditions = [value for name, value in vars(arguments).items() if name.startswith(_CONDITIONS)]
    if any(value is not None for value in conditions) != bool(arguments.filtered):
        raise UserError(
            "--filtered PATH goes with a condition, such as --drop-clusters, --drop-ids or --max-loss. Give both."
        )
    if arguments.id_kind and not (arguments.keep_ids or arguments.drop_ids):
        raise UserError("--id-kind is for --keep-ids and --drop-ids. Add one of those.")
    if arguments.public and not arguments.upload_nomic:
        raise UserError("--public is for --upload-nomic. Without that, nothing leaves this machine.")
    if arguments.port is not None and not arguments.serve:
        raise UserError("--port is for --serve. Add that.")
    for library in _LIBRARIES:
        import_extra(library, "map", "deepy map")
    from megatron.run.mapping import make_map

    make_map(arguments)


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="deepy map", description="Turn scores into an interactive map, a PNG and a report of clusters by loss."
    )
    parser.add_argument("scores", type=local_path, metavar="SCORES", help="a folder that `deepy score` wrote")
    parser.add_argument("--output", type=local_path, metavar="DIR", help="default: SCORES-map")
    compare = parser.add_mutually_exclusive_group()
    compare.add_argument(
        "--baseline",
        type=local_path,
        metavar="SCORES",
        help="an earlier model's scores of the same input; DIR keeps them",
    )
    compare.add_argument("--no-baseline", action="store_true", help="end the comparison that DIR keeps")
    parser.add_argument("--serve", action="store_true", help="then serve the map on 127.0.0.1 until Ctrl-C")
    parser.add_argument("--port", type=int, help="default: 5055; 0 takes any free one")
    group = parser.add_argument_group("layout (what is not given stays as it is in DIR)")
    group.add_argument(
        "--layout",
        choices=("model", "sentence", "both"),
        help="by the scored model's embeddings (default), by a general sentence embedding, or both",
    )
    group.add_argument(
        "--sentence-model", type=expanded, metavar="NAME", help="a sentence-transformers folder or hub id"
    )
    group.add_argument("--clusters", type=positive, metavar="N", help="default: by the number of samples")
    group = parser.add_argument_group("filtered dataset")
    group.add_argument(
        "--filtered", type=local_path, metavar="PATH", help="a .jsonl file, or a prefix if the input was one"
    )
    for kind, metavar, examples in (
        ("clusters", "NAME", "such as M1 S4"),
        ("outcomes", "NAME", "of learned, forgotten and unchanged"),
        ("ids", "ID", "typed or in files, such as the page's export"),
    ):
        add = partial(group.add_argument, nargs="+", action="extend", metavar=metavar)
        add(f"--keep-{kind}", help=f"only these, {examples}")
        add(f"--drop-{kind}", help="all but these")
    group.add_argument(
        "--id-kind",
        choices=("own", "position"),
        help="whether ids are the records' own `id` field or the map's (needed only where they could be either)",
    )
    add = partial(group.add_argument, action="store_true", default=None)
    add("--keep-disagreements", help="only the pairs whose chosen side the model does not prefer")
    add("--drop-disagreements", help="all but those")
    group.add_argument("--min-loss", type=float, metavar="X")
    group.add_argument("--max-loss", type=float, metavar="X")
    group = parser.add_argument_group("Nomic Atlas")
    group.add_argument(
        "--upload-nomic", metavar="NAME", help="upload texts, losses and embeddings as a private dataset"
    )
    group.add_argument("--public", action="store_true", help="let anyone see the upload")
    return parser
