"""Preference objectives: DPO, KTO and reward modelling. Their losses are per pair or per example, not per token.

A batch of pairs has 2 * pairs rows: all the chosen responses, then all the rejected ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config.schema.training import OptimizerConfig
from megatron.data.batch import Batch
from megatron.model import LanguageModel
from megatron.model.head import reward_positions
from megatron.model.language_model import Outputs
from megatron.objectives.base import Objective, Passes, Sums, Terms, compacted


class _Preference(Objective):
    def __init__(self, config: OptimizerConfig, model: LanguageModel, reference: LanguageModel | None) -> None:
        self._config = config
        self._model = model
        self._reference = reference
        self._mesh = model.mesh

    def prepare(self, batches: Sequence[Batch], passes: Passes) -> list[Batch]:
        return self._with_reference([compacted(self._model, batch) for batch in batches], passes)

    def count(self, batch: Batch) -> Tensor:
        return self._sample_mask(batch).sum()

    def __call__(self, model: LanguageModel, hidden: Tensor, batch: Batch, scale: Tensor) -> tuple[Tensor, Sums]:
        terms = self._terms(Outputs(model, hidden), batch)
        mask = self._sample_mask(batch)
        total = ((terms["loss"] + terms.pop("penalty", 0)) * mask).sum()
        sums = {f"train/{name}": (values.detach() * mask).sum() for name, values in terms.items()}
        # All tensor and context ranks have the same terms, and one reports them.
        if not (self._mesh.tensor.is_first and self._mesh.context.is_first):
            sums = {}
        return (total * scale).float(), sums

    def evaluate(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> tuple[Terms, Tensor]:
        terms = self._terms(Outputs(model, hidden), batch)
        # All context ranks have the same terms, so only the first one's get any weight.
        rank_weight = 1 if self._mesh.context.is_first else 0
        weights = self._sample_mask(batch) * rank_weight
        return {name: terms[name][:, None] for name in self.metrics}, weights[:, None]  # [samples] -> [samples, 1]

    def _terms(self, outputs: Outputs, batch: Batch) -> Terms:
        """Each term as [samples]. A `penalty` is minimised too, but not reported."""
        raise NotImplementedError

    def _sample_mask(self, batch: Batch) -> Tensor:
        """[samples]: 1 for a real sample, and 0 for the padding that fills up a validation's last step."""
        return (batch.row_sums(batch.loss_weights)[: len(batch.sample_ids)] > 0).double()

    def _with_reference(self, batches: list[Batch], passes: Passes) -> list[Batch]:
        """Attach the reference model's log-probability of each response."""
        if self._reference is None:
            return batches
        sums = _log_probs(self._reference, batches, passes)
        return [replace(batch, reference_log_probs=log_probs) for batch, log_probs in zip(batches, sums, strict=True)]


class _Pairwise(_Preference):
    metrics = ("loss", "accuracy", "margin", "chosen_reward", "rejected_reward")

    def _bradley_terry(self, rewards: Tensor) -> Terms:
        """The Bradley-Terry loss, -log sigmoid(chosen reward - rejected reward), and its metrics."""
        chosen, rejected = rewards.chunk(2)  # [2 * pairs] -> [pairs] each
        margin = chosen - rejected
        values = (-F.logsigmoid(margin), (margin > 0).double(), margin, chosen, rejected)
        return dict(zip(self.metrics, values, strict=True))


class DPO(_Pairwise):
    """Direct preference optimisation: a response's reward is beta * log(policy / reference)."""

    def _terms(self, outputs: Outputs, batch: Batch) -> Terms:
        return self._bradley_terry(self._config.dpo_beta * _log_ratios(outputs, batch))


class RewardModel(_Pairwise):
    def _terms(self, outputs: Outputs, batch: Batch) -> Terms:
        # GPT-NeoX's data for reward models ends in one more token, which has the only label. The score is before it.
        ends = batch.row_ends()
        has_extra_token = (batch.row_sums(batch.loss_weights) == 1) & (batch.loss_weights.flatten()[ends] == 0)
        ends = ends - has_extra_token.long()
        assert batch.lengths is not None
        ends = ends.minimum(reward_positions(self._model.config, batch.tokens, batch.row_ends(), batch.lengths))
        scores = outputs.logits().flatten()[ends].double()  # [2 * pairs]
        terms = self._bradley_terry(scores)
        # The loss sees only differences of scores. The penalty keeps the scores themselves near 0.
        terms["penalty"] = self._config.z_loss * scores.square().view(2, -1).sum(0)
        return terms


class KTO(_Preference):
    """Kahneman-Tversky optimisation, from single responses that are marked desirable or undesirable.

    A response's log-ratio is compared with a KL baseline: the mean log-ratio of responses to prompts that are not
    theirs. That mean is over the whole step, so that the step does not depend on how it is divided.
    """

    metrics = ("loss", "accuracy", "margin", "reward", "kl")

    def prepare(self, batches: Sequence[Batch], passes: Passes) -> list[Batch]:
        # A sample's first row is the example itself, and its second a mismatched prompt and response.
        baseline_half = 0 if self._config.kto_own_baseline else 1
        baseline_batches = super().prepare([batch.half(baseline_half) for batch in batches], passes)
        totals = torch.zeros(2, dtype=torch.float64, device=batches[0].tokens.device)
        for batch, sums in zip(baseline_batches, _log_probs(self._model, baseline_batches, passes), strict=True):
            if sums is not None and batch.reference_log_probs is not None:
                totals += torch.stack([(sums - batch.reference_log_probs).sum(), self.count(batch)])
        total, count = self._mesh.data.all_reduce_(totals)
        self._kl_baseline = (total / count.clamp(min=1)).clamp(min=0)
        return super().prepare([batch.half(0) for batch in batches], passes)

    def _terms(self, outputs: Outputs, batch: Batch) -> Terms:
        assert batch.rewards is not None
        config = self._config
        log_ratios = _log_ratios(outputs, batch)
        desirable = batch.rewards > 0
        # Positive where a desirable response is above the baseline, or an undesirable one below it.
        margin = config.kto_beta * (log_ratios - self._kl_baseline) * torch.where(desirable, 1, -1)
        weights = torch.where(desirable, config.kto_desirable_weight, config.kto_undesirable_weight)
        loss = weights * (-margin).sigmoid()
        accuracy = (margin > 0).double()
        reward = config.kto_beta * log_ratios
        kl = self._kl_baseline.expand_as(log_ratios)
        return dict(zip(self.metrics, (loss, accuracy, margin, reward, kl), strict=True))


PREFERENCE_OBJECTIVES: dict[str, Callable[..., Objective]] = {"dpo": DPO, "kto": KTO, "rm": RewardModel}


def _response_log_probs(outputs: Outputs, batch: Batch) -> Tensor:
    """[rows]: the sum of the log-probabilities of each response's tokens."""
    return batch.row_sums(outputs.weighted_log_probs(batch.labels, batch.loss_weights))


def _log_ratios(outputs: Outputs, batch: Batch) -> Tensor:
    """[rows]: log(policy / reference), or the policy's log-probability where there is no reference."""
    reference = 0 if batch.reference_log_probs is None else batch.reference_log_probs
    return _response_log_probs(outputs, batch) - reference


def _log_probs(model: LanguageModel, batches: Sequence[Batch], passes: Passes) -> Sequence[Tensor | None]:
    """Each micro-batch's `_response_log_probs`, without a gradient. Only a pipeline's last stage gets any."""
    log_probs: list[Tensor] = []

    def collect(hidden: Tensor, batch: Batch) -> None:
        log_probs.append(_response_log_probs(Outputs(model, hidden), batch))

    passes(model, batches, collect)
    return log_probs or [None] * len(batches)
