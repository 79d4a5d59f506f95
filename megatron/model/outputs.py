"""What an objective can ask of a forward pass."""

from torch import Tensor

from megatron.model.language_model import LanguageModel
from megatron.parallel.collectives import join_shares


class Outputs:
    """All results are differentiable, and cover whole sequences in every layout."""

    def __init__(self, model: LanguageModel, hidden: Tensor) -> None:
        self._model, self._hidden, self._mesh = model, hidden, model.mesh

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
        hidden, tensor = self._hidden, self._mesh.tensor
        split = self._mesh.sequence_parallel
        return self._whole(join_shares(hidden, tensor, 1, hidden.shape[1] * tensor.size) if split else hidden)

    def _whole(self, share: Tensor) -> Tensor:
        return join_shares(share, self._mesh.context, 1, share.shape[1] * self._mesh.context.size)
