"""Progress for people: a bar on a terminal, plain lines in a log.

The one object through which a run reports, to the console, metrics.jsonl, TensorBoard, W&B and Comet.
"""

import contextlib
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from megatron.config.schema.training import LoggingConfig
from megatron.messages import printable, say, tell
from megatron.tracking.alerts import Alerts
from megatron.tracking.metrics_file import FILE_NAME, MetricsWriter, read_metrics
from megatron.tracking.trackers import CometTracker, Histogram, TensorBoardTracker, WandbTracker

_FIELDS = {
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
_ON_THE_BAR = ("train/loss", "train/tokens_per_second", "train/mfu")
_PACE_STEPS = 2000


class Pace:
    """Time left at the pace of recent steps. The first step, which compiles and warms up, does not count."""

    def __init__(self, total_steps: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._total_steps = total_steps
        self._clock = clock
        self._marks: deque[tuple[int, float]] = deque(maxlen=_PACE_STEPS)

    def advance(self, step: int) -> None:
        self._marks.append((step, self._clock()))

    def time_left(self) -> str:
        if not self._marks or self._marks[-1][0] <= self._marks[0][0]:
            return ""
        first_step, first_time = self._marks[0]
        last_step, last_time = self._marks[-1]
        steps_left = max(self._total_steps - last_step, 0)
        seconds_left = round(steps_left * (last_time - first_time) / (last_step - first_step))
        minutes, seconds = divmod(seconds_left, 60)
        hours, minutes = divmod(minutes, 60)
        if hours >= 48:
            return f"{hours // 24}d {hours % 24}h left"
        return f"{hours}:{minutes:02}:{seconds:02} left"


class ConsoleDisplay:
    def __init__(self, start_step: int, total_steps: int) -> None:
        self._total_steps = total_steps
        self._pace = Pace(total_steps)
        self._bar: Progress | None = None
        console = Console(markup=False, highlight=False, emoji=False)
        if sys.stdout.isatty() and console.is_interactive:
            self._bar = Progress(
                MofNCompleteColumn(),
                BarColumn(bar_width=None),
                TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
                TextColumn("{task.fields[left]}"),
                console=console,
                refresh_per_second=2,
                transient=True,
                expand=True,
                redirect_stderr=sys.stderr.isatty(),
            )
            self._task = self._bar.add_task("", total=total_steps, completed=start_step, left="")
            self._bar.start()

    def advance(self, step: int) -> None:
        self._pace.advance(step)
        if self._bar:
            self._bar.update(self._task, completed=step, left=self._pace.time_left())

    def record(self, step: int, values: Mapping[str, float]) -> None:
        shown = {name: form.format(values[name]) for name, form in _FIELDS.items() if name in values}
        for name, value in values.items():
            if name.startswith("eval/"):
                shown[name] = f"{name.removeprefix('eval/')} {value:.4g}"
        parts = list(shown.values())
        skipped = values.get("train/skipped_steps")
        if skipped:
            parts.append(f"{skipped:.0f} skipped")
        if "train/loss" in values:
            if self._bar:
                self._bar.update(self._task, description="  ".join(shown[n] for n in _ON_THE_BAR if n in shown))
            elif left := self._pace.time_left():
                parts.append(left)
        if shown:
            self.say(" | ".join([f"step {step}/{self._total_steps}", *parts]))

    def say(self, text: str) -> None:
        if self._bar:
            self._bar.console.print(printable(text, sys.stdout), soft_wrap=True)
        else:
            say(text)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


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
        self._boards: dict[str, TensorBoardTracker | WandbTracker | CometTracker] = {}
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
                self._boards["TensorBoard"] = TensorBoardTracker(folder / self._run_id, self._start_step)
        if self._config.use_wandb:
            with self._guard("W&B"):
                self._boards["W&B"] = WandbTracker(self._config, self._log_dir, self._run_id, self._settings)
        if self._config.use_comet:
            with self._guard("Comet"):
                self._boards["Comet"] = CometTracker(self._config, self._log_dir, self._run_id, self._settings)
        self._console = ConsoleDisplay(self._start_step, self._total_steps)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with self._guard("the console"):
            self._console.close()
        for name, board in self._boards.items():
            with self._guard(name):
                if isinstance(board, WandbTracker):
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
        if isinstance(board, TensorBoardTracker):
            with self._guard("recording the model's graph"):
                board.graph(model, tokens)

    def embeddings(self, step: int, matrix: torch.Tensor, labels: Sequence[str]) -> None:
        board = self._boards.get("TensorBoard")
        if isinstance(board, TensorBoardTracker):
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
