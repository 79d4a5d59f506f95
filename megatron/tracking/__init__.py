"""Where a run reports what it measures."""
