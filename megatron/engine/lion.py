"""Lion (Chen et al., 2023): every weight moves by the rate, against the sign of a blend of gradient and momentum."""

from collections.abc import Iterable
from typing import Any

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, betas: tuple[float, float]) -> None:
        super().__init__(groups, {"lr": lr, "blend": betas[0], "momentum": betas[1], "lion": True})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for flat in (flat for flat in group["params"] if flat.grad is not None):
                if "momentum_buffer" not in (state := self.state[flat]):
                    state["momentum_buffer"] = torch.zeros_like(flat)
                direction = state["momentum_buffer"].lerp(flat.grad, 1 - group["blend"]).sign_()
                flat.mul_(1 - group["lr"] * group["weight_decay"]).add_(direction, alpha=-group["lr"])
                state["momentum_buffer"].lerp_(flat.grad, 1 - group["momentum"])
