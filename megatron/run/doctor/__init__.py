"""`deepy doctor`: check that a machine or an allocation trains correctly, and how fast."""
