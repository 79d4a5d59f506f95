"""The objectives that learn from preferences: DPO, KTO and a reward model's. A term belongs to a pair or an example."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config.optimizer import OptimizerConfig
from megatron.data.batch import Batch
from megatron.engine.objectives import Objective, Passes, Sums, Terms, compacted
from megatron.model import LanguageModel
from megatron.model.outputs import Outputs
from megatron.model.score import scored_positions


class _Preference(Objective):
    def __init__(self, config: OptimizerConfig, model: LanguageModel, reference: LanguageModel | None) -> None:
        self._config, self._model, self._reference, self._mesh = config, model, reference, model.mesh

    def prepare(self, batches: Sequence[Batch], passes: Passes) -> list[Batch]:
        return self._with_reference([compacted(self._model, batch) for batch in batches], passes)

    def count(self, batch: Batch) -> Tensor:
        return self._counted(batch).sum()

    def __call__(self, model: LanguageModel, hidden: Tensor, batch: Batch, scale: Tensor) -> tuple[Tensor, Sums]:
        terms, counted = self._terms(Outputs(model, hidden), batch), self._counted(batch)
        total = ((terms["loss"] + terms.pop("penalty", 0)) * counted).sum()
        sums = {f"train/{name}": (values.detach() * counted).sum() for name, values in terms.items()}
        return (total * scale).float(), sums if self._mesh.tensor.is_first and self._mesh.context.is_first else {}

    def evaluate(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> tuple[Terms, Tensor]:
        terms, counted = self._terms(Outputs(model, hidden), batch), self._counted(batch) * self._mesh.context.is_first
        return {name: terms[name][:, None] for name in self.metrics}, counted[:, None]

    def _terms(self, outputs: Outputs, batch: Batch) -> Terms:
        """For each sample. A `penalty` is minimised too, but not reported."""
        raise NotImplementedError

    def _counted(self, batch: Batch) -> Tensor:
        """0 for the samples of padding that fill up a validation's last step."""
        return (batch.row_sums(batch.loss_weights)[: len(batch.sample_ids)] > 0).double()

    def _with_reference(self, batches: list[Batch], passes: Passes) -> list[Batch]:
        if self._reference is None:
            return batches
        sums = _log_probs(self._reference, batches, passes)
        return [replace(batch, reference_log_probs=own) for batch, own in zip(batches, sums, strict=True)]


class _Pairwise(_Preference):
    metrics = ("loss", "accuracy", "margin", "chosen_reward", "rejected_reward")

    def _compared(self, rewards: Tensor) -> Terms:
        chosen, rejected = rewards.chunk(2)
        margin = chosen - rejected
        values = (-F.logsigmoid(margin), (margin > 0).double(), margin, chosen, rejected)
        return dict(zip(self.metrics, values, strict=True))


class Dpo(_Pairwise):
    def _terms(self, outputs: Outputs, batch: Batch) -> Terms:
        return self._compared(self._config.dpo_beta * _log_ratios(outputs, batch))


class RewardModel(_Pairwise):
    def _terms(self, outputs: Outputs, batch: Batch) -> Terms:
        # GPT-NeoX's data for reward models ends in one more token, which has the only label. The score is before it.
        ends = batch.row_ends()
        ends = ends - ((batch.row_sums(batch.loss_weights) == 1) & (batch.loss_weights.flatten()[ends] == 0)).long()
        assert batch.lengths is not None
        ends = ends.minimum(scored_positions(self._model.config, batch.tokens, batch.row_ends(), batch.lengths))
        scores = outputs.logits().flatten()[ends].double()
        return self._compared(scores) | {"penalty": self._config.z_loss * scores.square().view(2, -1).sum(0)}


class Kto(_Preference):
    """An example's reward is judged against the drift: the mean log-ratio of responses to prompts that are not theirs.

    That mean is over the whole step, so that the step does not depend on how it is divided.
    """

    metrics = ("loss", "accuracy", "margin", "reward", "kl")

    def prepare(self, batches: Sequence[Batch], passes: Passes) -> list[Batch]:
        half = 0 if self._config.kto_own_baseline else 1
        mismatched = super().prepare([batch.half(half) for batch in batches], passes)
        totals = torch.zeros(2, dtype=torch.float64, device=batches[0].tokens.device)
        for batch, sums in zip(mismatched, _log_probs(self._model, mismatched, passes), strict=True):
            if sums is not None and batch.reference_log_probs is not None:
                totals += torch.stack([(sums - batch.reference_log_probs).sum(), self.count(batch)])
        total, count = self._mesh.data.all_reduce_(totals)
        self._kl_baseline = (total / count.clamp(min=1)).clamp(min=0)
        return super().prepare([batch.half(0) for batch in batches], passes)

    def _terms(self, outputs: Outputs, batch: Batch) -> Terms:
        assert batch.rewards is not None
        config, ratios, desirable = self._config, _log_ratios(outputs, batch), batch.rewards > 0
        margin = config.kto_beta * (ratios - self._kl_baseline) * torch.where(desirable, 1, -1)
        loss = torch.where(desirable, config.kto_desirable_weight, config.kto_undesirable_weight) * (-margin).sigmoid()
        values = (loss, (margin > 0).double(), margin, config.kto_beta * ratios, self._kl_baseline.expand_as(ratios))
        return dict(zip(self.metrics, values, strict=True))


PREFERENCE_OBJECTIVES: dict[str, Callable[..., Objective]] = {"dpo": Dpo, "kto": Kto, "rm": RewardModel}


def _response_log_probs(outputs: Outputs, batch: Batch) -> Tensor:
    return batch.row_sums(outputs.weighted_log_probs(batch.labels, batch.loss_weights))


def _log_ratios(outputs: Outputs, batch: Batch) -> Tensor:
    return _response_log_probs(outputs, batch) - (0 if batch.reference_log_probs is None else batch.reference_log_probs)


def _log_probs(model: LanguageModel, batches: Sequence[Batch], passes: Passes) -> Sequence[Tensor | None]:
    """Of each row, without a gradient. Only a pipeline's last stage gets any."""
    found: list[Tensor] = []
    passes(model, batches, lambda hidden, batch: found.append(_response_log_probs(Outputs(model, hidden), batch)))
    return found or [None] * len(batches)
