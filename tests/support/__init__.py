"""What tests share, and the scripts that they start."""
