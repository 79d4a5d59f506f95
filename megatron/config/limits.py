"""The largest input that is taken, so that a slip of the keyboard costs neither minutes nor all the memory.

docs/configuration.md states these limits.
"""

MAX_FILES = 256
MAX_BYTES = 4 * 2**20  # of one file
MAX_TOTAL_BYTES = 8 * 2**20
MAX_DEPTH = 16
MAX_KEY_LENGTH = 256  # with the blocks that it is in
# These two hold for all files together, and an alias counts as all that it stands for.
MAX_VALUES = 200_000
MAX_CHARACTERS = 32 * 2**20
MAX_RANKS = 2**20
SMALLEST_LOG_FACTOR = 1.001  # each step multiplies its way up from 1 to learn whether it saves

LARGEST_NUMBER = 2**63 - 1
_KEYS_BY_LIMIT = {
    127: "fp16.initial_scale_power",  # the scale is an fp32 number
    2**10: "expansion_factor num_workers num_gpus",
    2**12: "num_attention_heads num_kv_heads model_parallel_size context_parallel_size moe_expert_parallel_size",
    10_000: "num_layers pipe_parallel_size moe_expert_interval moe_first_layer",
    2**16: "head_dim num_nodes eval_position_buckets moe_num_experts moe_top_k moe_num_groups moe_top_groups lora_rank",
    2**20: "hidden_size mlp_multiple_of make_vocab_size_divisible_by rope_scaling.factor",
    2**24: """ffn_hidden_size intermediate_size padded_vocab_size moe_ffn_hidden_size moe_shared_ffn_hidden_size
        train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps""",
    2**27: "seq_length",
    10**9: "hang_timeout_minutes",
}
LARGEST = {key: limit for limit, keys in _KEYS_BY_LIMIT.items() for key in keys.split()}
