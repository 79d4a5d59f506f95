"""One table per architecture of `transformers`: its config keys and its tensor names, beside Deepy's."""

from megatron.checkpoint.huggingface.families import dense, moe
from megatron.checkpoint.huggingface.families.dense import GPT_2, GPT_J, GPT_NEOX

WIDELY_SUPPORTED = (GPT_NEOX, dense.LLAMA, dense.MISTRAL, dense.QWEN2, GPT_J, GPT_2)
"""Most other programs read these too, so an export takes one of them where it can."""
_NEWER = (
    *(dense.QWEN3, dense.GEMMA2, dense.GEMMA3, dense.OLMO2, dense.OLMO3, dense.PHI3, dense.SMOLLM3),
    *(moe.MIXTRAL, moe.QWEN2_MOE, moe.QWEN3_MOE, moe.OLMOE, moe.DEEPSEEK_V3),
    *(dense.MAMBA, dense.QWEN3_5, moe.QWEN3_5_MOE),
)
FAMILIES = {family.model_type: family for family in (*WIDELY_SUPPORTED, *_NEWER)}

__all__ = ["FAMILIES", "GPT_NEOX", "WIDELY_SUPPORTED"]
