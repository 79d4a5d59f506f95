"""The folder that an export or a mean goes to. It gains the whole result or nothing, and loses only an earlier one."""

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open

from megatron.checkpoint.huggingface.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, INDEX
from megatron.checkpoint.manifest import MANIFEST
from megatron.files import draft_for, remove_abandoned_drafts
from megatron.messages import UserError

FILE_LIST = "deepy_export_files"
"""The entry of each shard's metadata that lists the export's files. Saving the model again elsewhere drops it."""

_READ_WITH_TOKENIZER = (
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates",
)
# A folder is a model only while it has one of these.
_DESCRIPTIONS = (CONFIG, ADAPTER_CONFIG, MANIFEST)
# How earlier releases named the draft that a killed export leaves.
_EARLIER_DRAFTS = ".unfinished-export-" + "[0-9a-f]" * 8


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives an empty folder, whose files move into `folder` if the block ends without an error."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder.")
    inside = folder / "model"
    for target in (folder, inside):  # a killed attempt has its draft beside the folder if that did not exist yet
        remove_abandoned_drafts(target.parent, taken_over=target)
    for draft in folder.glob(_EARLIER_DRAFTS):
        shutil.rmtree(draft, ignore_errors=True)
    try:
        # On the same file system, so that moving the files takes no space and next to no time.
        with draft_for(inside if folder.is_dir() else folder) as staging:
            staging.mkdir()
            yield staging
            _publish(staging, folder)
    except (OSError, SafetensorError) as error:
        raise UserError(f"could not write {folder}: {error}. Free some space, or choose another folder.") from None


def check_room(folder: Path, files: Collection[str]) -> None:
    """Refuse a folder where the export would replace, or be read together with, files of another origin."""
    in_the_way = {*files, *_DESCRIPTIONS, INDEX, ADAPTER_WEIGHTS}
    in_the_way.update(path.name for path in folder.glob("model*.safetensors"))
    if "tokenizer_config.json" in files:
        in_the_way.update(_READ_WITH_TOKENIZER)
    replaceable = written_earlier(folder) - {MANIFEST}  # a mean is no export
    foreign = sorted(name for name in in_the_way - replaceable if (folder / name).exists())
    if foreign:
        raise UserError(
            f"{folder} holds files that no Deepy export wrote: {', '.join(foreign[:5])}.\n"
            "Choose another --output_dir, or move them away."
        )


def written_earlier(folder: Path) -> set[str]:
    """The names in `folder` that its weights list as written with them."""
    listed: set[str] = set()
    for path in folder.glob("*.safetensors"):
        try:
            with safe_open(path, framework="pt") as file:
                names = json.loads((file.metadata() or {}).get(FILE_LIST, "[]"))
            if path.name in names:  # a renamed copy is the user's
                listed.update(names)
        except (SafetensorError, OSError, ValueError, TypeError):
            continue
    return {path.name for path in folder.glob("*") if path.name in listed}


def _publish(staging: Path, folder: Path) -> None:
    if not folder.is_dir():
        staging.rename(folder)
        return

    def order_of_arrival(name: str) -> tuple[bool, bool]:
        return name in _DESCRIPTIONS, not name.endswith(".safetensors")

    # The description goes first and comes last, so that a mix of two results never loads. The weights go last and
    # come first, so that whatever a kill leaves is still listed as Deepy's own.
    for name in sorted(written_earlier(folder), key=order_of_arrival, reverse=True):
        if (folder / name).is_dir():
            shutil.rmtree(folder / name)
        else:
            (folder / name).unlink()
    for name in sorted((path.name for path in staging.iterdir()), key=order_of_arrival):
        (staging / name).replace(folder / name)
