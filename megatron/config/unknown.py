"""What to say of a key that has no fate. Following the advice must never lead to another model."""

from megatron.config import fates, retired
from megatron.config.keys import DOTTED_KEYS
from megatron.config.report import MOST_PROBLEMS_SHOWN, Report
from megatron.config.spelling import did_you_mean

_BETAS = "Use `optimizer.params.betas`."
# Keys that people bring from forks of GPT-NeoX, from Megatron-LM and from Hugging Face.
_FOREIGN = {
    "adam_beta1": _BETAS,
    "adam_beta2": _BETAS,
    "attention_type": "`num_kv_heads` alone says it: 1 for multiquery, fewer than the heads for groupedquery.",
    "decay_lr_to": "Set `min_lr` to that share of the peak rate.",
    "eval_batch_size": "Validation uses the batch of training, and `deepy eval` takes --batch_size.",
    "extends": "Only a file can extend another. Write it at the top of one.",
    "global_batch_size": "Use `train_batch_size`.",
    "learning_rate": "Use `optimizer.params.lr`.",
    "max_steps": "Use `train_iters`.",
    "micro_batch_size": "Use `train_micro_batch_size_per_gpu`.",
    "num_hidden_layers": "Use `num_layers`.",
    "num_key_value_heads": "Use `num_kv_heads`.",
    "rms_norm_eps": "Use `rms_norm_epsilon`.",
    "rope_theta": "Use `rotary_emb_base`.",
    "tensor_parallel_size": "Use `model_parallel_size`.",
    **dict.fromkeys(("r", "lora_r"), "Use `lora_rank`."),
    **dict.fromkeys(("target_modules", "lora_target_modules"), "Use `lora_targets`."),
    "tie_word_embeddings": "`no_weight_tying` says the opposite.",
    "vocab_size": "The tokenizer sets it; `padded_vocab_size` fixes the embedding's rows.",
    "warmup_steps": "Use `warmup_iters`.",
}
_NO_HINT = " Find its counterpart with `deepy check --keys`: without it, the model may differ."
KNOWN = {*DOTTED_KEYS, *fates.other_keys(), *retired.KEYS}


def refuse_unknown(key: str, report: Report) -> None:
    hint = _hint(key) if len(report.problems) < MOST_PROBLEMS_SHOWN else ""
    report.refuse(key, f"`{key[:80]}` is not a key of Deepy or GPT-NeoX.{hint}")


def _hint(key: str) -> str:
    if key in _FOREIGN:
        return f" {_FOREIGN[key]}"
    if key in KNOWN:
        return " Only --set takes dots. In a file, nest the blocks, as in `optimizer: {params: {lr: 1e-3}}`."
    block, _, name = key.rpartition(".")
    places = sorted(other for other in DOTTED_KEYS if other.rpartition(".")[2] == name)
    if name in places:
        return f" `{name}` belongs outside the block: check the indentation and the braces."
    siblings = (other.rpartition(".")[2] for other in KNOWN if other.rpartition(".")[0] == block)
    if hint := did_you_mean(name, siblings):
        return hint
    return f" It belongs in a block, as `{'` or `'.join(places)}`." if places else _NO_HINT
