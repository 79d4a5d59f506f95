"""Progress for people: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections import deque
from collections.abc import Callable, Mapping

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from megatron.messages import printable, say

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
