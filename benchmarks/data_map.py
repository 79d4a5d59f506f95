"""Measures the time and peak memory of `deepy map`, at a given number of samples and at a tenth of it.

    python -m benchmarks.data_map --input corpus.jsonl [--samples 100000] [--layout both]

The texts are real, but the scores are synthetic so that no GPU is needed: an embedding is a random projection of the
text's TF-IDF vector, and a loss is the mean rarity of its words. Neither changes what the map has to compute.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
SAMPLES_PER_PART = 2000


def write_scores(name: str, folders: dict[Path, int], count: int, width: int) -> None:
    """Write score folders for the first `count` records of `name`. `folders` maps each to its stride over them."""
    import pyarrow as pa
    from sklearn.feature_extraction.text import TfidfVectorizer

    from megatron.jobs.scoring.folder import EMBEDDING, OWN_COLUMNS, InputEntry, Manifest, start_or_resume, write_part
    from megatron.text.readers import read_records

    records = list(islice(read_records([name]), count))
    if len(records) < count:
        sys.exit(f"{name} has only {len(records):,} records.")
    vectorizer = TfidfVectorizer(max_features=30_000, sublinear_tf=True, dtype=np.float32)
    words = vectorizer.fit_transform(record.text("text")[:1000] for record in records)
    embeddings = words @ np.random.default_rng(0).standard_normal((words.shape[1], width), np.float32)
    sizes = words.getnnz(1).clip(1)
    losses = (words > 0) @ vectorizer.idf_ / sizes
    rows = []
    for number, (record, size, loss) in enumerate(zip(records, sizes, losses, strict=True)):
        row = {
            "id": number,
            "text": record.text("text"),
            "source": str(record.fields.get("source", name)),
            "split": "train",
            "token_count": size,
            "counted_tokens": size,
            "cut_tokens": 0,
            "loss": loss,
        }
        rows.append(row)

    for folder, stride in folders.items():
        parts = np.array_split(np.arange(0, count, stride), max(count // stride // SAMPLES_PER_PART, 1))
        manifest = Manifest(
            model="synthetic",
            inputs=[InputEntry(name=name)],
            fingerprints=dict.fromkeys(("model", "input", "tokens"), "synthetic"),
            options={"pooling": "mean"},
            columns=[],
            part_samples=list(map(len, parts)),
        )
        for number in start_or_resume(folder, manifest):
            table = pa.Table.from_pylist([rows[index] for index in parts[number]], pa.schema(OWN_COLUMNS))
            vectors = pa.FixedSizeListArray.from_arrays(embeddings[parts[number]].ravel(), width)
            write_part(folder, number, table.append_column(EMBEDDING, vectors))


def measure(scores: Path, layout: str) -> str:
    """Run `deepy map`, and return its wall seconds, CPU seconds and peak MiB as table cells."""
    started = time.perf_counter()
    command = [sys.executable, str(ROOT / "deepy.py"), "map", str(scores), "--layout", layout]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    if status:
        sys.exit(1)
    wall = time.perf_counter() - started
    cpu = usage.ru_utime + usage.ru_stime
    return f"{wall:.0f} | {cpu:.0f} | {usage.ru_maxrss / 1024:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--input", required=True, help="records with a `text` field")
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--width", type=int, default=576, help="of an embedding (default: SmolLM2-135M's)")
    parser.add_argument("--layout", default="model", choices=("model", "sentence", "both"))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder in which to leave the scores and maps")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        parent = Path(args.keep or scratch)
        folders = {parent / "tenth": 10, parent / "all": 1}
        # Written in a process of its own, because a child's peak memory starts at its parent's size.
        writer = multiprocessing.Process(target=write_scores, args=(args.input, folders, args.samples, args.width))
        writer.start()
        writer.join()
        if writer.exitcode:
            sys.exit(1)
        print("| samples | wall s | CPU s | peak MiB |\n|---|---|---|---|")
        for folder, stride in folders.items():
            print(f"| {args.samples // stride:,} | {measure(folder, args.layout)} |", flush=True)


if __name__ == "__main__":
    main()
