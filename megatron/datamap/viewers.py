"""The two ways to look at a map: Embedding Atlas, served from this machine, and Nomic Atlas, which is hosted.

Embedding Atlas is a static web page. Where its settings do not reach, its script is patched to call `page.js`. Nothing
leaves the machine except through `upload_to_nomic`, which is the only importer of `nomic`.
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
_VIEWER_SCRIPT = "assets/index-Dpzt6n49.js"
# The viewer comes only as a minified script, so these patches hold for that version alone. `deepy` is page.js.
_SCRIPT_PATCHES = {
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
    # The colours of the columns that have a legend from site.py.
    "async function zZe(e,t,n,r){": "async function zZe(e,t,n,r){if(deepy.legend(n,wl))return deepy.legend(n,wl);",
    # A chart of counts can draw losses.
    "x=k(()=>t.spec.categoryWidth??150)": "deepySpec=()=>t.spec,x=k(()=>t.spec.categoryWidth??150)",
    "URe(C,{get selected(){": "URe(C,deepy.bar(deepySpec,()=>I(t).value,{get selected(){",
    "get title(){return I(o).title}})}E(u)": "get title(){return I(o).title}}))}E(u)",
}

_NOMIC_ACCESS = {True: "PUBLIC", False: "private"}


def viewer_files() -> Path:
    """Return the folder of the installed viewer's static files, after checking its version."""
    viewer = import_extra("embedding_atlas", "map", "deepy map")
    if viewer.__version__ != VIEWER_VERSION:
        raise UserError(
            f"deepy map needs embedding-atlas {VIEWER_VERSION}, and {viewer.__version__} is installed.\n"
            f"Run: {install_command('map')}"
        )
    return Path(viewer.__path__[0], "static")


def write_viewer(folder: Path) -> None:
    """Copy the viewer into a site's folder, with its script patched and Deepy's own script and styles added."""
    source = viewer_files()
    try:
        patched_files = shutil.ignore_patterns("index.html", Path(_VIEWER_SCRIPT).name)
        shutil.copytree(source, folder, ignore=patched_files, dirs_exist_ok=True, copy_function=shutil.copyfile)
    except OSError as error:
        raise UserError(
            f"{folder} cannot be written: {str(error)[:200]}\nChoose another place, or make room."
        ) from None
    package = resources.files(__package__)
    page_url = _write_asset(folder, "page.js", (package / "page.js").read_text("utf-8"))
    style_url = _write_asset(folder, "page.css", (package / "page.css").read_text("utf-8"))
    script = f'import * as deepy from "./{page_url}";' + _read_patched(source / _VIEWER_SCRIPT, _SCRIPT_PATCHES)
    script_url = _write_asset(folder, "viewer.js", script)
    html_patches = {
        _VIEWER_SCRIPT: f"assets/{script_url}",
        "</head>": f'  <link rel="stylesheet" href="./assets/{style_url}">\n  </head>',
    }
    with atomic_file(folder / "index.html") as file:
        file.write(_read_patched(source / "index.html", html_patches).encode())


def open_server(folder: Path, port: int) -> ThreadingHTTPServer:
    """Return a web server for a site's folder. It listens on 127.0.0.1, so only this machine can reach it."""
    try:
        return ThreadingHTTPServer(("127.0.0.1", port), partial(_SiteHandler, directory=str(folder)))
    except (OSError, OverflowError) as error:
        raise UserError(f"Port {port} cannot be used: {error}. Give another --port, or 0 for any free one.") from None


def upload_to_nomic(samples: MapSamples, table: pa.Table, name: str, public: bool) -> str:
    """Upload the `sample_table` and the embeddings to Nomic Atlas. Returns a line that says where they went."""
    nomic = import_extra("nomic", "nomic", "--upload-nomic")
    for column in ("id", "text"):
        table = table.set_column(table.column_names.index(column), column, table[column].cast(pa.string()))
    embeddings = np.concatenate(list(samples.embeddings()))
    try:
        # If the name is taken, the client opens that dataset as it is, whatever `is_public` says.
        dataset = nomic.AtlasDataset(name, description="", unique_id_field="id", is_public=public)
        _check_nomic_dataset(dataset, public)
        dataset.add_data(data=table, embeddings=embeddings)
        # The client only logs a batch that was refused, as when the plan's limit is reached, so count what arrived.
        num_arrived = nomic.AtlasDataset(dataset_id=dataset.id).total_datums
        if num_arrived != len(table):
            raise UserError(
                f"Only {num_arrived:,} of {len(table):,} samples reached {dataset.identifier}.\n"
                "Check your plan's limit, delete that dataset on Nomic's site, and upload again."
            )
        dataset.create_index(name=name, modality="embedding")
    except UserError:
        raise
    except Exception as error:  # the client raises bare Exceptions
        raise UserError(f"Nomic Atlas did not take the upload: {error}\nThe local map is complete.") from None
    return f"Uploaded {len(table):,} samples to Nomic Atlas as the {_NOMIC_ACCESS[public]} dataset {dataset.identifier}"


class _SiteHandler(SimpleHTTPRequestHandler):
    extensions_map = {".js": "text/javascript", ".wasm": "application/wasm", ".md": "text/plain; charset=utf-8"}  # noqa: RUF012

    def send_head(self) -> BinaryIO | None:
        # Stop DNS rebinding: a page elsewhere could point a name of its own at 127.0.0.1, and read the samples.
        if urlsplit(f"//{self.headers.get('Host', '')}").hostname not in ("127.0.0.1", "localhost"):
            self.send_error(HTTPStatus.FORBIDDEN, "Open the map as localhost or 127.0.0.1")
            return None
        return super().send_head()

    def end_headers(self) -> None:
        self.send_header("Cache-Control", "no-store")  # the next map on this port has the same file names
        super().end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _write_asset(folder: Path, name: str, text: str) -> str:
    """Write a file into `assets/`. Returns a URL that changes with the text, so that no browser uses a stale copy."""
    with atomic_file(folder / "assets" / name) as file:
        file.write(text.encode())
    return f"{name}?{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _read_patched(path: Path, patches: dict[str, str]) -> str:
    """Return a file's text with each key replaced by its value. Each key must occur exactly once."""
    text = path.read_bytes().decode() if path.is_file() else ""
    for old, new in patches.items():
        if text.count(old) != 1:
            raise UserError(
                f"{path} is not as embedding-atlas {VIEWER_VERSION} published it.\n"
                f"Run: pip install --force-reinstall --no-deps embedding-atlas=={VIEWER_VERSION}"
            )
        text = text.replace(old, new)
    return text


def _check_nomic_dataset(dataset: Any, public: bool) -> None:
    """Upload only into an empty dataset that is exactly as public as the user asked."""
    is_public = dataset.meta.get("is_public")
    if is_public is None:
        raise UserError(f"Nomic Atlas does not say who can see {dataset.identifier}, so nothing was uploaded.")
    if is_public != public or dataset.total_datums:
        raise UserError(
            f"Nomic Atlas has a {_NOMIC_ACCESS[is_public]} dataset {dataset.identifier} of {dataset.total_datums:,} "
            f"samples, so nothing was uploaded.\n"
            f"For a new {_NOMIC_ACCESS[public]} one, give --upload-nomic another name."
        )
