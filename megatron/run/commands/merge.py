"""`deepy merge`: several datasets as one."""

import argparse
import os

from megatron.data.indexed import IndexedDataset, IndexedWriter, find_datasets
from megatron.messages import UserError


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="deepy merge", description="Join .bin/.idx datasets, in order.")
    parser.add_argument("--input", required=True, nargs="+", action="extend", help="prefixes, globs or folders")
    parser.add_argument("--output-prefix", required=True, help="writes PREFIX.bin and PREFIX.idx")
    arguments = parser.parse_args(argv)

    output = arguments.output_prefix
    prefixes = find_datasets(arguments.input)
    if any(os.path.realpath(f"{prefix}.idx") == os.path.realpath(f"{output}.idx") for prefix in prefixes):
        raise UserError(f"The output {output} is one of the inputs. Delete it, or choose another --output-prefix.")
    if len({prefix.endswith("_label_document") for prefix in prefixes}) > 1:
        raise UserError(
            "The inputs mix token datasets with label datasets. Merge each kind apart, in the same order:\n"
            "for example --input 'data/*_text_document', and then --input 'data/*_text_label_document'."
        )
    dtype = IndexedDataset(prefixes[0]).dtype
    try:
        with IndexedWriter(output, dtype) as writer:
            for prefix in prefixes:
                dataset = IndexedDataset(prefix)
                if dataset.dtype != dtype:
                    raise UserError(
                        f"{prefix} holds {dataset.dtype} and {prefixes[0]} holds {dtype}, so they come from "
                        "different tokenizers. Preprocess both with the same one."
                    )
                writer.add_many(dataset.tokens, dataset.sizes)
    except OSError as error:
        raise UserError(f"{output} cannot be written: {error}") from None
    print(
        f"{output}: {writer.document_count:,} documents, {writer.token_count:,} tokens, from {len(prefixes)} datasets"
    )
