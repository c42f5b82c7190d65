"""Scoring translations against references. Nothing here needs a model, or imports JAX."""
