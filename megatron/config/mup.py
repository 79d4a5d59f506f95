"""The keys of muP and CompleteP, and the models that they cannot scale."""

import math
from typing import TYPE_CHECKING, Annotated

from megatron.config.errors import Report
from megatron.config.recurrent import RWKV
from megatron.config.section import TRAINING_ONLY, Count, Section

if TYPE_CHECKING:
    from megatron.config.model import ModelConfig


class BaseSize(Section):
    """A size that is left out is taken to be the model's own."""

    hidden_size: Count | None = None
    """The base model's hidden size. Its other widths are assumed to scale in proportion."""
    num_layers: Count | None = None
    """The base model's number of layers."""
    head_dim: Count | None = None
    """The base model's head dimension, if that differs from this model's."""


class MupKeys(Section):
    """A part of ModelConfig."""

    mup_base: Annotated[BaseSize | None, TRAINING_ONLY] = None
    """The size of the base model on which the hyperparameters were tuned. Setting it enables [muP](mup.md), which
    transfers them to this model."""
    use_mup: Annotated[bool | None, TRAINING_ONLY] = None
    """Set to `false` to ignore `mup_base`, for a comparison without muP."""

    @property
    def base_size(self) -> BaseSize:
        return self.mup_base if self.mup_base and self.use_mup is not False else BaseSize()


def growth(model: "ModelConfig") -> tuple[float, float]:
    """How many times wider and deeper than its base the model is."""
    base = model.base_size
    width, depth = base.hidden_size or model.hidden_size, base.num_layers or model.num_layers
    return model.hidden_size / width, model.num_layers / depth


def with_mup_attention(model: "ModelConfig", report: Report) -> "ModelConfig":
    """Scores are divided by a head's width, and not by its root, as heads grow beyond the base's."""
    base = model.base_size.head_dim
    if base in (None, model.qk_head_dim) or not model.qk_head_dim:
        return model
    scale = math.sqrt(base or 0) / model.qk_head_dim
    if model.attention_scale is None:
        return model.model_copy(update={"attention_scale": scale})
    if not math.isclose(scale, model.attention_scale):
        report.ignore("mup_base.head_dim", "`attention_scale` is set")
    return model


def check_mup(model: "ModelConfig", optimizer: str, report: Report) -> None:
    if model.base_size == BaseSize():
        if model.use_mup or (model.mup_base and model.use_mup is None):
            text = "muP needs the size that the settings were tuned at, as in `mup_base: {hidden_size: 256}`."
            report.refuse("mup_base" if model.mup_base else "use_mup", text)
        return
    base, inits = model.base_size, (model.init_method, model.output_layer_init_method)
    in_norms = (base.hidden_size and model.ties_head) or (base.num_layers and model.norm_placement != "before")
    plain_gains = model.norm != "non_parametric_layernorm" and not model.zero_centered_gains
    obstacles = {
        "SGD. Use Adam, Muon or Lion": optimizer == "sgd",
        "adapters. Remove `mup_base`": model.lora_rank,
        "layers of your own. Remove `mup_base`": model.custom_code,
        "`rwkv` layers. `mamba` and `gated_delta_net` work": any(layer.mixer == RWKV for layer in model.layers),
        "`norm: scalenorm`. Use rmsnorm": model.norm == "scalenorm",
        "`scale_embeddings`. Remove it": model.scale_embeddings,
        "Xavier's or orthogonal initial weights. Use `normal` or `small_init`": any(
            "xavier" in method or "orthogonal" in method for method in inits
        ),
        "this model's norms, which must carry its multipliers. Give them plain gains": in_norms and not plain_gains,
    }
    for obstacle in (obstacle for obstacle, present in obstacles.items() if present):
        report.refuse("mup_base", f"muP does not work with {obstacle}.")
