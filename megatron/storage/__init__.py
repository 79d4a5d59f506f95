"""Object storage: paths in a bucket, local copies of them, and a lock."""
