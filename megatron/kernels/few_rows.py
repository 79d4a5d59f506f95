"""Linear layers for generation, where a few rows meet a large matrix and nothing is differentiated."""

from torch import Tensor

from megatron.kernels.products import FEWEST_ROWS, onednn_is_faster, plain_product, product

_FEWEST_TURNED_ROWS = 4
_SMALLEST_WEIGHT = 2**17


def few_rows_linear(inputs: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
    """As `plain_linear`.

    A CPU's libraries copy the right factor into a layout of their own, which for few rows costs more than the product.
    So the product is turned round, and the weight is read where it lies.
    """
    rows = inputs.flatten(0, -2)
    if len(rows) >= FEWEST_ROWS:
        outputs = product(rows, weight.T)
    elif len(rows) >= _FEWEST_TURNED_ROWS and weight.numel() >= _SMALLEST_WEIGHT and onednn_is_faster("product"):
        outputs = product(weight, rows.contiguous().T).T.contiguous()
    else:
        outputs = plain_product(rows, weight.T)
    outputs = outputs.unflatten(0, inputs.shape[:-1])
    return outputs if addend is None else outputs.add_(addend)
