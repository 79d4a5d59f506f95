"""One `Family` table for each architecture of `transformers`. CONTRIBUTING.md says how to add one."""

from megatron.checkpoint.huggingface.families import dense, moe

WIDELY_SUPPORTED = (dense.GPT_NEOX, dense.LLAMA, dense.MISTRAL, dense.QWEN2, dense.GPT_J, dense.GPT_2)
"""Most other programs read these too, so an export prefers them."""

_NEWER = (
    dense.QWEN3,
    dense.GEMMA2,
    dense.GEMMA3,
    dense.OLMO2,
    dense.OLMO3,
    dense.PHI3,
    dense.SMOLLM3,
    moe.MIXTRAL,
    moe.QWEN2_MOE,
    moe.QWEN3_MOE,
    moe.OLMOE,
    moe.DEEPSEEK_V3,
    dense.MAMBA,
    dense.QWEN3_5,
    moe.QWEN3_5_MOE,
)

FAMILIES = {family.model_type: family for family in (*WIDELY_SUPPORTED, *_NEWER)}
"""By `model_type`. Among families that fit a model equally well, an export takes the first."""
