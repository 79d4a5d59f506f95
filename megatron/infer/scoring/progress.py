"""How far a long job has come."""

import sys
import time
from datetime import timedelta


class ProgressLine:
    """One line that is rewritten on a terminal, and a line every ten seconds in a log."""

    def __init__(self, task: str, total: int, unit: str) -> None:
        self._task, self._total, self._unit = task, total, unit
        self._terminal = sys.stderr.isatty()
        self._started = self._shown_at = time.monotonic()
        self._done = 0.0

    def advance(self, amount: float) -> None:
        self._done += amount
        now = time.monotonic()
        if not self._done or now - self._shown_at < (0.2 if self._terminal else 10):
            return
        self._shown_at, rate = now, self._done / (now - self._started)
        left = timedelta(seconds=round(max(self._total - self._done, 0) / rate))
        line = f"{self._task}: {self._done / self._total:.0%}, {rate:,.0f} {self._unit}/s, {left} left"
        print(f"\r{line}\x1b[K" if self._terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
