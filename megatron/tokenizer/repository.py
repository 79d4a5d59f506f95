"""The files of a Hugging Face model or tokenizer: in a folder, or in one commit on the hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron.messages import UserError, notice
from megatron.paths import local_path
from megatron.transfers import transferring

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", re.ASCII)
"""A hub id, and after an @ perhaps a branch, a tag or a commit."""
_FIRST_FILES = ["config.json", "tokenizer_config.json", "tokenizer.json"]
_DECISIVE_FILES = ("tokenizer_config.json", "chat_template.jinja")  # the end token and the template


class Repository:
    """Files on the hub are downloaded into `folder` when they are first asked for.

    They all come from the commit that the name stood for at the start. That commit's list of files decides which ones
    exist, so a download that fails is an error, and never a file that the model lacks.
    """

    def __init__(self, name: str, on_hub: bool = False) -> None:
        self.name, self.folder = name, local_path(name)
        self.commit: str | None = None
        self._on_hub: set[str] = set()
        self._id, _, revision = name.partition("@")
        if on_hub:
            with _asking_hub(f"{name} is no file or folder in {Path.cwd()}, and the Hugging Face hub did not give it"):
                self.folder = _snapshot(self._id, revision or None)
                self.commit = self.folder.name
                self._on_hub = _list_files(self._id, self.commit)

    def find(self, file: str) -> Path | None:
        if file not in self._on_hub:
            return self.folder / file if (self.folder / file).is_file() else None
        from huggingface_hub import hf_hub_download, is_offline_mode

        if is_offline_mode() and not (self.folder / file).is_file():
            if file in _DECISIVE_FILES:
                raise UserError(
                    f"HF_HUB_OFFLINE is set, and the cache lacks {file} of {self.name}, which decides its tokens.\n"
                    "Run this once without HF_HUB_OFFLINE, or give a folder."
                )
            notice(f"HF_HUB_OFFLINE is set, so this does without {file} of {self.name}, which is not in the cache")
            self._on_hub.remove(file)
            return None
        with _asking_hub(f"the Hugging Face hub did not give {file} of {self.name}"):
            return Path(hf_hub_download(self._id, file, revision=self.commit))

    def require(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise UserError(f"{self.name} lacks {file}. Copy or download the model again.")
        return path

    def find_all(self, pattern: str) -> list[Path]:
        for file in sorted(self._on_hub):
            if Path("/", file).match(f"/{pattern}"):
                self.find(file)
        return sorted(self.folder.glob(pattern))


def _snapshot(name: str, revision: str | None) -> Path:
    """A folder of the client's cache, which is named after its commit."""
    from huggingface_hub import snapshot_download, utils

    class Silent(utils.tqdm):  # the files are small, and usually cached
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "disable": True})

    return Path(snapshot_download(name, revision=revision, allow_patterns=_FIRST_FILES, tqdm_class=Silent))


def _list_files(name: str, commit: str) -> set[str]:
    from huggingface_hub import errors, get_cached_repo_tree, list_repo_files

    try:
        return {file.path for file in get_cached_repo_tree(name, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:
        pass  # the hub gave no list, and the snapshot is one that another program filled file by file
    try:
        return set(list_repo_files(name, revision=commit))
    except errors.HfHubHTTPError:
        raise
    except Exception:  # offline mode, or one of the HTTP library's errors for a lack of network
        notice(f"the hub is out of reach, so {name} is taken to have only the files that are in the cache")
        return set()


@contextmanager
def _asking_hub(failure: str) -> Iterator[None]:
    try:
        with transferring():
            yield
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", 0)
        if status == 429 or status >= 500:
            raise UserError(
                f"{failure}: it answered with status {status}.\nTry again later, or give a folder."
            ) from None
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"{failure}: {reason}\n"
            "Check the name. For a gated model run `hf auth login`; without a network, give a folder."
        ) from None
