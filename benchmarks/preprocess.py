"""Times `deepy preprocess` against a plain `tokenizers.encode_batch` script, and checks that they write equal bytes.

    python -m benchmarks.preprocess --input corpus.jsonl --tokenizer tokenizer.json

Each is a whole process on all available cores. Memory is the peak sum over its processes, on a tenth of the input and
on all of it. Use real text that does not repeat: tokenizers cache the words that they have seen.
"""

import argparse
import filecmp
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def plain_script(corpus: str, tokenizer_file: str, prefix: str) -> None:
    """Tokenize `corpus` as a short script would. This is the baseline, which runs in a process of its own."""
    import numpy as np
    from tokenizers import Tokenizer

    from megatron.data.indexed import IndexedWriter, token_dtype

    tokenizer = Tokenizer.from_file(tokenizer_file)
    eod = tokenizer.token_to_id("<|endoftext|>")
    dtype = token_dtype(tokenizer.get_vocab_size())
    with open(corpus, encoding="utf-8") as lines, IndexedWriter(f"{prefix}_text_document", dtype) as writer:
        texts = filter(None, (json.loads(line)["text"] for line in lines))
        while batch := list(islice(texts, 1000)):
            documents = [[*encoding.ids, eod] for encoding in tokenizer.encode_batch(batch)]
            writer.add_many(np.fromiter(chain.from_iterable(documents), dtype), list(map(len, documents)))


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(command: list[str]) -> Cost:
    """Run a command, and sample the total resident memory of its processes until it ends."""
    import psutil

    started = time.perf_counter()
    cpu_before = children_cpu_seconds()
    peak = 0
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            root = psutil.Process(process.pid)
            peak = max(peak, sum(member.memory_info().rss for member in [root, *root.children(recursive=True)]))
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return Cost(time.perf_counter() - started, children_cpu_seconds() - cpu_before, peak)


def write_tenth(corpus: Path, target: Path) -> None:
    """Copy every tenth line of `corpus` to `target`."""
    with corpus.open("rb") as source, target.open("wb") as tenth:
        tenth.writelines(islice(source, 0, None, 10))


def measure_and_print(name: str, command: list[str], corpus: Path) -> Cost:
    cost = measure([*command, "--input", str(corpus)])
    megabytes = corpus.stat().st_size / 1e6
    print(f"{name:<14}{megabytes:>8.0f}{cost.seconds:>10.1f}{cost.cpu_seconds:>10.1f}{cost.peak_bytes / 1e6:>10.0f}")
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--input", required=True, type=Path, help="JSON Lines with a field `text`")
    parser.add_argument("--tokenizer", required=True, help="a tokenizer.json that has <|endoftext|>")
    parser.add_argument("--plain-prefix", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.plain_prefix:
        plain_script(args.input, args.tokenizer, args.plain_prefix)
        return

    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        tenth = Path(folder, "tenth.jsonl")
        write_tenth(args.input, tenth)
        deepy = [sys.executable, str(ROOT / "deepy.py"), "preprocess", "--vocab-file", args.tokenizer]
        deepy += ["--append-eod", "--workers", str(cores), "--output-prefix", f"{folder}/deepy"]
        plain = [sys.executable, "-m", "benchmarks.preprocess", "--tokenizer", args.tokenizer]
        plain += ["--plain-prefix", f"{folder}/plain"]
        print(f"{cores} cores\n{'':<14}{'MB':>8}{'seconds':>10}{'CPU s':>10}{'peak MB':>10}")
        tenth_cost = measure_and_print("deepy", deepy, tenth)
        deepy_cost = measure_and_print("deepy", deepy, args.input)
        plain_cost = measure_and_print("encode_batch", plain, args.input)
        for suffix in ("_text_document.bin", "_text_document.idx"):
            if not filecmp.cmp(f"{folder}/deepy{suffix}", f"{folder}/plain{suffix}", shallow=False):
                raise SystemExit(f"The two {suffix} files differ.")
    print("The bytes are identical.")
    wall_ratio = plain_cost.seconds / deepy_cost.seconds
    cpu_ratio = plain_cost.cpu_seconds / deepy_cost.cpu_seconds
    print(f"Speed: {wall_ratio:.1f}x in wall time, {cpu_ratio:.1f}x in CPU time")
    print(f"Peak memory at ten times the input: {deepy_cost.peak_bytes / tenth_cost.peak_bytes:.2f}x")


if __name__ == "__main__":
    main()
