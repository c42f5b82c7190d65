"""Times preparing a large corpus for `base`, and streaming its batches.

    python benchmarks/data.py sample.en sample.de PAIRS

The two aligned files are repeated until they hold that many pairs.
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

from transformer_jax.config.recipes import read_draft
from transformer_jax.data.batches import device_batches
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.storage.run import RunFolder
from transformer_jax.training.costs import peak_memory
from transformer_jax.training.job import open_run, prepare
from transformer_jax.training.parts import Parts

STEPS = 200
BATCH_TOKENS = 8 * 25_000  # a batch of the paper's size for each of 8 devices


def main(folder, source, target, pairs):
    for name, path in {"source": source, "target": target}.items():
        with Path(path).open("rb") as lines, (folder / name).open("wb") as out:
            out.writelines(itertools.islice(itertools.cycle(lines), int(pairs)))
    draft = read_draft("base", {"data.train": f"{folder}/source,{folder}/target", "train.batch_tokens": BATCH_TOKENS})
    for attempt in "preparing", "finding it prepared":
        began = time.perf_counter()
        run = RunFolder(folder)
        job = prepare(draft, run, Parts(), *open_run(draft, run, Parts()))
        print(f"{attempt}: {time.perf_counter() - began:.1f} s, peak memory {peak_memory() >> 20:,} MiB")

    began = time.perf_counter()
    batches = sum(1 for _ in device_batches(job.batches, range(1, STEPS + 1), make_mesh()))
    tokens = batches * job.rows * job.data.summary.tokens / len(job.data)
    print(f"streaming: {tokens / (time.perf_counter() - began) / 1e6:.1f} M source and target tokens/s")
    print(f"target slots filled: {job.data.fill:.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
