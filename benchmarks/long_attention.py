"""Times attention over one long causal row, with and without a window, and prints the process's peak memory.

python benchmarks/long_attention.py
"""

import resource
import sys
import time

import jax

from transformer_jax import dot_product_attention

SHAPE = (1, 32_768, 2, 64)  # [batch, length, heads, head_dim]


def seconds_for_gradients(qkv, window):
    """The time of one pass forward and backward, without its compilation."""

    def loss(qkv):
        return dot_product_attention(*qkv, causal=True, window=window).sum()

    step = jax.jit(jax.grad(loss)).lower(qkv).compile()
    start = time.perf_counter()
    jax.block_until_ready(step(qkv))
    return time.perf_counter() - start


def main():
    x = jax.random.normal(jax.random.key(0), SHAPE)
    for window in (None, 256):
        print(f"window {window}: {seconds_for_gradients((x, x, x), window):.2f} s")
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux KiB
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
