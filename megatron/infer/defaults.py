"""What a model's generation config says about how to continue a prompt, in the terms of Deepy's keys."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from megatron.checkpoint.origin import ids_in
from megatron.config.inference import GenerationConfig

SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")
_KEYS = {key: key for key in (*SAMPLING_KEYS, "repetition_penalty", "prompt_line_break")}
_KEYS["max_new_tokens"] = "maximum_tokens"
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50}  # those of transformers
# The other settings that change the text, each with the value at which it does not.
_LACKING: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("top_h", "penalty_alpha", "dola_layers", "exponential_decay_length_penalty", "max_time")),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config")),
    "token_healing": False,
}


@dataclass(frozen=True)
class ModelDefaults:
    start_id: int
    end_ids: frozenset[int]
    banned_ids: tuple[int, ...]
    samples: bool
    """Whether the model's makers sample from it. If not, its sampling keys lie idle."""
    keys: Mapping[str, Any]
    unused: tuple[str, ...]
    """Settings that Deepy lacks, or whose values it cannot use."""

    @classmethod
    def read(cls, content: Mapping[str, Any], eod_id: int, rows: int) -> "ModelDefaults":
        def ids(key: str) -> list[int]:
            return [i for i in ids_in(content.get(key)) if 0 <= i < rows]

        keys = dict(_SAMPLING_DEFAULTS)
        unused = [key for key, idle in _LACKING.items() if content.get(key) not in (None, [], idle)]
        for theirs in sorted(_KEYS.keys() & content.keys()):
            try:
                keys |= GenerationConfig.model_validate({_KEYS[theirs]: content[theirs]}).model_dump(exclude_unset=True)
            except ValidationError:
                unused.append(theirs)
        samples = bool(content.get("do_sample") and keys["temperature"])
        ends = frozenset({eod_id, *ids("eos_token_id")})
        return cls([*ids("bos_token_id"), eod_id][0], ends, tuple(ids("suppress_tokens")), samples, keys, tuple(unused))

    def beside(self, config: GenerationConfig, given: Collection[str]) -> dict[str, Any]:
        """The keys that hold where the user has `given` those of `config`. `temperature: 0` turns sampling off."""
        samples = self.samples and not ("temperature" in given and config.temperature == 0)
        return {
            key: value
            for key, value in self.keys.items()
            if key not in given and (samples or key not in SAMPLING_KEYS) and value != getattr(config, key)
        }
