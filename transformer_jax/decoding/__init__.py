"""Beam search and sampling over any `step(tokens, cache)` function."""
