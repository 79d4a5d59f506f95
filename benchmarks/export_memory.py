"""Compares the peak memory and time of `deepy export` with loading and saving the same model in `transformers`."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Reading one tensor also downloads the model, before the other rows are measured.
OPEN_MODEL_SCRIPT = (
    "from megatron.checkpoint.opening import open_model; import sys; open_model(sys.argv[1]).read('final_norm.weight')"
)
TRANSFORMERS_SCRIPT = (
    "import sys, torch, transformers; "
    "transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).save_pretrained(sys.argv[2])"
)


def measure(*arguments: str) -> tuple[float, float]:
    """Run Python with `arguments`, and return its peak resident GB and its CPU seconds."""
    process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return usage.ru_maxrss * 1024 / 1e9, usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-410m", help="a Hugging Face folder or hub id")
    model = parser.parse_args().model
    rows = {"opening the model": measure("-c", OPEN_MODEL_SCRIPT, model)}
    with tempfile.TemporaryDirectory() as folder:
        rows["deepy export"] = measure(
            "deepy.py", "export", "--input_dir", model, "--output_dir", folder, "--precision", "fp32"
        )
        size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
    with tempfile.TemporaryDirectory() as folder:
        rows["transformers"] = measure("-c", TRANSFORMERS_SCRIPT, model, folder)
    print(f"{model}: {size / 1e9:.2f} GB of fp32 weights written")
    transformers_peak, _ = rows["transformers"]
    for name, (peak, seconds) in rows.items():
        print(f"{name:<18} peak {peak:.2f} GB ({peak / transformers_peak:.2f}x), {seconds:.1f} CPU seconds")


if __name__ == "__main__":
    main()
