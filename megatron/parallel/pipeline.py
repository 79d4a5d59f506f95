"""A forward pass through all stages of a pipeline, for inference.

One batch goes through the stages in turn, and every rank gets the result, so all ranks can run the same generation
loop. Training and validation overlap several micro-batches instead, in `engine/schedules.py`.
"""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from megatron.parallel.mesh import Axis

_SINGLE_RANK = Axis()

StageFunction = Callable[[Tensor | None], Tensor]
"""Maps the previous stage's hidden states, or None at the first stage, to this stage's."""


def forward_stages(
    local_stages: Sequence[StageFunction], pipe: Axis = _SINGLE_RANK, zeros: Callable[[], Tensor] | None = None
) -> Tensor:
    """Run the stages of every rank of `pipe` in order, and return the last one's hidden states on all ranks.

    `local_stages` are this process's consecutive stages. With several ranks, `zeros` must return a zero tensor with
    the shape and dtype of the hidden states.
    """
    if pipe.size == 1:
        return _run_in_order(local_stages, None)
    assert zeros is not None
    hidden = None
    for source in range(pipe.size):
        hidden = broadcast_from_stage(source, partial(_run_in_order, local_stages, hidden), pipe, zeros)
    assert hidden is not None
    return hidden


def broadcast_from_stage(source: int, compute: Callable[[], Tensor], pipe: Axis, zeros: Callable[[], Tensor]) -> Tensor:
    """Call `compute` on rank `source` of `pipe`, and return its result on all ranks.

    The other ranks contribute `zeros()` to an all-reduce.
    """
    value = compute() if pipe.rank == source else zeros()
    return pipe.all_reduce_(value.contiguous())


def _run_in_order(stages: Sequence[StageFunction], hidden: Tensor | None) -> Tensor:
    for stage in stages:
        hidden = stage(hidden)
    assert hidden is not None
    return hidden
