"""Using a trained model: generation, evaluation and scoring."""
