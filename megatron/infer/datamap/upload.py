"""Sends a map's samples to Nomic Atlas. Nothing else in Deepy imports `nomic`."""

import numpy as np
import pyarrow as pa

from megatron.data.text.records import import_extra
from megatron.infer.datamap.samples import Samples
from megatron.messages import UserError


def upload_to_nomic(samples: Samples, table: pa.Table, name: str, public: bool) -> str:
    """`table` holds what the local map shows of each sample. Returns a line that says where it went."""
    atlas = import_extra("nomic.atlas", "nomic", "--upload-nomic")
    table = table.set_column(table.column_names.index("id"), "id", table["id"].cast(pa.string()))
    table = table.set_column(table.column_names.index("text"), "text", table["text"].cast(pa.string()))
    embeddings = np.concatenate(list(samples.embeddings()))
    try:
        # The library's own default is a public map.
        dataset = atlas.map_data(data=table, embeddings=embeddings, identifier=name, id_field="id", is_public=public)
    except Exception as error:  # it raises bare Exceptions
        raise UserError(f"Nomic Atlas did not take the upload: {error}\nThe local map is complete.") from None
    access = "PUBLIC" if public else "private"
    return f"Uploaded {len(table):,} samples to Nomic Atlas as the {access} dataset {dataset.identifier}"
