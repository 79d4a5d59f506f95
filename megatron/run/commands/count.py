"""`deepy count`: print the numbers of documents and tokens in `.bin/.idx` datasets."""

import argparse

from megatron.config.schema.data import LABELS_SUFFIX
from megatron.data.indexed import IndexedDataset, find_datasets, without_links
from megatron.messages import say
from megatron.run.arguments import Parser


def main(argv: list[str]) -> None:
    arguments = build_parser().parse_args(argv)
    prefixes = without_links(find_datasets(arguments.datasets))

    num_documents = 0
    num_tokens = 0
    for prefix in prefixes:
        dataset = IndexedDataset(prefix)
        say(f"{prefix}: {len(dataset):,} documents, {dataset.token_count:,} tokens")
        if not prefix.endswith(LABELS_SUFFIX):  # labels stand for tokens that are counted already
            num_documents += len(dataset)
            num_tokens += dataset.token_count
    if len(prefixes) > 1:
        say(f"Total: {num_documents:,} documents, {num_tokens:,} tokens")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="deepy count", description="Count the documents and tokens of datasets.")
    parser.add_argument(
        "datasets", nargs="+", metavar="DATASET", help="the datasets to count: .bin/.idx prefixes, globs or folders"
    )
    return parser
