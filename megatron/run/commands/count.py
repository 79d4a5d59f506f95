"""`deepy count`: the documents and tokens of datasets."""

import argparse

from megatron.data.description import LABELS_END
from megatron.data.indexed import IndexedDataset, find_datasets
from megatron.messages import say
from megatron.run.arguments import Parser
from megatron.run.commands.merge import without_links


def main(argv: list[str]) -> None:
    prefixes = without_links(find_datasets(build_parser().parse_args(argv).datasets))

    documents = tokens = 0
    for prefix in prefixes:
        dataset = IndexedDataset(prefix)
        say(f"{prefix}: {len(dataset):,} documents, {dataset.token_count:,} tokens")
        if not prefix.endswith(LABELS_END):  # labels stand for tokens that are counted already
            documents += len(dataset)
            tokens += dataset.token_count
    if len(prefixes) > 1:
        say(f"Total: {documents:,} documents, {tokens:,} tokens")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="deepy count", description="Count the documents and tokens of datasets.")
    parser.add_argument(
        "datasets", nargs="+", metavar="DATASET", help="the datasets to count: .bin/.idx prefixes, globs or folders"
    )
    return parser
