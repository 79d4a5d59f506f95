"""A feed-forward of your own: an MLP with a squared ReLU, and a learned scale that starts smaller in later blocks.

deepy train tiny --set mlp_config=examples.squared_relu:SquaredRelu --set mlp_options.ratio=3 --set save=runs/relu2
"""

import torch
from torch import nn


class SquaredRelu(nn.Module):
    def __init__(self, config, layer, ratio=4):
        super().__init__()
        self.up = nn.Linear(config.hidden_size, ratio * config.hidden_size, bias=False)
        self.down = nn.Linear(ratio * config.hidden_size, config.hidden_size, bias=False)
        self.scale = nn.Parameter(torch.tensor(1 / (layer + 1)))

    def forward(self, hidden):
        return self.scale * self.down(self.up(hidden).relu().square())
