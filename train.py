"""The same as `transformer-jax train`. With no arguments it runs the demo."""

import sys

from transformer_jax.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
