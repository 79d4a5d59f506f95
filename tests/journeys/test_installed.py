"""The quick start, from a wheel, outside the checkout, with no compiler and no write to the package."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.runs import AUSTEN, ROOT, metric

PACKAGED = ["setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE", "megatron", "configs", "requirements"]


def files_under(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    (folder / "source").mkdir()
    for name in PACKAGED:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / "source" / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        else:
            shutil.copy(ROOT / name, folder / "source")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder / "source"]
    subprocess.run(build, check=True, env={**os.environ, "CFLAGS": "-O0", "CXXFLAGS": "-O0"})
    (wheel,) = folder.glob("*.whl")
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"megatron"}
    install = ["install", "--quiet", "--no-deps", "--no-index", "--target", folder / "site", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return folder / "site"


def test_the_tiny_preset_learns_english(site, tmp_path):
    import transformers

    environment = {**os.environ, "PYTHONPATH": str(site), "PATH": "", "HF_HUB_OFFLINE": "1", "HOME": str(tmp_path)}
    environment["PYTHONDONTWRITEBYTECODE"] = "1"

    def run(*command):
        result = subprocess.run(
            [sys.executable, *command], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    where = "from megatron.paths import presets_dir; from megatron.data import helpers as h; "
    assert run("-c", where + "print(presets_dir(), h.__file__)").count(str(site)) == 2
    before = files_under(site)
    deepy = site / "bin" / "deepy"
    (tmp_path / "mine.txt").write_text("A document.\n" * 100)
    flags = ["--text-split", "line", "--tokenizer-type", "CharLevelTokenizer", "--append-eod"]
    assert "100 documents" in run(deepy, "preprocess", "--input", "mine.txt", "--output-prefix", "mine", *flags)
    output = run(deepy, "train", "tiny.yml", "--set", "train_iters=250")
    assert "numpy" not in output
    assert files_under(site) == before
    assert not list(tmp_path.rglob("*.so"))
    losses = metric(tmp_path / "runs" / "tiny", "valid/loss")
    assert losses[250] < losses[0] * 2 / 3

    run(deepy, "export", "--input_dir", "runs/tiny", "--output_dir", "exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    prompt = tokenizer("Elizabeth was", return_tensors="pt")
    tokens = model.generate(**prompt, min_new_tokens=40, max_new_tokens=40, do_sample=False, no_repeat_ngram_size=2)
    words = re.findall("[a-z]+", tokenizer.decode(tokens[0]).lower())
    known = set(re.findall("[a-z]+", AUSTEN.read_text().lower()))
    assert len(set(words)) > 12
    assert sum(word in known for word in words) > 0.85 * len(words)
