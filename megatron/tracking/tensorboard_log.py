"""A run's TensorBoard files."""

import html
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch.utils.tensorboard import SummaryWriter

from megatron.tracking.histogram import Histogram


class TensorBoardLog:
    def __init__(self, folder: Path, start_step: int) -> None:
        # purge_step hides what an earlier attempt wrote past the checkpoint. Step 0's records are written again.
        purge_step = start_step + 1 if start_step else 0
        self._writer = SummaryWriter(str(folder), purge_step=purge_step, max_queue=1000)

    def record(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        for name, h in histograms.items():
            # TensorBoard knows only each bucket's upper edge, so an empty bucket marks the first lower one.
            limits = list(h.edges)
            counts = [0, *h.counts]
            self._writer.add_histogram_raw(name, h.min, h.max, h.n, h.sum, h.sum_squares, limits, counts, step)
        self._writer.flush()

    def text(self, step: int, name: str, text: str) -> None:
        self._writer.add_text(name, f"<pre>{html.escape(text)}</pre>", step)  # otherwise it is read as Markdown
        self._writer.flush()

    def graph(self, model: torch.nn.Module, tokens: torch.Tensor) -> None:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # the tracer's doubts concern running the trace, which is only drawn
            self._writer.add_graph(model, tokens, use_strict_trace=False)
        self._writer.flush()

    def embeddings(self, step: int, matrix: torch.Tensor, labels: Sequence[str]) -> None:
        rows = matrix.detach()[: len(labels)].float().cpu()  # padding rows have no label
        self._writer.add_embedding(rows, [_visible(label) for label in labels], global_step=step, tag="tokens")

    def close(self) -> None:
        self._writer.close()


def _visible(label: str) -> str:
    """The projector reads one label per line, splits at tabs, and drops blank lines."""
    escaped = "".join(character if character.isprintable() else repr(character)[1:-1] for character in label)
    return re.sub(r"^ +| +$", lambda spaces: "\N{OPEN BOX}" * len(spaces[0]), escaped) or "(empty)"
