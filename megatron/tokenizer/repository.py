"""Access to the files of a Hugging Face model or tokenizer, in a local folder or in one commit on the hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron.messages import UserError, notice
from megatron.paths import local_path
from megatron.transfers import transferring

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", re.ASCII)
"""A hub id, optionally followed by @ and a branch, a tag or a commit."""

_PREFETCHED_FILES = ["config.json", "tokenizer_config.json", "tokenizer.json"]
# These set the EOS token and the chat template, so offline mode must not go on without them.
_ESSENTIAL_FILES = ("tokenizer_config.json", "chat_template.jinja")


class Repository:
    """A folder of model files. Files on the hub are downloaded into `folder` on first use.

    They all come from the commit that the name resolved to at the start. That commit's file list determines which ones
    exist, so a failed download raises an error and is never mistaken for a file that the model lacks.
    """

    def __init__(self, name: str, on_hub: bool = False) -> None:
        self.name = name
        self.folder = local_path(name)
        self.commit: str | None = None
        self._hub_files: set[str] = set()
        self._repo_id, _, revision = name.partition("@")
        if on_hub:
            with _hub_request(f"{name} is no file or folder in {Path.cwd()}, and the Hugging Face hub did not give it"):
                self.folder = _download_snapshot(self._repo_id, revision or None)
                self.commit = self.folder.name
                self._hub_files = _list_hub_files(self._repo_id, self.commit)

    def find(self, file: str) -> Path | None:
        """Return the local path of a file, downloading it if necessary, or None if the repository lacks it."""
        path = self.folder / file
        if file not in self._hub_files:
            return path if path.is_file() else None
        from huggingface_hub import hf_hub_download, is_offline_mode

        if is_offline_mode() and not path.is_file():
            if file in _ESSENTIAL_FILES:
                raise UserError(
                    f"HF_HUB_OFFLINE is set, and the cache lacks {file} of {self.name}, which decides its tokens.\n"
                    "Run this once without HF_HUB_OFFLINE, or give a folder."
                )
            notice(f"HF_HUB_OFFLINE is set, so this does without {file} of {self.name}, which is not in the cache")
            self._hub_files.remove(file)
            return None
        with _hub_request(f"the Hugging Face hub did not give {file} of {self.name}"):
            return Path(hf_hub_download(self._repo_id, file, revision=self.commit))

    def require(self, file: str) -> Path:
        """Return the local path of a file that must exist."""
        path = self.find(file)
        if path is None:
            raise UserError(f"{self.name} lacks {file}. Copy or download the model again.")
        return path

    def find_all(self, pattern: str) -> list[Path]:
        """Return the local paths of all files that match a glob, downloading them if necessary."""
        for file in sorted(self._hub_files):
            if Path("/", file).match(f"/{pattern}"):  # the leading slash anchors the pattern
                self.find(file)
        return sorted(self.folder.glob(pattern))


def _download_snapshot(repo_id: str, revision: str | None) -> Path:
    """Return the revision's folder in the hub client's cache. The folder is named after its commit."""
    from huggingface_hub import snapshot_download, utils

    class NoProgressBar(utils.tqdm):  # the files are small, and usually cached
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})

    folder = snapshot_download(repo_id, revision=revision, allow_patterns=_PREFETCHED_FILES, tqdm_class=NoProgressBar)
    return Path(folder)


def _list_hub_files(repo_id: str, commit: str) -> set[str]:
    """Return the paths of all files in a commit, from the client's cache if possible."""
    from huggingface_hub import errors, get_cached_repo_tree, list_repo_files

    try:
        return {file.path for file in get_cached_repo_tree(repo_id, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:
        pass  # the hub gave no list, and another program filled this snapshot file by file
    try:
        return set(list_repo_files(repo_id, revision=commit))
    except errors.HfHubHTTPError:
        raise
    except Exception:  # offline mode, or one of the HTTP library's connection errors
        notice(f"the hub is out of reach, so {repo_id} is taken to have only the files that are in the cache")
        return set()


@contextmanager
def _hub_request(failure: str) -> Iterator[None]:
    """Mark the block as a transfer, and turn its errors into a UserError that starts with `failure`."""
    try:
        with transferring():
            yield
    except Exception as error:  # the hub's client also raises the errors of its HTTP library
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", 0)
        if status == 429 or status >= 500:  # rate limited, or a server error
            raise UserError(
                f"{failure}: it answered with status {status}.\nTry again later, or give a folder."
            ) from None
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"{failure}: {reason}\n"
            "Check the name. For a gated model run `hf auth login`; without a network, give a folder."
        ) from None
