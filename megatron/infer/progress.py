"""How far a long job has come."""

from datetime import timedelta

from megatron.messages import StatusLine


class ProgressLine(StatusLine):
    def __init__(self, task: str, total: int, unit: str) -> None:
        super().__init__()
        self._task, self._total, self._unit = task, total, unit
        self._done = 0.0

    def advance(self, amount: float) -> None:
        self._done += amount
        if self._done and self.is_due:
            rate = self._done / self.seconds
            left = timedelta(seconds=round(max(self._total - self._done, 0) / rate))
            self.show(f"{self._task}: {self._done / self._total:.0%}, {rate:,.0f} {self._unit}/s, {left} left")
