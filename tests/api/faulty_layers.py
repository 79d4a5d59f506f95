"""Users' classes, each with one mistake."""

import torch
from torch import nn


class Mixer(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.linear = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden, starts=None):
        return self.linear(self.mix(hidden))

    def mix(self, hidden):
        return hidden


class SeesAhead(Mixer):
    def mix(self, hidden):
        return hidden.roll(-1, 1)


class CrossesDocuments(Mixer):
    def mix(self, hidden):
        return hidden.cumsum(1)


class MixesSamples(Mixer):
    def mix(self, hidden):
        return hidden - hidden.mean(0)


class WrongShape(Mixer):
    def mix(self, hidden):
        return hidden[:, 1:]


class IdleWeight(Mixer):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.idle = nn.Parameter(torch.ones(1))


class RunningState(Mixer):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.register_buffer("mean", torch.zeros(1))


class WrapsRound(Mixer):
    def mix(self, hidden):
        return hidden.roll(1, 1)


class SeesAheadInValidation(Mixer):
    def mix(self, hidden):
        return hidden if self.training else hidden.flip(1)


class HiddenState(Mixer):
    passes = 0

    def mix(self, hidden):
        self.passes += self.training
        return hidden * (1 + self.passes)


class AlwaysDrops(Mixer):
    def mix(self, hidden):
        return torch.dropout(hidden, 0.3, train=True)


class UnlistedWeight(Mixer):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.more = [nn.Linear(config.hidden_size, config.hidden_size)]

    def mix(self, hidden):
        return self.more[0](hidden)


class WorstSample:
    def __call__(self, outputs, batch):
        return -outputs.log_probs(batch.labels).sum(1).min() * len(batch.labels) ** 2


class WorstSampleOnPurpose(WorstSample):
    compares_samples = True


class Mean:
    def __call__(self, outputs, batch):
        return -outputs.log_probs(batch.labels).mean()


class ShiftsAgain:
    def __call__(self, outputs, batch):
        return -outputs.log_probs(batch.labels[:, 1:]).sum()


class PerToken:
    def __call__(self, outputs, batch):
        return -outputs.log_probs(batch.labels)


class Detached:
    def __call__(self, outputs, batch):
        return outputs.logits().detach().sum()
