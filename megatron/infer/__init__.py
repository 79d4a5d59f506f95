"""Inference on token ids: generation and log-likelihoods. Text, settings and files are the business of `jobs`."""
