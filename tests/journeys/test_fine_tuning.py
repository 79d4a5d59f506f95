"""Fine-tuning on prompts and responses, against `transformers`."""

import json
from itertools import islice

import pytest
import torch

from megatron.data.indexed import IndexedDataset
from megatron.run.cli import main
from tests.support.ranks import train_in_turn
from tests.support.runs import TINY, metric, train, write_config
from tests.support.text_tools import chat_tokenizer, preprocess, write_jsonl

NO_ARCHITECTURE = dict.fromkeys(
    ["num_layers", "hidden_size", "num_attention_heads", "max_position_embeddings", "pos_emb", "tokenizer_type"]
)


def prepare(folder, name, records, tokenizer, length):
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    arguments = ["--input", folder / f"{name}.jsonl", "--output-prefix", folder / name, "--vocab-file", tokenizer]
    arguments += ["--prompt-field", "question", "--response-field", "answer", "--max-length", length, "--workers", 1]
    assert main(["preprocess", *map(str, arguments)]) == 0
    return [str(folder / f"{name}_text_document")], [str(folder / f"{name}_text_label_document")]


def response_loss(model, data):
    """The mean over all response tokens, from `transformers` run on one example at a time."""
    tokens, labels = (IndexedDataset(paths[0]) for paths in data)
    total = count = 0
    with torch.no_grad():
        for number in range(len(tokens)):
            ids, targets = (torch.tensor(dataset[number].astype("int64"))[None] for dataset in (tokens, labels))
            counted = int((targets[0, 1:] != -100).sum())
            total, count = total + model(input_ids=ids, labels=targets).loss.item() * counted, count + counted
    return total / count


def data_keys(train_data, valid_data=(None, None)):
    names = ["train_data_paths", "train_label_data_paths", "valid_data_paths", "valid_label_data_paths"]
    keys = dict(zip(names, [*train_data, *valid_data], strict=True))
    return {**NO_ARCHITECTURE, **keys, "data_path": None, "split": None, "text_split": None, "finetune": True}


def test_packed_and_padded_batches_give_the_loss_of_transformers(tmp_path):
    import transformers

    vocabulary = {"tokenizer_type": "HFTokenizer", "vocab_file": "preset:sample/tokenizer.json"}
    base = train(tmp_path / "base", **vocabulary, max_position_embeddings=64, train_iters=4, init_method_std=0.2)
    assert main(["export", "--input_dir", str(base), "--output_dir", str(tmp_path / "hf")]) == 0
    # Four examples of unequal response length fill a sample of 64 tokens, so 8 examples are 2 packed samples.
    words = ["it", "was", "not", "to", "be", "so", "for", "her", "and", "him", "at", "all"]
    records = [{"question": " ".join(words[: n + 1]), "answer": " ".join(words[n + 1 :])} for n in range(8)]
    data = prepare(tmp_path, "pairs", records, tmp_path / "hf", 64)
    assert set(IndexedDataset(data[0][0]).sizes) <= {14, 15, 16}
    expected = response_loss(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), data)

    common = {**data_keys(data), "load": tmp_path / "hf", "seq_length": 64, "train_iters": None, "train_epochs": 1}
    padded = {**common, "pack_impl": "unpacked", "train_batch_size": 8}
    packed = {**common, "pack_impl": "pack_until_overflow", "document_masking": True, "train_batch_size": 2}
    micro = "train_micro_batch_size_per_gpu"
    runs = [
        train(tmp_path / f"run{number}", **keys, **{micro: size})
        for number, (keys, size) in enumerate([(padded, 8), (padded, 1), (packed, 2), (packed, 1)])
    ]
    runs += [tmp_path / "padded-on-two", tmp_path / "packed-on-two"]
    train_in_turn(2, [write_config(runs[-2], **padded), write_config(runs[-1], **packed, **{micro: 1})])
    assert [metric(run, "train/loss") for run in runs] == [{1: pytest.approx(expected, abs=1e-5)}] * 6
    norms = [metric(run, "train/grad_norm")[1] for run in runs]
    assert norms == pytest.approx([norms[0]] * 6, rel=1e-5)


def test_a_base_model_tuned_on_an_instruct_tokenizers_chats_stops(tmp_path):
    import transformers

    chat_tokenizer(tmp_path / "base-tokenizer", None, eos="<|endoftext|>")
    instruct = chat_tokenizer(tmp_path / "instruct")
    vocabulary = {"tokenizer_type": "HFTokenizer", "vocab_file": tmp_path / "base-tokenizer"}
    (tmp_path / "text.txt").write_text("It is a truth universally acknowledged.\n\n" * 40)
    base = train(tmp_path / "base", **vocabulary, data_path=tmp_path / "text.txt", train_iters=1, eval_iters=0)
    assert main(["export", "--input_dir", str(base), "--output_dir", str(tmp_path / "hf")]) == 0
    chat = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "It is so."}]
    flags = ["--vocab-file", tmp_path / "instruct", "--messages-field", "messages"]
    assert preprocess(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat}] * 4), tmp_path / "a", *flags) == 0

    keys = data_keys(([str(tmp_path / "a_messages_document")], [str(tmp_path / "a_messages_label_document")]))
    keys |= {
        "load": tmp_path / "hf",
        "pack_impl": "unpacked",
        "train_batch_size": 2,
        "train_iters": 40,
        "eval_iters": 0,
    }
    keys |= {"optimizer": {"type": "Adam", "params": {"lr": 0.02}}, "log_interval": 20, "exit_interval": 20}
    train(tmp_path / "run", **keys | vocabulary)
    # The checkpoint holds the layout, though the config names the base tokenizer and a copy has lost the description.
    (tmp_path / "a_messages_document.deepy.json").unlink()
    run = train(tmp_path / "run", **keys | vocabulary)
    assert list(metric(run, "train/loss")) == [20, 40]
    assert main(["export", "--input_dir", str(run), "--output_dir", str(tmp_path / "tuned")]) == 0

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    assert (tokenizer.chat_template, tokenizer.eos_token) == (instruct.chat_template, "<|end|>")
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    written = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(written) == "It is so.<|end|>"


@pytest.mark.extended
def test_smollm2_lowers_its_held_out_response_loss(shared, hub_folder, tmp_path):
    import transformers

    def examples(gsm8k, self_instruct, count):
        with open(shared / "corpora" / gsm8k) as sums, open(shared / "corpora" / self_instruct) as tasks:
            records = [json.loads(line) for line in islice(sums, count)]
            for task in map(json.loads, islice(tasks, count)):
                question = f"{task['instruction']}\n\n{task['instances'][0]['input']}".strip()
                records.append({"question": question, "answer": task["instances"][0]["output"]})
        return records

    base = hub_folder("HuggingFaceTB/SmolLM2-135M")
    train_data = prepare(
        tmp_path, "train", examples("gsm8k_train.jsonl", "self_instruct_seed_tasks.jsonl", 32), base, 192
    )
    held_out = prepare(
        tmp_path, "valid", examples("gsm8k_test.jsonl", "self_instruct_user_oriented.jsonl", 8), base, 192
    )
    keys = {"load": base, "seq_length": 192, "pack_impl": "unpacked", "document_masking": True, "train_iters": None}
    keys |= {"train_epochs": 1, "train_batch_size": 4, "eval_at_start": True, "eval_iters": 4, "gradient_clipping": 1}
    keys["optimizer"] = {**TINY["optimizer"], "params": {"lr": 1e-4}}
    run = train(tmp_path / "run", **data_keys(train_data, held_out), **keys)
    assert main(["export", "--input_dir", str(run), "--output_dir", str(tmp_path / "tuned")]) == 0
    before, after = (
        response_loss(transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), held_out)
        for model in (base, tmp_path / "tuned")
    )
    print(f"held-out response loss: {before:.4f} before, {after:.4f} after")
    assert list(metric(run, "valid/loss").values()) == pytest.approx([before, after], abs=1e-4)
    assert after < 0.95 * before
