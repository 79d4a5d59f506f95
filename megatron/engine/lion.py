"""Lion (Chen et al., 2023): the update is the sign of an interpolation of the momentum and the gradient."""

from collections.abc import Iterable
from typing import Any

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, betas: tuple[float, float]) -> None:
        super().__init__(groups, {"lr": lr, "blend": betas[0], "momentum": betas[1], "lion": True})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for flat in group["params"]:
                if flat.grad is None:
                    continue
                state = self.state[flat]
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(flat)
                # `blend` is the paper's beta1, and `momentum` its beta2.
                update = state["momentum_buffer"].lerp(flat.grad, 1 - group["blend"]).sign_()
                flat.mul_(1 - group["lr"] * group["weight_decay"])
                flat.add_(update, alpha=-group["lr"])
                state["momentum_buffer"].lerp_(flat.grad, 1 - group["momentum"])
