"""The data and keys of runs whose stored positions are in tests/fixtures/half_done, one file for each version."""

import json
import shutil
from pathlib import Path

import numpy as np

from megatron.tokenizer.backends import ByteTokenizer
from megatron.tokenizer.pretrained import from_pretrained
from tests.support.sample_data import write_dataset
from tests.support.text_tools import SAMPLE_TOKENIZER

FIXTURE = Path(__file__).parents[1] / "fixtures" / "half_done"
CASES = ("folder", "whole folder", "examples", "pairs", "twice", "large")


def prepare(case):
    """Writes the case's data into the current folder, and returns its keys."""
    keys = {"train_iters": 6, "eval_iters": 1, "split": "3,1", "seq_length": 16, "tokenizer": ByteTokenizer()}
    if case == "large":
        tokens = (np.arange((1 << 24) + 4096, dtype=np.int32) % 251).astype(np.uint16)
        write_dataset("large", np.split(tokens, 4), np.uint16)
        return keys | {"data_path": "large", "seq_length": 4096, "tokenizer": None}
    if "folder" in case:
        Path("corpus").mkdir()
        for split in ("train", "test"):
            lines = [json.dumps({"text": f"This is {split} text {number}.<|endoftext|>"}) for number in range(20)]
            Path(f"corpus/{split}.jsonl").write_text("\n".join(lines))
        paths = {"data_path": "corpus"} if case == "folder" else {"train_data_paths": ["corpus"]}
        return keys | paths | {"tokenizer": from_pretrained(str(SAMPLE_TOKENIZER))}
    shutil.copytree(FIXTURE / "data", ".", dirs_exist_ok=True)  # as `deepy preprocess` wrote it with version 1
    tokens, labels = "d_chosen_document", "d_chosen_label_document"
    if case == "twice":
        return keys | {"train_data_paths": [tokens] * 2, "train_label_data_paths": [labels] * 2}
    keys |= {"data_path": tokens, "label_data_path": labels, "pack_impl": "unpacked"}
    if case == "pairs":
        keys |= {"neg_data_path": "d_rejected_document", "neg_label_data_path": "d_rejected_label_document"}
    return keys


def next_samples(splits):
    """The beginnings of the samples after step 3, and of a validation sample."""
    samples = [splits.train[position] for position in range(12, 18)]
    if splits.valid is not None:
        samples.append(splits.valid[0])
    return [(sample.labels * sample.loss_weights)[..., :16].astype(int).tolist() for sample in samples]
