"""Linear layers with prepacked weights, for generation on a CPU: a few rows, a large matrix and no gradients.

A BLAS library repacks the weight into its own layout for every matmul, which for few rows costs more than the matmul.
Here oneDNN packs it once.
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
