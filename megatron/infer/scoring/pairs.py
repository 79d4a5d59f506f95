"""Scores preference pairs: how far the model prefers the chosen side, as training measures it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from megatron.infer.scoring.forward import Scorer, Scores
from megatron.infer.scoring.parts import Sample


@dataclass(frozen=True)
class PairScorer:
    reference: Scorer | None
    beta: float

    def score(
        self, scorer: Scorer, samples: Sequence[Sample], on_batch: Callable[[int], None]
    ) -> tuple[Scores, dict[str, np.ndarray]]:
        """The chosen sides' scores, but with the pairs' losses; and the columns that only pairs have."""
        sides = [side for sample in samples for side in sample.sides]
        own = scorer.score(sides, on_batch)
        rewards = self.beta * (own.sums - (self.reference.score(sides).sums if self.reference else 0))
        chosen, rejected = rewards[::2], rewards[1::2]
        counted = own.counted[::2] * (own.counted[1::2] > 0)
        losses = np.logaddexp(0, rejected - chosen)
        scores = replace(own, counted=counted, losses=losses, embeddings=own.embeddings[::2])
        columns = {"margin": chosen - rejected, "chosen_reward": chosen, "rejected_reward": rejected}
        # Free of the reference and of beta, so that any two models' scores can be compared.
        columns["raw_margin"] = own.sums[::2] - own.sums[1::2]
        return scores, columns
