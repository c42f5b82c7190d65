"""Timings of attention, the kernels, a training step and decoding, on random data."""
