"""Questions that take several runs: sweeps, and the coordinate check."""
