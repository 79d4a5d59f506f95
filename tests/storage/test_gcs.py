"""`gs://` against a stand-in that fails as gcsfs does. No Google client runs."""

from typing import ClassVar

import fsspec
import pytest
from fsspec.registry import _registry

from megatron.storage.bucket import BucketError, BucketPath


class HttpError(Exception):
    def __init__(self, code):
        super().__init__(f"made to fail, {code}")
        self.code = code


class StandIn(fsspec.AbstractFileSystem):
    """The role objectAdmin may list a bucket's objects, but not read the bucket's own metadata."""

    protocol = "gs"
    cachable = False
    failures: ClassVar[list] = []
    chunk_sizes: ClassVar[list] = []

    def ls(self, path, detail=False):
        if path == "locked":
            raise OSError(f"Forbidden: b/{path}/o\nno storage.objects.list access")
        if path != "empty":
            raise FileNotFoundError(path)
        return []

    def info(self, path):
        if not self.ls(path):
            raise FileNotFoundError(path)

    def put_file(self, source, path, chunksize):
        if self.failures:
            raise self.failures.pop()
        self.chunk_sizes.append(chunksize)


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setitem(_registry, "gs", StandIn)


def test_only_a_missing_bucket_is_called_missing():
    BucketPath("gs://empty/run").require_bucket()
    BucketPath("gs://locked/run").require_bucket()
    with pytest.raises(BucketError, match="the bucket gs://missing does not exist"):
        BucketPath("gs://missing/run").require_bucket()
    with pytest.raises(BucketError, match=r"cannot be listed: Forbidden.*Check the credentials"):
        BucketPath("gs://locked").names()


def test_an_upload_has_parts_that_gcs_takes_and_survives_transient_failures(tmp_path):
    (tmp_path / "file").touch()
    path = BucketPath("gs://empty/file", 10_000_000)
    StandIn.failures[:] = [HttpError(503), TimeoutError()]
    path.upload(tmp_path / "file")
    assert StandIn.chunk_sizes[-1] % 2**18 == 0
    for lasting in (HttpError(401), OSError("Forbidden: file"), ValueError("Bad Request: file")):
        StandIn.failures[:] = [lasting]
        with pytest.raises(BucketError, match="Check the credentials"):
            path.upload(tmp_path / "file")
