"""Expert parallelism: an all-to-all dispatches tokens to their experts' ranks, and another returns the results.

A row is one of a token's top-k copies. Sorted by expert, the rows for each rank are contiguous.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.grouped_matmul import sort_by_expert
from megatron.model.experts.stacked import Experts
from megatron.parallel.collectives import all_to_all, all_to_all_rows
from megatron.parallel.mesh import Mesh


def run_expert_parallel(experts: Experts, tokens: Tensor, choices: Tensor, scores: Tensor, mesh: Mesh) -> Tensor:
    """As `experts(...)`, with `choices` among all experts. A rank that gets no token still joins every all-to-all.

    Each tensor rank and its expert ranks hold one range of the experts, and give that range's partial sum.
    """
    axis = mesh.expert
    local_experts = experts.count
    routes, order = sort_by_expert(choices, mesh.tensor.size * axis.size * local_experts)

    # Rows for each expert: [tp, ep, local_experts].
    counts = routes.ends.diff(prepend=routes.ends.new_zeros(1)).view(mesh.tensor.size, axis.size, local_experts)
    recv_counts = all_to_all(counts[mesh.tensor.rank], axis, 0, 0)  # [source rank, local_experts]
    # The layer's one host sync: the all-to-alls need their split sizes on the host.
    *splits_by_tensor_rank, recv_splits = torch.cat([counts, recv_counts.unsqueeze(0)]).sum(2).tolist()
    send_splits = splits_by_tensor_rank[mesh.tensor.rank]
    first = sum(map(sum, splits_by_tensor_rank[: mesh.tensor.rank]))
    span = slice(first, first + sum(send_splits))  # this tensor rank's rows

    # Dispatch: [tokens, hidden] -> [received rows, hidden], ordered by source rank and then by expert.
    rows = all_to_all_rows(
        _Permute.apply(tokens, routes.sources[span], routes.places - first), axis, send_splits, recv_splits
    )
    row_scores = all_to_all_rows(scores.flatten().gather(0, order[span]), axis, send_splits, recv_splits)
    expert_ids = torch.arange(local_experts, device=tokens.device).repeat(axis.size)
    row_choices = expert_ids.repeat_interleave(recv_counts.flatten(), output_size=len(rows))

    # Combine: each row is run as a token with one choice, sent back, and added to its token's other rows.
    results = all_to_all_rows(
        experts(rows, row_choices.unsqueeze(1), row_scores.unsqueeze(1)), axis, recv_splits, send_splits
    )
    return _Unpermute.apply(results, routes.sources[span], routes.places - first)


def _summed_by_token(rows: Tensor, places: Tensor) -> Tensor:
    """[rows, hidden] -> [tokens, hidden], in a fixed order. `places` is [tokens, top_k]: each token's rows."""
    if len(rows) < places.numel():
        # A place outside `rows` is another tensor rank's. It is pointed at an extra row of zeros.
        places = places.where((places >= 0) & (places < len(rows)), len(rows))
        rows = F.pad(rows, (0, 0, 0, 1))
    return F.embedding_bag(places, rows, mode="sum")


class _Permute(torch.autograd.Function):
    """Copies each token to its rows. This and `_Unpermute` are each other's backward pass."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return tokens.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _summed_by_token(grads[0], *ctx.saved_tensors), None, None


class _Unpermute(torch.autograd.Function):
    """Sums each token's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(sources)
        return _summed_by_token(rows, places)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return grads[0].index_select(0, *ctx.saved_tensors), None, None
