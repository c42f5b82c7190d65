"""Flax Linen modules for the parts of a Transformer."""
