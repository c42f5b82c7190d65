"""The same as `transformer-jax train`. With no arguments it runs the demo."""

import sys

from transformer_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
