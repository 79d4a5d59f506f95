"""Preference objectives: DPO, KTO and reward modelling. Their losses are per pair or per example, not per token.

`PreferenceObjective` handles masking, reporting, parallelism and the reference model, so a subclass only defines
`compute_terms`. A batch of pairs has 2 * pairs rows: all the chosen responses, then all the rejected ones.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config.schema.objectives import REFERENCE_MODEL
from megatron.data.batch import Batch
from megatron.model import LanguageModel
from megatron.model.head import reward_positions
from megatron.model.language_model import Outputs
from megatron.objectives.base import ForwardOnly, Objective, ObjectiveContext, Sums, Terms, remove_padding


class PreferenceObjective(Objective):
    """A loss with one value for each sample, computed from whole responses."""

    higher_is_better = ("accuracy", "margin", "chosen_reward")
    evaluates_training_loss = True

    def __init__(self, context: ObjectiveContext) -> None:
        super().__init__(context)
        self._reference = context.frozen_models.get(REFERENCE_MODEL)

    def compute_terms(self, outputs: Outputs, batch: Batch) -> Terms:
        """Return each of `metrics` as a tensor of shape [samples].

        An extra term named `penalty` is minimised along with `loss`, and is not reported.
        """
        raise NotImplementedError

    def prepare(self, batches: Sequence[Batch], forward_only: ForwardOnly) -> list[Batch]:
        """Remove the padding, and attach each response's log-probability under the reference model, if one is held."""
        batches = [remove_padding(self.model, batch) for batch in batches]
        if self._reference is None:
            return batches
        log_probs = _forward_log_probs(self._reference, batches, forward_only)
        return [replace(batch, reference_log_probs=sums) for batch, sums in zip(batches, log_probs, strict=True)]

    def count(self, batch: Batch) -> Tensor:
        return _sample_mask(batch).sum()

    def __call__(self, hidden: Tensor, batch: Batch, scale: Tensor) -> tuple[Tensor, Sums]:
        terms = self.compute_terms(Outputs(self.model, hidden), batch)
        penalty = terms.pop("penalty", 0)
        mask = _sample_mask(batch)
        total = ((terms["loss"] + penalty) * mask).sum()
        sums = {}
        if self.is_reporting_rank:
            sums = {f"train/{name}": (values.detach() * mask).sum() for name, values in terms.items()}
        return (total * scale).float(), sums

    def evaluate(self, hidden: Tensor, batch: Batch) -> tuple[Terms, Tensor]:
        terms = self.compute_terms(Outputs(self.model, hidden), batch)
        weights = _sample_mask(batch)
        # All context ranks have the same terms, so only the first one's get any weight.
        if not self.mesh.context.is_first:
            weights = torch.zeros_like(weights)
        return {name: terms[name][:, None] for name in self.metrics}, weights[:, None]  # [samples] -> [samples, 1]


class PairwiseObjective(PreferenceObjective):
    """A preference objective whose terms are those of `bradley_terry`."""

    metrics: tuple[str, ...] = ("loss", "accuracy", "margin", "chosen_reward", "rejected_reward")


class DPO(PairwiseObjective):
    """Direct preference optimisation: the Bradley-Terry loss on the rewards beta * log(policy / reference)."""

    def compute_terms(self, outputs: Outputs, batch: Batch) -> Terms:
        rewards = implicit_rewards(response_log_probs(outputs, batch), batch.reference_log_probs, self.config.dpo_beta)
        chosen, rejected = rewards.chunk(2)  # [2 * pairs] -> [pairs] each
        return bradley_terry(chosen, rejected)


class RewardModel(PairwiseObjective):
    """Reward modelling: the Bradley-Terry loss on the score head's output at the end of each response."""

    def compute_terms(self, outputs: Outputs, batch: Batch) -> Terms:
        assert batch.lengths is not None
        row_ends = batch.row_ends()  # [2 * pairs]: indices into the flattened tokens
        # GPT-NeoX's data for reward models ends in one more token, which has the only label. The score is before it.
        has_extra_token = (batch.row_sums(batch.loss_weights) == 1) & (batch.loss_weights.flatten()[row_ends] == 0)
        positions = torch.where(has_extra_token, row_ends - 1, row_ends)
        positions = positions.minimum(reward_positions(self.model.config, batch.tokens, row_ends, batch.lengths))
        scores = outputs.logits().flatten()[positions].double()  # [2 * pairs]
        chosen, rejected = scores.chunk(2)
        terms = bradley_terry(chosen, rejected)
        # The loss sees only differences of scores. The penalty keeps the scores themselves near 0.
        terms["penalty"] = self.config.z_loss * scores.square().view(2, -1).sum(0)
        return terms


class KTO(PreferenceObjective):
    """Kahneman-Tversky optimisation, from single responses that are marked desirable or undesirable.

    A response's log-ratio is compared with a KL baseline: the mean log-ratio of responses to prompts that are not
    theirs. That mean is over the whole step, so that the loss does not depend on how the step is split.
    """

    metrics = ("loss", "accuracy", "margin", "reward", "kl")

    def prepare(self, batches: Sequence[Batch], forward_only: ForwardOnly) -> list[Batch]:
        """Estimate the KL baseline, and return only the examples themselves.

        The loader gives each sample two rows: the example, and its prompt with another example's response.
        """
        baseline_half = 0 if self.config.kto_own_baseline else 1
        baseline_batches = super().prepare([batch.half(baseline_half) for batch in batches], forward_only)
        policy_log_probs = _forward_log_probs(self.model, baseline_batches, forward_only)
        totals = torch.zeros(2, dtype=torch.float64, device=batches[0].tokens.device)
        for batch, log_probs in zip(baseline_batches, policy_log_probs, strict=True):
            if log_probs is not None and batch.reference_log_probs is not None:
                totals += torch.stack([(log_probs - batch.reference_log_probs).sum(), self.count(batch)])
        log_ratio_sum, num_samples = self.mesh.data.all_reduce_(totals)
        self._kl_baseline = (log_ratio_sum / num_samples.clamp(min=1)).clamp(min=0)
        return super().prepare([batch.half(0) for batch in batches], forward_only)

    def compute_terms(self, outputs: Outputs, batch: Batch) -> Terms:
        assert batch.rewards is not None
        config = self.config
        log_ratios = _log_ratios(response_log_probs(outputs, batch), batch.reference_log_probs)  # [samples]
        is_desirable = batch.rewards > 0
        # Positive where a desirable response is above the baseline, or an undesirable one below it.
        margin = config.kto_beta * (log_ratios - self._kl_baseline) * torch.where(is_desirable, 1, -1)
        weights = torch.where(is_desirable, config.kto_desirable_weight, config.kto_undesirable_weight)
        return {
            "loss": weights * (-margin).sigmoid(),
            "accuracy": (margin > 0).double(),
            "margin": margin,
            "reward": config.kto_beta * log_ratios,
            "kl": self._kl_baseline.expand_as(log_ratios),
        }


def response_log_probs(outputs: Outputs, batch: Batch) -> Tensor:
    """Return the sum of the log-probabilities of each row's unmasked labels, as [rows] in float64."""
    return batch.row_sums(outputs.weighted_log_probs(batch.labels, batch.loss_weights))


def implicit_rewards(log_probs: Tensor, reference_log_probs: Tensor | None, beta: float) -> Tensor:
    """Return DPO's reward of each response, beta * log(policy / reference). A missing reference counts as log 1."""
    return beta * _log_ratios(log_probs, reference_log_probs)


def bradley_terry(chosen_rewards: Tensor, rejected_rewards: Tensor) -> Terms:
    """Return the Bradley-Terry loss, -log sigmoid(chosen - rejected), and its metrics. All tensors are [pairs]."""
    margin = chosen_rewards - rejected_rewards
    return {
        "loss": -F.logsigmoid(margin),
        "accuracy": (margin > 0).double(),
        "margin": margin,
        "chosen_reward": chosen_rewards,
        "rejected_reward": rejected_rewards,
    }


def _log_ratios(log_probs: Tensor, reference_log_probs: Tensor | None) -> Tensor:
    if reference_log_probs is None:
        return log_probs
    return log_probs - reference_log_probs


def _sample_mask(batch: Batch) -> Tensor:
    """Return [samples]: 1 for a real sample, and 0 for the padding that fills up a validation's last step."""
    num_samples = len(batch.sample_ids)
    num_labels = batch.row_sums(batch.loss_weights)[:num_samples]
    return (num_labels > 0).double()


def _forward_log_probs(
    model: LanguageModel, batches: Sequence[Batch], forward_only: ForwardOnly
) -> Sequence[Tensor | None]:
    """Return each micro-batch's `response_log_probs`, without gradients. Pipeline stages before the last get None."""
    log_probs: list[Tensor] = []

    def collect(hidden: Tensor, batch: Batch) -> None:
        log_probs.append(response_log_probs(Outputs(model, hidden), batch))

    forward_only(model, batches, collect)
    return log_probs or [None] * len(batches)
