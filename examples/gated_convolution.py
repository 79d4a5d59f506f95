"""A mixer of your own: a short gated convolution, here in every other block.

deepy train tiny --set 'attention_config=[examples.gated_convolution:GatedConvolution, global]' --set save=runs/conv
"""

import torch
import torch.nn.functional as F
from torch import nn


class GatedConvolution(nn.Module):
    def __init__(self, config, layer, taps=4):
        super().__init__()
        self.inputs = nn.Linear(config.hidden_size, 2 * config.hidden_size)
        self.taps = nn.Parameter(torch.randn(taps, config.hidden_size) / taps)
        self.output = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden, starts):
        """`hidden` is [samples, sequence, hidden size]. `starts` says where each token's document begins."""
        values, gate = self.inputs(hidden).chunk(2, -1)
        position = torch.arange(hidden.shape[1], device=hidden.device) - starts
        mixed = 0
        for back, tap in enumerate(self.taps):
            mixed = mixed + tap * values.roll(back, 1) * (position >= back).unsqueeze(-1)
        return self.output(mixed * F.silu(gate))
