"""The one object through which a run reports, to the console, metrics.jsonl, TensorBoard, W&B and Comet."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from megatron.config.schema.training import LoggingConfig
from megatron.messages import tell
from megatron.tracking.alerts import Alerts
from megatron.tracking.comet_log import CometLog
from megatron.tracking.console import ConsoleDisplay
from megatron.tracking.histogram import Histogram
from megatron.tracking.metrics_file import FILE_NAME, MetricsWriter, read_metrics
from megatron.tracking.tensorboard_log import TensorBoardLog
from megatron.tracking.wandb_log import WandbLog

__all__ = ["Histogram", "Reporter"]


class Reporter:
    """A context manager for rank 0. No method raises: a tracker's failure is one warning."""

    def __init__(
        self,
        config: LoggingConfig,
        *,
        log_dir: Path | None,
        run_id: str,
        start_step: int,
        total_steps: int,
        settings: Mapping[str, Any],
        own_folder: Path | None = None,
    ) -> None:
        """Other runs may share `log_dir`, so the metrics also go to the run's `own_folder`."""
        self._config = config
        self._log_dir = log_dir
        self._run_id = re.sub(r"[^\w.-]", "_", run_id)  # it names a folder and a W&B run
        self._start_step = start_step
        self._total_steps = total_steps
        self._settings = settings
        self._alerts = Alerts(on_gpu=torch.cuda.is_available())
        self._id_in_records = run_id
        self._own_folder = own_folder or log_dir
        self._metrics: dict[Path, MetricsWriter] = {}
        if self._own_folder:
            self._metrics[self._own_folder] = MetricsWriter(self._own_folder, run_id, start_step)
        if log_dir and own_folder and log_dir.resolve() != own_folder.resolve():
            self._metrics[log_dir] = MetricsWriter(log_dir, run_id, start_step, settings.get("save"))
        self._boards: dict[str, TensorBoardLog | WandbLog | CometLog] = {}
        self._failed: set[str] = set()

    def __enter__(self) -> "Reporter":
        if self._own_folder and self._log_dir and self._start_step:
            with self._guard(FILE_NAME):
                self._metrics[self._own_folder].take_over(self._log_dir)
        folder = None
        if self._config.tensorboard_dir:
            folder = Path(self._config.tensorboard_dir)
        elif self._log_dir:
            folder = self._log_dir / "tensorboard"
        if folder:
            with self._guard("TensorBoard"):
                self._boards["TensorBoard"] = TensorBoardLog(folder / self._run_id, self._start_step)
        if self._config.use_wandb:
            with self._guard("W&B"):
                self._boards["W&B"] = WandbLog(self._config, self._log_dir, self._run_id, self._settings)
        if self._config.use_comet:
            with self._guard("Comet"):
                self._boards["Comet"] = CometLog(self._config, self._log_dir, self._run_id, self._settings)
        self._console = ConsoleDisplay(self._start_step, self._total_steps)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with self._guard("the console"):
            self._console.close()
        for name, board in self._boards.items():
            with self._guard(name):
                if isinstance(board, WandbLog):
                    board.close(failed=kind is not None)
                else:
                    board.close()

    def recall(self, with_validation: bool) -> None:
        """Replay the losses from before this start into the alerts, without printing their warnings."""
        if not self._own_folder:
            return
        path = self._own_folder / FILE_NAME
        if not path.is_file():
            return
        with self._guard(FILE_NAME):
            curves = read_metrics(path).runs.get(self._id_in_records, {})
            names = ["train/loss"]
            if with_validation:
                names.append("valid/loss")
            losses = {name: curves.get(name, {}) for name in names}
            for step in sorted({step for curve in losses.values() for step in curve if step <= self._start_step}):
                self._alerts.check(step, {name: curve[step] for name, curve in losses.items() if step in curve})

    def advance(self, step: int) -> None:
        """Move the progress bar and the time left. Cheap enough for every step."""
        with self._guard("the console"):
            self._console.advance(step)

    def record(self, step: int, values: Mapping[str, float]) -> None:
        values = {name: value if isinstance(value, int) else float(value) for name, value in values.items()}
        for writer in self._metrics.values():
            with self._guard(FILE_NAME):
                writer.record(step, values)
        for name, board in self._boards.items():
            with self._guard(name):
                board.record(step, values)
        with self._guard("the console"):
            self._console.record(step, values)
            for warning in self._alerts.check(step, values):
                self._console.say(f"warning: {warning}")

    def say(self, text: str) -> None:
        """Print a line above the progress bar."""
        with self._guard("the console"):
            self._console.say(text)

    def histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        for name, board in self._boards.items():
            with self._guard(f"recording histograms in {name}"):
                board.histograms(step, histograms)

    def text(self, step: int, name: str, text: str) -> None:
        for board_name, board in self._boards.items():
            with self._guard(f"recording text in {board_name}"):
                board.text(step, name, text)

    def graph(self, model: torch.nn.Module, tokens: torch.Tensor) -> None:
        """Trace `model(tokens)` for TensorBoard. The model must not need other ranks."""
        board = self._boards.get("TensorBoard")
        if isinstance(board, TensorBoardLog):
            with self._guard("recording the model's graph"):
                board.graph(model, tokens)

    def embeddings(self, step: int, matrix: torch.Tensor, labels: Sequence[str]) -> None:
        board = self._boards.get("TensorBoard")
        if isinstance(board, TensorBoardLog):
            with self._guard("recording the embeddings"):
                board.embeddings(step, matrix, labels)

    @contextlib.contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        """Turn an exception into a warning, once for each `name`."""
        try:
            yield
        except Exception as error:
            if name not in self._failed:
                self._failed.add(name)
                cause = str(error).strip().partition("\n")[0] or type(error).__name__
                tell(f"warning: {name} failed, and training goes on: {cause}")
