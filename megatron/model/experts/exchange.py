"""Expert parallelism: tokens travel to the ranks that hold their experts, and the results travel back."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.grouped import sort_by_expert
from megatron.model.experts.stacked import Experts
from megatron.parallel.collectives import all_to_all, all_to_all_rows
from megatron.parallel.mesh import Mesh


def on_their_ranks(experts: Experts, tokens: Tensor, choices: Tensor, scores: Tensor, mesh: Mesh) -> Tensor:
    """As `experts(...)`, with `choices` among all experts. A rank that gets no token still joins every exchange.

    Each tensor rank and its expert ranks hold one run of the experts, and give that run's partial sum.
    """
    ranks, held = mesh.expert, experts.count
    routes, order = sort_by_expert(choices, mesh.tensor.size * ranks.size * held)
    counts = routes.ends.diff(prepend=routes.ends.new_zeros(1)).view(mesh.tensor.size, ranks.size, held)
    arriving = all_to_all(counts[mesh.tensor.rank], ranks, 0, 0)
    # The layer's one wait for the device: the exchanges need their sizes on the host.
    *leaving, received = torch.cat([counts, arriving.unsqueeze(0)]).sum(2).tolist()
    sent, first = leaving[mesh.tensor.rank], sum(map(sum, leaving[: mesh.tensor.rank]))
    span = slice(first, first + sum(sent))

    rows = all_to_all_rows(_Copies.apply(tokens, routes.sources[span], routes.places - first), ranks, sent, received)
    row_scores = all_to_all_rows(scores.flatten().gather(0, order[span]), ranks, sent, received)
    numbers = torch.arange(held, device=tokens.device).repeat(ranks.size)
    row_choices = numbers.repeat_interleave(arriving.flatten(), output_size=len(rows))
    results = all_to_all_rows(experts(rows, row_choices.unsqueeze(1), row_scores.unsqueeze(1)), ranks, received, sent)
    return _Sums.apply(results, routes.sources[span], routes.places - first)


def _summed_by_token(rows: Tensor, places: Tensor) -> Tensor:
    """In a fixed order. A place outside `rows` is another tensor rank's, and adds nothing."""
    if len(rows) < places.numel():
        places, rows = places.where((places >= 0) & (places < len(rows)), len(rows)), F.pad(rows, (0, 0, 0, 1))
    return F.embedding_bag(places, rows, mode="sum")


class _Copies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return tokens.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _summed_by_token(grads[0], *ctx.saved_tensors), None, None


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(sources)
        return _summed_by_token(rows, places)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return grads[0].index_select(0, *ctx.saved_tensors), None, None
