"""Model training: the training loop, data pipelines, losses and one recipe per model."""
