"""The same as `transformer-jax train`. With no arguments it runs the demo."""

import sys

from transformer_jax.cli import main, process

if __name__ == "__main__":
    process.restart_with_tuned_malloc(programs=["train.py"])
    sys.exit(main(["train", *sys.argv[1:]]))
