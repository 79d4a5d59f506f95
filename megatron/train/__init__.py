"""A training job: its start, the wiring of a rank, and the loop."""
