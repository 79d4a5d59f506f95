"""From the files that users have to token datasets."""
