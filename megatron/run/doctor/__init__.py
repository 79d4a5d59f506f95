"""`deepy doctor`: finds out whether a machine or an allocation trains rightly, and how fast."""
