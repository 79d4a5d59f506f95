"""Using a trained model: generation, evaluation, scoring and the data map."""
