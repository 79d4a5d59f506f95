import shutil

import pytest

from megatron import transfers
from megatron.storage import bucket as bucket_module
from tests.support.buckets import new_bucket, serving


@pytest.fixture(scope="package", params=["moto", pytest.param("minio", marks=pytest.mark.extended)])
def server(request, tmp_path_factory):
    with serving(request.param, tmp_path_factory.mktemp("server")) as port:
        yield request.param, port


@pytest.fixture(autouse=True)
def three_quick_tries(monkeypatch):
    for name in ("RETRY_SECONDS", "FIRST_CONTACT_RETRY_SECONDS", "MAX_BACKOFF_SECONDS"):
        monkeypatch.setattr(transfers, name, 0)
    transfers.resume_retries()


@pytest.fixture
def bucket(server, monkeypatch, tmp_path):
    monkeypatch.setattr(bucket_module, "RENEWAL_SECONDS", 0.2)
    monkeypatch.setattr(bucket_module, "EXPIRY_SECONDS", 1.0)
    monkeypatch.setenv("DEEPY_CACHE", str(tmp_path / "cache"))
    with new_bucket(*server, monkeypatch) as made:
        yield made


@pytest.fixture
def wipe_disk(tmp_path):
    def wipe():
        for path in filter(lambda path: path.is_dir(), tmp_path.iterdir()):
            shutil.rmtree(path)

    return wipe
