"""The one object through which a run reports, to the console, metrics.jsonl, TensorBoard, W&B and Comet.

Reporting must never end a run. So every output is called under a guard, which turns its first failure into a warning.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from megatron.config.schema.training import LoggingConfig
from megatron.messages import tell
from megatron.progress import StepProgress
from megatron.tracking.alerts import Alerts
from megatron.tracking.metrics_file import FILE_NAME, MetricsWriter, read_metrics
from megatron.tracking.trackers import CometTracker, Histogram, TensorBoardTracker, Tracker, WandbTracker

# The metrics that the console shows, in order, with their formats.
_CONSOLE_FORMATS = {
    "train/loss": "loss {:.4f}",
    "train/accuracy": "accuracy {:.1%}",
    "train/margin": "margin {:.3g}",
    "train/lr": "lr {:.2e}",
    "train/grad_norm": "grad norm {:.3g}",
    "train/loss_scale": "loss scale {:.0f}",
    "train/tokens_per_second": "{:,.0f} tokens/s",
    "train/mfu": "MFU {:.1%}",
    "valid/loss": "validation loss {:.4f}",
    "valid/accuracy": "accuracy {:.1%}",
    "test/loss": "test loss {:.4f}",
    "test/accuracy": "accuracy {:.1%}",
}
_BAR_METRICS = ("train/loss", "train/tokens_per_second", "train/mfu")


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
        self._safe_run_id = re.sub(r"[^\w.-]", "_", run_id)  # it names a folder and a W&B run
        self._start_step = start_step
        self._total_steps = total_steps
        self._settings = settings
        self._alerts = Alerts(on_gpu=torch.cuda.is_available())
        self._run_id = run_id
        self._own_folder = own_folder or log_dir
        self._writers: dict[Path, MetricsWriter] = {}
        if self._own_folder:
            self._writers[self._own_folder] = MetricsWriter(self._own_folder, run_id, start_step)
        if log_dir and own_folder and log_dir.resolve() != own_folder.resolve():
            self._writers[log_dir] = MetricsWriter(log_dir, run_id, start_step, settings.get("save"))
        self._trackers: dict[str, Tracker] = {}
        self._warned: set[str] = set()

    def __enter__(self) -> "Reporter":
        if self._own_folder and self._log_dir and self._start_step:
            with self._guard(FILE_NAME):
                self._writers[self._own_folder].copy_records_from(self._log_dir)
        folder = None
        if self._config.tensorboard_dir:
            folder = Path(self._config.tensorboard_dir)
        elif self._log_dir:
            folder = self._log_dir / "tensorboard"
        if folder:
            with self._guard("TensorBoard"):
                self._trackers["TensorBoard"] = TensorBoardTracker(folder / self._safe_run_id, self._start_step)
        if self._config.use_wandb:
            with self._guard("W&B"):
                self._trackers["W&B"] = WandbTracker(self._config, self._log_dir, self._safe_run_id, self._settings)
        if self._config.use_comet:
            with self._guard("Comet"):
                self._trackers["Comet"] = CometTracker(self._config, self._log_dir, self._safe_run_id, self._settings)
        self._console = ConsoleDisplay(self._start_step, self._total_steps)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        with self._guard("the console"):
            self._console.progress.close()
        for name, tracker in self._trackers.items():
            with self._guard(name):
                tracker.close(failed=error_type is not None)

    def replay_losses(self, with_validation: bool) -> None:
        """Replay the losses from before this start into the alerts, without printing their warnings."""
        if not self._own_folder:
            return
        path = self._own_folder / FILE_NAME
        if not path.is_file():
            return
        with self._guard(FILE_NAME):
            curves = read_metrics(path).runs.get(self._run_id, {})
            names = ["train/loss"]
            if with_validation:
                names.append("valid/loss")
            losses = {name: curves.get(name, {}) for name in names}
            earlier_steps = {step for curve in losses.values() for step in curve if step <= self._start_step}
            for step in sorted(earlier_steps):
                self._alerts.check(step, {name: curve[step] for name, curve in losses.items() if step in curve})

    def advance(self, step: int) -> None:
        """Move the progress bar and the time left. Cheap enough for every step."""
        with self._guard("the console"):
            self._console.progress.advance(step)

    def record(self, step: int, values: Mapping[str, float]) -> None:
        """Send a step's metrics to every output, and print any alert that they set off."""
        values = {name: value if isinstance(value, int) else float(value) for name, value in values.items()}
        for writer in self._writers.values():
            with self._guard(FILE_NAME):
                writer.record(step, values)
        for name, tracker in self._trackers.items():
            with self._guard(name):
                tracker.record(step, values)
        with self._guard("the console"):
            self._console.record(step, values)
            for warning in self._alerts.check(step, values):
                self._console.progress.say(f"warning: {warning}")

    def say(self, text: str) -> None:
        """Print a line above the progress bar."""
        with self._guard("the console"):
            self._console.progress.say(text)

    def histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        for name, tracker in self._trackers.items():
            with self._guard(f"recording histograms in {name}"):
                tracker.histograms(step, histograms)

    def text(self, step: int, name: str, text: str) -> None:
        for tracker_name, tracker in self._trackers.items():
            with self._guard(f"recording text in {tracker_name}"):
                tracker.text(step, name, text)

    def graph(self, model: torch.nn.Module, tokens: torch.Tensor) -> None:
        """Trace `model(tokens)` for TensorBoard. The model must not need other ranks."""
        tracker = self._trackers.get("TensorBoard")
        if isinstance(tracker, TensorBoardTracker):
            with self._guard("recording the model's graph"):
                tracker.graph(model, tokens)

    def embeddings(self, step: int, matrix: torch.Tensor, labels: Sequence[str]) -> None:
        """Send the [vocab, hidden] embedding matrix to TensorBoard's projector."""
        tracker = self._trackers.get("TensorBoard")
        if isinstance(tracker, TensorBoardTracker):
            with self._guard("recording the embeddings"):
                tracker.embeddings(step, matrix, labels)

    @contextlib.contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        """Turn an exception into a warning, once for each `name`."""
        try:
            yield
        except Exception as error:
            if name not in self._warned:
                self._warned.add(name)
                cause = str(error).strip().partition("\n")[0] or type(error).__name__
                tell(f"warning: {name} failed, and training goes on: {cause}")


class ConsoleDisplay:
    """Prints a line for each record. The time left goes on the progress bar or, in a log, at the end of the line."""

    def __init__(self, start_step: int, total_steps: int) -> None:
        self.progress = StepProgress(start_step, total_steps)
        self._total_steps = total_steps

    def record(self, step: int, values: Mapping[str, float]) -> None:
        shown = {name: template.format(values[name]) for name, template in _CONSOLE_FORMATS.items() if name in values}
        for name, value in values.items():
            if name.startswith("eval/"):
                shown[name] = f"{name.removeprefix('eval/')} {value:.4g}"
        if not shown:
            return
        parts = [f"step {step}/{self._total_steps}", *shown.values()]
        skipped = values.get("train/skipped_steps")
        if skipped:
            parts.append(f"{skipped:.0f} skipped")
        if "train/loss" in values:
            self.progress.set_description("  ".join(shown[name] for name in _BAR_METRICS if name in shown))
            time_left = self.progress.eta.time_left()
            if time_left and not self.progress.has_bar:
                parts.append(time_left)
        self.progress.say(" | ".join(parts))
