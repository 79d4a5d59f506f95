"""Uses of a trained model, from settings and files: generation, chat, evaluation and scoring."""
