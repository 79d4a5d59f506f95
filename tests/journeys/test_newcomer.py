"""A GPT-NeoX tutorial, followed to the letter."""

import shutil
import subprocess
import sys

import torch

from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from tests.support.runs import AUSTEN, ROOT, metric

PREPROCESS = (
    "--input wiki.txt --output-prefix ./work/mydataset --vocab ./work/vocab.json --merge-file ./work/merges.txt "
    "--dataset-impl mmap --tokenizer-type GPT2BPETokenizer --append-eod"
)
SHRUNK = ["train_iters=3", "lr_decay_iters=3", "num_layers=1", "hidden_size=32", "seq_length=32"]


def test_from_a_text_file_to_generating_in_transformers(shared, hub_folder, tmp_path):
    import transformers

    def run(script, *arguments):
        result = subprocess.run(
            [sys.executable, ROOT / script, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    (tmp_path / "work").mkdir()
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(hub_folder("openai-community/gpt2", weights=False) / name, tmp_path / "work")
    (tmp_path / "wiki.txt").write_bytes(AUSTEN.read_bytes()[:50_000])
    assert "--text-split" in run("tools/datasets/preprocess_data.py", *PREPROCESS.split())

    config = shared / "neox" / "walkthrough_19M.yml"
    output = run("deepy.py", "train.py", config, *(f"--set={key}" for key in SHRUNK))
    (empty_split,) = [note for note in output.split("note:") if "validation" in note]
    assert "--text-split" in empty_split
    assert list(metric(tmp_path / "logs", "train/loss")) == [3]
    assert list((tmp_path / "tensorboard").rglob("events.*"))

    step = "./work/19M_checkpoints/global_step3"
    run("tools/ckpts/convert_neox_to_hf.py", "--input_dir", step, "--config_file", config, "--output_dir", "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf", dtype=torch.float32)
    tokens = model.generate(**tokenizer("It is a truth", return_tensors="pt"), max_new_tokens=5, min_new_tokens=5)
    assert tokenizer.decode(tokens[0]).startswith("It is a truth")
    torch.testing.assert_close(model(tokens).logits, load_model(open_model(tmp_path / step))(tokens), atol=1e-4, rtol=0)
