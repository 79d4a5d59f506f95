"""Turns counted work into estimated milliseconds on an H200, whichever GPU was rehearsed.

Idle time, collectives and FlexAttention's FLOPs are not counted, and FP8's transposing casts come out too fast. An
estimate ranks changes by their FLOPs and bytes. It is never a measurement.
"""

from dataclasses import dataclass

# Per second: FLOPs for the first three, bytes for the rest. Fitted to the kernel times of Pythia shapes on an H200.
RATES = {
    "matmuls": 730e12,
    "fp8 matmuls": 1450e12,
    "attention": 300e12,
    "pointwise": 3.5e12,
    "loss": 2.2e12,
    "other": 3.5e12,
}
COUNTED_IN_FLOPS = ("matmuls", "fp8 matmuls", "attention")


@dataclass(frozen=True)
class Estimate:
    """A roofline estimate of one step: the work of each kind, divided by that kind's rate."""

    work: dict[str, dict[str, float]]
    """One step's FLOPs or bytes, by kind and then by operator or kernel."""

    @property
    def milliseconds(self) -> dict[str, float]:
        return {kind: 1e3 * self.amount(kind) / rate for kind, rate in RATES.items()}

    @property
    def total_milliseconds(self) -> float:
        return sum(self.milliseconds.values())

    @property
    def pointwise_gb(self) -> float:
        return self.amount("pointwise") / 1e9

    def amount(self, kind: str) -> float:
        """Return the total FLOPs or bytes of one kind."""
        return sum(self.work.get(kind, {}).values())

    def largest(self, kind: str, count: int) -> list[tuple[str, float]]:
        """Return the `count` operators or kernels of one kind that do the most work, with their amounts."""
        return sorted(self.work.get(kind, {}).items(), key=lambda row: -row[1])[:count]
