"""The mixers and feed-forwards that a LayerSpec can name."""

from megatron.config.compute import ComputeConfig
from megatron.config.layers import ATTENTION, MLP, NONE
from megatron.config.model import ModelConfig
from megatron.model import experts, mlp, recurrent
from megatron.model.attention import Attention
from megatron.model.branch import Builder, FeedForward, Mixer
from megatron.model.custom import CustomFeedForward, CustomMixer
from megatron.model.latent_attention import MultiHeadLatentAttention
from megatron.parallel.mesh import Mesh

MIXERS: dict[str, Builder[Mixer]] = {ATTENTION: Attention, **recurrent.MIXERS}
FEED_FORWARDS: dict[str, Builder[FeedForward]] = {MLP: mlp.MLP, **experts.FEED_FORWARDS, **recurrent.FEED_FORWARDS}


def build_mixer(config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> Mixer:
    kind = config.layer(layer).mixer
    if kind == ATTENTION and config.latent_kv_rank:
        return MultiHeadLatentAttention(config, compute, layer, mesh)
    if kind in MIXERS:
        return MIXERS[kind](config, compute, layer, mesh)
    return CustomMixer(kind, config, layer)


def build_feed_forward(config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> FeedForward | None:
    kind = config.layer(layer).feed_forward
    if kind in FEED_FORWARDS:
        return FEED_FORWARDS[kind](config, compute, layer, mesh)
    if kind == NONE:
        return None
    return CustomFeedForward(kind, config, layer)
