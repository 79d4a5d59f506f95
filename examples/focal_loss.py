"""An objective of your own: focal loss, which counts the tokens that the model already knows for less.

deepy train tiny --set train_impl=examples.focal_loss:FocalLoss --set objective_options.gamma=1 --set save=runs/focal
"""


class FocalLoss:
    def __init__(self, gamma=2.0):
        self.gamma = gamma

    def __call__(self, outputs, batch):
        log_probs = outputs.log_probs(batch.labels)  # [samples, sequence]
        losses = -log_probs * batch.loss_weights
        doubt = (1 - log_probs.exp()).clamp(min=1e-6)
        # Sums, not means: Deepy divides by the tokens of the whole step, on all ranks.
        return (doubt**self.gamma * losses).sum(), {"cross_entropy": losses.sum()}
