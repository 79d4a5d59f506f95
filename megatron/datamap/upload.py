"""Sends a map's samples to Nomic Atlas. Nothing else in Deepy imports `nomic`."""

from typing import Any

import numpy as np
import pyarrow as pa

from megatron.datamap.samples import Samples
from megatron.messages import UserError, import_extra

_ACCESS = {True: "PUBLIC", False: "private"}


def upload_to_nomic(samples: Samples, table: pa.Table, name: str, public: bool) -> str:
    """`table` holds what the local map shows of each sample. Returns a line that says where it went."""
    nomic = import_extra("nomic", "nomic", "--upload-nomic")
    table = table.set_column(table.column_names.index("id"), "id", table["id"].cast(pa.string()))
    table = table.set_column(table.column_names.index("text"), "text", table["text"].cast(pa.string()))
    embeddings = np.concatenate(list(samples.embeddings()))
    try:
        # If the name is taken, the client opens that dataset as it is, whatever `is_public` says.
        dataset = nomic.AtlasDataset(name, description="", unique_id_field="id", is_public=public)
        _check_destination(dataset, public)
        dataset.add_data(data=table, embeddings=embeddings)
        # The client only logs a batch that was refused, as when the plan's limit is reached.
        if (arrived := nomic.AtlasDataset(dataset_id=dataset.id).total_datums) != len(table):
            raise UserError(
                f"Only {arrived:,} of {len(table):,} samples reached {dataset.identifier}.\n"
                "Check your plan's limit, delete that dataset on Nomic's site, and upload again."
            )
        dataset.create_index(name=name, modality="embedding")
    except UserError:
        raise
    except Exception as error:  # it raises bare Exceptions
        raise UserError(f"Nomic Atlas did not take the upload: {error}\nThe local map is complete.") from None
    return f"Uploaded {len(table):,} samples to Nomic Atlas as the {_ACCESS[public]} dataset {dataset.identifier}"


def _check_destination(dataset: Any, public: bool) -> None:
    if (found := dataset.meta.get("is_public")) is None:
        raise UserError(f"Nomic Atlas does not say who can see {dataset.identifier}, so nothing was uploaded.")
    if found != public or dataset.total_datums:
        raise UserError(
            f"Nomic Atlas has a {_ACCESS[found]} dataset {dataset.identifier} of {dataset.total_datums:,} samples, so "
            f"nothing was uploaded.\nFor a new {_ACCESS[public]} one, give --upload-nomic another name."
        )
