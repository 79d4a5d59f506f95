import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# The models are tiny and the test workers already fill the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# No test reaches a real bucket, or asks a cloud's metadata service for credentials.
for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
    del os.environ[name]
os.environ |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "AWS_EC2_METADATA_DISABLED": "true"}
os.environ |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}


def pytest_configure(config):
    # The other tests start more ranks than most machines have GPUs, and their bounds are those of a CPU.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU, and runs only under `make test-gpu`")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEEPY_CACHE", str(tmp_path_factory.getbasetemp() / "deepy-cache"))
        yield


@pytest.fixture
def heeded_hangups():
    """Under nohup, a test and its children would inherit "ignore"."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.fixture(scope="session")
def shared():
    """The folder of reference material beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "neox").is_dir():
        # GitHub's runners have only the clone.
        required = os.environ.get("CI") and not os.environ.get("GITHUB_ACTIONS")
        (pytest.fail if required else pytest.skip)("the reference material in ../shared is absent")
    return folder


@pytest.fixture(scope="session")
def neox_reference():
    """Files that GPT-NeoX itself wrote."""
    return Path(__file__).resolve().parent / "fixtures" / "neox"


@pytest.fixture(scope="session")
def hub_folder():
    """Downloads a model's files by name and returns their folder, or skips the test."""
    from huggingface_hub import snapshot_download

    def download(name, weights=True):
        patterns = ["*.json", "*.txt", "*.jinja", "*.model", *(["model*.safetensors"] if weights else [])]
        try:
            return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
        except OSError as error:
            pytest.skip(f"{name} cannot be downloaded: {error}")

    return download


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail, and returns its message."""
    from megatron.run.cli import main

    def run(*arguments):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == 1
        return capsys.readouterr().err.partition("error: ")[2]

    return run
