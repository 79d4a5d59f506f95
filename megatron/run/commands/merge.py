"""`deepy merge`: several datasets as one."""

import os

from megatron.config.paths import local_name
from megatron.data.description import LABELS_END, joint_description, write_description
from megatron.data.indexed import IndexedDataset, IndexedWriter, find_datasets
from megatron.messages import UserError, notice, say
from megatron.run.arguments import Parser
from megatron.signals import unwinding_on_signals


def main(argv: list[str]) -> None:
    parser = Parser(prog="deepy merge", description="Join .bin/.idx datasets, in order.")
    parser.add_argument("--input", required=True, nargs="+", action="extend", help="prefixes, globs or folders")
    parser.add_argument("--output-prefix", required=True, help="writes PREFIX.bin and PREFIX.idx")
    arguments = parser.parse_args(argv)

    output = local_name(arguments.output_prefix)
    prefixes = without_links(find_datasets(arguments.input))
    if any(os.path.realpath(f"{prefix}.idx") == os.path.realpath(f"{output}.idx") for prefix in prefixes):
        raise UserError(f"The output {output} is one of the inputs. Delete it, or choose another --output-prefix.")
    if len({prefix.endswith(LABELS_END) for prefix in prefixes}) > 1:
        raise UserError(
            "The inputs mix token datasets with label datasets. Merge each kind apart, in the same order:\n"
            "for example --input 'data/*_text_document', and then --input 'data/*_text_label_document'."
        )
    dtype, description = IndexedDataset(prefixes[0]).dtype, joint_description(prefixes)
    try:
        with unwinding_on_signals(), IndexedWriter(output, dtype) as writer:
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
    write_description(output, description)
    say(f"{output}: {writer.document_count:,} documents, {writer.token_count:,} tokens, from {len(prefixes)} datasets")


def without_links(prefixes: list[str]) -> list[str]:
    """Less the second names of a dataset. One that is given again under the same name is meant to repeat."""
    first: dict[str, str] = {}
    links = {p: name for p in prefixes if (name := first.setdefault(os.path.realpath(f"{p}.bin"), p)) != p}
    for link, name in links.items():
        notice(f"{link} is left out: it is the same dataset as {name}.")
    return [prefix for prefix in prefixes if prefix not in links]
