"""What a config means on this machine, and whether it fits. Importing it loads no torch."""
