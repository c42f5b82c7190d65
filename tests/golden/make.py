"""Remakes the folders beside it: tiny random models saved by transformers, with its logits and token ids.

Each file in `makers/` has a `main` that makes the folders of one family. Name some, or none for all, with a Python that
has torch and transformers 5: `$PEER_PYTHON tests/golden/make.py llama t5`.
"""

import importlib
import sys
from pathlib import Path


def main(names):
    every_maker = sorted(path.stem for path in Path(__file__).with_name("makers").glob("*.py") if path.stem != "common")
    for name in names or every_maker:
        importlib.import_module(f"makers.{name}").main()


if __name__ == "__main__":
    main(sys.argv[1:])
