"""Mixers that carry a state of constant size along the sequence."""

from megatron.config.recurrent import CHANNEL_MIX, DELTA_NET, MAMBA, RWKV
from megatron.model.branch import Builder, FeedForward, Mixer
from megatron.model.recurrent.delta_net import GatedDeltaNet
from megatron.model.recurrent.mamba import Mamba
from megatron.model.recurrent.rwkv import ChannelMix, TimeMix

MIXERS: dict[str, Builder[Mixer]] = {MAMBA: Mamba, DELTA_NET: GatedDeltaNet, RWKV: TimeMix}
FEED_FORWARDS: dict[str, Builder[FeedForward]] = {CHANNEL_MIX: ChannelMix}
