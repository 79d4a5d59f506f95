"""What an objective can ask of a forward pass."""

from torch import Tensor

from megatron.model.language_model import LanguageModel
from megatron.parallel.collectives import join_shares


class Outputs:
    """All results are differentiable, and cover whole sequences in every layout."""

    def __init__(self, model: LanguageModel, hidden: Tensor) -> None:
        self._model = model
        self._hidden = hidden
        self._mesh = model.mesh

    def log_probs(self, labels: Tensor) -> Tensor:
        """[samples, sequence], in fp32. They are computed in chunks, so that all logits never exist at once."""
        return self._whole(self._model.log_probs(self._hidden, labels))

    def weighted_log_probs(self, labels: Tensor, weights: Tensor) -> Tensor:
        """`log_probs(labels) * weights`, which spares the head the tokens that do not count."""
        return self._whole(self._model.log_probs(self._hidden, labels, weights)) * weights

    def logits(self) -> Tensor:
        """[samples, sequence, padded vocabulary]."""
        return self._whole(self._model.logits(self._hidden))

    def hidden_states(self) -> Tensor:
        """[samples, sequence, hidden size]: the final norm's output."""
        if not self._mesh.sequence_parallel:
            return self._whole(self._hidden)
        length = self._hidden.shape[1] * self._mesh.tensor.size
        return self._whole(join_shares(self._hidden, self._mesh.tensor, 1, length))

    def _whole(self, shard: Tensor) -> Tensor:
        """[batch, seq / cp, ...] -> [batch, seq, ...]"""
        return join_shares(shard, self._mesh.context, 1, shard.shape[1] * self._mesh.context.size)
