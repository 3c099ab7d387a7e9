"""Language models: checkpoints, one decoder for all families, and generating text."""
