"""Run folders, checkpoints and exported models."""
