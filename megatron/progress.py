"""Progress displays. Each is redrawn in place on a terminal, and writes plain lines to a log.

- `StatusLine` is one line on standard error, with any text.
- `ProgressLine` is a status line for a known amount of work, with the rate and the time left.
- `StepProgress` is the bar of a training run, on standard output, with other lines printed above it.
"""

import sys
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta

from megatron.messages import printable, say, tell

_TERMINAL_INTERVAL_SECONDS = 0.2
_LOG_INTERVAL_SECONDS = 10.0
_ETA_WINDOW_STEPS = 2000


class StatusLine:
    """One line that is rewritten on a terminal, and printed every ten seconds in a log."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._started_at = time.monotonic()
        self._shown_at = self._started_at

    @property
    def seconds(self) -> float:
        """The time since the work began."""
        return time.monotonic() - self._started_at

    @property
    def is_due(self) -> bool:
        """Whether it is time to call `show` again."""
        interval = _TERMINAL_INTERVAL_SECONDS if self._is_terminal else _LOG_INTERVAL_SECONDS
        return time.monotonic() - self._shown_at >= interval

    def show(self, line: str) -> None:
        self._shown_at = time.monotonic()
        self.close()
        tell(line, end="" if self._is_terminal else "\n")

    def close(self) -> None:
        """Erase the line from a terminal."""
        if self._is_terminal:
            tell("", end="\r\x1b[K")


class ProgressLine(StatusLine):
    """Shows a line such as `Scoring: 40%, 1,200 tokens/s, 0:01:30 left`."""

    def __init__(self, task: str, total: int, unit: str) -> None:
        super().__init__()
        self._task = task
        self._total = total
        self._unit = unit
        self._done = 0.0

    def advance(self, amount: float) -> None:
        """Count `amount` more units as done."""
        self._done += amount
        if self._done and self.is_due:
            rate = self._done / self.seconds
            left = timedelta(seconds=round(max(self._total - self._done, 0) / rate))
            self.show(f"{self._task}: {self._done / self._total:.0%}, {rate:,.0f} {self._unit}/s, {left} left")


class StepProgress:
    """A bar over a run's steps. It is drawn only on a terminal: rich would write nothing to a log until the end."""

    def __init__(self, start_step: int, total_steps: int) -> None:
        # Imported here, because most commands that show progress never draw a bar.
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
        from rich.table import Column

        self.eta = EtaEstimator(total_steps)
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

    @property
    def has_bar(self) -> bool:
        return self._bar is not None

    def advance(self, step: int) -> None:
        """Note that `step` is done."""
        self.eta.advance(step)
        if self._bar:
            self._bar.update(self._task, completed=step, left=self.eta.time_left())

    def set_description(self, text: str) -> None:
        """Set the text beside the bar."""
        if self._bar:
            self._bar.update(self._task, description=text)

    def say(self, text: str) -> None:
        """Print a line to standard output, above the bar."""
        if self._bar:
            self._bar.console.print(printable(text, sys.stdout), soft_wrap=True)
        else:
            say(text)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


class EtaEstimator:
    """Estimates the time left from recent steps. The first step, which compiles and warms up, does not count."""

    def __init__(self, total_steps: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._total_steps = total_steps
        self._clock = clock
        self._history: deque[tuple[int, float]] = deque(maxlen=_ETA_WINDOW_STEPS)

    def advance(self, step: int) -> None:
        self._history.append((step, self._clock()))

    def time_left(self) -> str:
        """Return text such as `1:05:00 left`, or an empty string until two steps are done."""
        if not self._history or self._history[-1][0] <= self._history[0][0]:
            return ""
        first_step, first_time = self._history[0]
        last_step, last_time = self._history[-1]
        steps_left = max(self._total_steps - last_step, 0)
        seconds_left = round(steps_left * (last_time - first_time) / (last_step - first_step))
        minutes, seconds = divmod(seconds_left, 60)
        hours, minutes = divmod(minutes, 60)
        if hours >= 48:
            return f"{hours // 24}d {hours % 24}h left"
        return f"{hours}:{minutes:02}:{seconds:02} left"
