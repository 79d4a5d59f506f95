"""One table per architecture of `transformers`: its config keys and its tensor names, beside Deepy's."""

from megatron.checkpoint.huggingface.families import experts, llama, recurrent
from megatron.checkpoint.huggingface.families.gpt import GPT_2, GPT_J, GPT_NEOX

WIDELY_READ = (GPT_NEOX, llama.LLAMA, llama.MISTRAL, llama.QWEN2, GPT_J, GPT_2)
"""Most other programs read these too, so an export takes one of them where it can."""
_NEWER = (
    *(llama.QWEN3, llama.GEMMA2, llama.GEMMA3, llama.OLMO2, llama.OLMO3, llama.PHI3, llama.SMOLLM3),
    *(experts.MIXTRAL, experts.QWEN2_MOE, experts.QWEN3_MOE, experts.OLMOE, experts.DEEPSEEK_V3),
    *(recurrent.MAMBA, recurrent.QWEN3_5, experts.QWEN3_5_MOE),
)
FAMILIES = {family.model_type: family for family in (*WIDELY_READ, *_NEWER)}

__all__ = ["FAMILIES", "GPT_NEOX", "WIDELY_READ"]
