"""Embedding Atlas's viewer, with the jobs that its settings do not reach handed to `page.js`.

Serves a map's folder to this machine alone.

Sends a map's samples to Nomic Atlas. Nothing else in Deepy imports `nomic`.
"""

import hashlib
import shutil
from functools import partial
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa

from megatron.datamap.samples import MapSamples
from megatron.files import atomic_file
from megatron.messages import UserError, import_extra, install_command

VIEWER_VERSION = "0.22.0"
_SCRIPT = "assets/index-Dpzt6n49.js"
# The viewer comes only as a minified script, so these edits hold for that version alone. `deepy` is page.js.
_EDITS = {
    # Loading and export.
    "new w8e(`./data/`)": "new (deepy.dataSource(w8e))(`./data/`)",
    # Search takes the query as typed, and marks just that in the results.
    "new Ple(t,n,{id:r,text:a})": "new deepy.Searcher(t,n,a)",
    "(n=n.trim(),await e.fullTextSearch(": "(await e.fullTextSearch(",
    "l=n.toString().trim(),": "l=n.toString(),",
    ".mark(t)": ".mark(t,{separateWordSearch:false,diacritics:false})",
    # A search that finds nothing clears the marks of the last one.
    "u={nodes:s.map(e=>e.id)};": "u=s.length?{nodes:s.map(e=>e.id)}:null;",
    # Text stays text: none is taken for a link, an image or a sound. Ids read as in the report, with no commas.
    "MJ({name:`markdown`": "MJ(deepy.plainText),MJ({name:`markdown`",
    "function SRe(e){": "function SRe(e){return;",
    "if(typeof e==`number`)return e.toLocaleString();if(Array": "if(typeof e==`number`)return deepy.number(e);if(Array",
    # The width of a column in the table.
    "let t=String(e).length;return Math.min(600,Math.max(80,t*8+40))": "return deepy.columnWidth(e)",
    # The colours of the columns that legends.py knows.
    "async function zZe(e,t,n,r){": "async function zZe(e,t,n,r){if(deepy.legend(n,wl))return deepy.legend(n,wl);",
    # A chart of counts can draw losses.
    "x=k(()=>t.spec.categoryWidth??150)": "deepySpec=()=>t.spec,x=k(()=>t.spec.categoryWidth??150)",
    "URe(C,{get selected(){": "URe(C,deepy.bar(deepySpec,()=>I(t).value,{get selected(){",
    "get title(){return I(o).title}})}E(u)": "get title(){return I(o).title}}))}E(u)",
}


def viewer_files() -> Path:
    viewer = import_extra("embedding_atlas", "map", "deepy map")
    if viewer.__version__ != VIEWER_VERSION:
        raise UserError(
            f"deepy map needs embedding-atlas {VIEWER_VERSION}, and {viewer.__version__} is installed.\n"
            f"Run: {install_command('map')}"
        )
    return Path(viewer.__path__[0], "static")


def write_viewer(folder: Path) -> None:
    source = viewer_files()
    try:
        left_out = shutil.ignore_patterns("index.html", Path(_SCRIPT).name)
        shutil.copytree(source, folder, ignore=left_out, dirs_exist_ok=True, copy_function=shutil.copyfile)
    except OSError as error:
        raise UserError(
            f"{folder} cannot be written: {str(error)[:200]}\nChoose another place, or make room."
        ) from None
    ours = resources.files(__package__)
    page = _write_asset(folder, "page.js", (ours / "page.js").read_text("utf-8"))
    style = _write_asset(folder, "page.css", (ours / "page.css").read_text("utf-8"))
    script = _write_asset(
        folder, "viewer.js", f'import * as deepy from "./{page}";' + _edited(source / _SCRIPT, _EDITS)
    )
    links = {_SCRIPT: f"assets/{script}", "</head>": f'  <link rel="stylesheet" href="./assets/{style}">\n  </head>'}
    with atomic_file(folder / "index.html") as file:
        file.write(_edited(source / "index.html", links).encode())


def _write_asset(folder: Path, name: str, text: str) -> str:
    """Returns an address that changes with the text, so that no browser uses an earlier copy."""
    with atomic_file(folder / "assets" / name) as file:
        file.write(text.encode())
    return f"{name}?{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _edited(path: Path, edits: dict[str, str]) -> str:
    text = path.read_bytes().decode() if path.is_file() else ""
    for old, new in edits.items():
        if text.count(old) != 1:
            raise UserError(
                f"{path} is not as embedding-atlas {VIEWER_VERSION} published it.\n"
                f"Run: pip install --force-reinstall --no-deps embedding-atlas=={VIEWER_VERSION}"
            )
        text = text.replace(old, new)
    return text


class _Handler(SimpleHTTPRequestHandler):
    extensions_map = {".js": "text/javascript", ".wasm": "application/wasm", ".md": "text/plain; charset=utf-8"}  # noqa: RUF012

    def send_head(self) -> BinaryIO | None:
        # A page elsewhere could point a name of its own at 127.0.0.1, and read the samples.
        if urlsplit(f"//{self.headers.get('Host', '')}").hostname not in ("127.0.0.1", "localhost"):
            self.send_error(HTTPStatus.FORBIDDEN, "Open the map as localhost or 127.0.0.1")
            return None
        return super().send_head()

    def end_headers(self) -> None:
        self.send_header("Cache-Control", "no-store")  # the next map on this port has the same file names
        super().end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


def open_server(folder: Path, port: int) -> ThreadingHTTPServer:
    try:
        return ThreadingHTTPServer(("127.0.0.1", port), partial(_Handler, directory=str(folder)))
    except (OSError, OverflowError) as error:
        raise UserError(f"Port {port} cannot be used: {error}. Give another --port, or 0 for any free one.") from None


_ACCESS = {True: "PUBLIC", False: "private"}


def upload_to_nomic(samples: MapSamples, table: pa.Table, name: str, public: bool) -> str:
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
