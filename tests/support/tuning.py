"""A tiny chat model, preference data for it, and runs whose updates are their gradients."""

import numpy as np
import torch

from megatron.plan.resolve import build_run_splits, resolve_run
from megatron.plan.settings import settings_for
from tests.support.hf_models import random_model
from tests.support.runs import AUSTEN, TINY
from tests.support.text_tools import CHATML, chat_tokenizer, preprocess, write_jsonl

RATE = 0.05
FROM_THE_MODEL = dict.fromkeys(TINY) | {
    "finetune": True,
    "seq_length": 64,
    "split": "1",
    "num_workers": 0,
    "optimizer": {"type": "SGD", "params": {"lr": RATE}},
    "lr_decay_style": "constant",
    "warmup": 0,
    "weight_decay": 0,
    "gradient_clipping": 0,
    "train_iters": 2,
    "train_batch_size": 6,
    "train_micro_batch_size_per_gpu": 2,
    "extra_save_iters": [0, 1],
    "log_interval": 1,
    "peak_theoretical_tflops": 0.1,
}


def save_chat_model(folder, family="llama", **settings):
    chat_tokenizer(folder, CHATML)
    ids = {"bos_token_id": 2048, "eos_token_id": 2050}
    random_model(family, vocab_size=2051, **ids, **settings).save_pretrained(folder)
    return folder


def preference_records(count=24):
    """Prompts and responses of uneven lengths, with the fields of TRL's pairs and of its rated examples."""
    words, generator = AUSTEN.read_text().split()[1000:], np.random.default_rng(0)

    def turn(role):
        start = generator.integers(5000)
        return [{"role": role, "content": " ".join(words[start : start + generator.integers(1, 7)])}]

    pairs = [{"prompt": turn("user"), "chosen": turn("assistant"), "rejected": turn("assistant")} for _ in range(count)]
    return [pair | {"completion": pair["chosen"], "label": number % 3 > 0} for number, pair in enumerate(pairs)]


def write_preference_data(folder, model):
    """The keys of a run, by its `train_impl`."""
    records, flags = preference_records(), ["--vocab-file", model, "--prompt-field", "prompt"]
    source = write_jsonl(folder / "preferences.jsonl", records)
    assert preprocess(source, folder / "p", *flags, "--chosen-field", "chosen", "--rejected-field", "rejected") == 0
    assert preprocess(source, folder / "r", *flags, "--response-field", "completion", "--reward-field", "label") == 0
    common = FROM_THE_MODEL | {"load": model}
    examples = {"data_path": folder / "r_text_document"}
    return {
        "normal": common | examples | {"label_data_path": folder / "r_text_label_document", "pack_impl": "unpacked"},
        "dpo": common | {"train_impl": "dpo", "data_path": folder / "p", "dpo_beta": 0.3},
        "rm": common | {"train_impl": "rm", "data_path": folder / "p", "z_loss": 0.02},
        "kto": common | examples | {"train_impl": "kto", "kto_beta": 0.3, "kto_undesirable_weight": 1.5},
    }


def documents_of_steps(run_folder):
    """For each step of a run, the documents of its samples."""
    run = resolve_run(settings_for("train", [f"{run_folder}.yml"], [f"save={run_folder}-unused"]))
    size, steps = run.config.training.train_batch_size, run.config.training.train_iters
    train = build_run_splits(run.config, run.tokenizer, None, size).train
    return np.reshape([train.origin(at).row.excerpts[0].document for at in range(size * steps)], (steps, size)).tolist()


def descend(model, loss):
    loss.backward()
    with torch.no_grad():
        for parameter in (parameter for parameter in model.parameters() if parameter.grad is not None):
            parameter.sub_(parameter.grad, alpha=RATE).grad = None


def assert_same_gradients(ours, theirs):
    """Both have descended from the same weights, so a difference over the rate is one of gradients."""
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4 * RATE, rtol=0)
