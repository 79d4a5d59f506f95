"""Opens a run's sources so that each one that it has read before is read by the same rules again."""

from dataclasses import replace

from megatron.config.schema.data import DataConfig
from megatron.data.digests import Digests
from megatron.data.locating import Tokenize, listed_paths, locate
from megatron.data.members import Members
from megatron.data.order_plan import record_of
from megatron.data.position import DataPosition
from megatron.data.sources import open_sources


def open_as_begun(
    config: DataConfig, position: DataPosition | None, digests: Digests, tokenize: Tokenize | None
) -> dict[str, Members]:
    """By split name. See `Source.version` for what differs between the rules."""

    def opened(first_version: set[str]) -> dict[str, Members]:
        return open_sources(config, locate(config, tokenize, first_version), digests)

    paths = {paths.data for split in listed_paths(config).values() for paths in split}
    if position is None:
        return opened(paths if config.sample_order_version == 1 else set())
    if not position.sources:  # a GPT-NeoX checkpoint
        return opened(paths)
    cache = digests.cache
    began_in_first = any(record.version == 1 for record in position.sources)
    members = opened(paths if began_in_first else set())
    records = {source.name: record_of(source, position, cache) for source in members["train"].sources}
    old = {name for name, record in records.items() if record and record.version == 1}
    if began_in_first and old != records.keys():  # what is new to the run takes the present rules
        members = opened(old)
        records = {source.name: record_of(source, position, cache) for source in members["train"].sources}
    # A dataset may have been moved without its description.
    examples = {name: record.examples for name, record in records.items() if record}
    for name, split in members.items():
        sources = [replace(source, examples=examples.get(source.name, source.examples)) for source in split.sources]
        members[name] = replace(split, sources=sources)
    return members
