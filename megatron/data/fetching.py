"""Brings the data that a config names in a bucket into the cache."""

import glob
import re
from pathlib import Path

from megatron.config.schema.data import DataConfig
from megatron.config.schema.objectives import RECORD_END
from megatron.data.description import description_names
from megatron.messages import UserError
from megatron.paths import cache_dir, is_url
from megatron.storage.bucket import BucketPath
from megatron.storage.cache import cached_path, fetch_file, fetch_folder, fetch_in_parallel


def local_names(paths: list[str], config: DataConfig) -> dict[str, str]:
    """For each path, one on this machine that means the same."""
    urls, cache = list(filter(is_url, paths)), cache_dir(config.data_cache_dir)
    copies = fetch_in_parallel(lambda url: _fetch(BucketPath(url.rstrip("/")), cache, config), urls)
    return {path: path for path in paths} | dict(zip(urls, copies, strict=True))


def _fetch(remote: BucketPath, cache: Path, config: DataConfig) -> str:
    prefix = re.sub(r"\.(bin|idx)$", "", remote.url)
    if _fetch_dataset(prefix, cache):
        if config.precompute_model_name and BucketPath(f"{prefix}_{config.precompute_model_name}.idx").is_file():
            _fetch_dataset(f"{prefix}_{config.precompute_model_name}", cache)
            fetch_file(BucketPath(f"{prefix}_{config.precompute_model_name}{RECORD_END}"), cache)
        return str(cached_path(BucketPath(prefix), cache))
    if (file := fetch_file(remote, cache)).is_file():
        return str(file)
    if wildcard := re.fullmatch(r"([^*?[]+)/([^/]*[*?[].*)", remote.url):
        if folder := fetch_folder(BucketPath(wildcard[1]), cache, wildcard[2]):
            return f"{glob.escape(str(folder))}/{wildcard[2]}"
    elif any(name.endswith(".idx") for name in remote.names()):
        raise UserError(f"{remote} is a folder of datasets. Name each by its prefix, without .bin or .idx.")
    elif folder := fetch_folder(remote, cache):
        return str(folder)
    remote.require_bucket()
    raise UserError(f"{remote} does not exist: there is no such .bin/.idx pair, file or folder.")


def _fetch_dataset(prefix: str, cache: Path) -> bool:
    # Both are looked at, so that no old copy of either is left to be taken for the data.
    found = [fetch_file(BucketPath(f"{prefix}.{ending}"), cache).is_file() for ending in ("idx", "bin")]
    if all(found):
        for name in description_names(prefix):
            fetch_file(BucketPath(name), cache)
    elif any(found):
        raise UserError(f"{prefix}.{'bin' if found[0] else 'idx'} does not exist. A dataset needs both of its files.")
    return all(found)
