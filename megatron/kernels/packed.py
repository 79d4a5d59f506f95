"""Linear layers for generation on a CPU, where a few rows meet a large matrix and nothing is differentiated.

A library copies the matrix into a layout of its own for every product, which for few rows costs more than the product.
Here that is done once.
"""

import torch
from torch import Tensor

_FEWEST_ROWS = 4  # for fewer, the usual library reads the matrix where it lies


def gains_from_packing(weight: Tensor, rows: int) -> bool:
    return (
        rows >= _FEWEST_ROWS
        and weight.is_cpu
        and weight.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
    )


class PackedLinear:
    """As `plain_linear`, with its own copy of the weight."""

    def __init__(self, weight: Tensor, rows: int) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)

    def __call__(self, inputs: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
        if addend is None or addend.dim() == 1:
            return torch.ops.mkldnn._linear_pointwise.default(inputs, self._packed, addend, "none", [], "")
        return torch.ops.mkldnn._linear_pointwise.binary(inputs, addend, self._packed, None, "add")
