"""Embedding Atlas's viewer, with the jobs that its settings do not reach handed to `page.js`."""

import hashlib
import shutil
from importlib import resources
from pathlib import Path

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
