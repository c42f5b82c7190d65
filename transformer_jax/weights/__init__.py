"""Weights: the one matmul that reads them, and the table of what each is for."""
