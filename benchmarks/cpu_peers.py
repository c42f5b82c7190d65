"""Times us beside PyTorch in training and beside CTranslate2 in translating, on this machine's CPU.

    PEER_PYTHON=/path/to/python python benchmarks/cpu_peers.py train
    PEER_PYTHON=/path/to/python python benchmarks/cpu_peers.py translate newstest2014.en newstest2014.de [--lines N]

That Python needs torch, transformers and ctranslate2. Everything runs in a process of its own, one after another.
"""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import sacrebleu

from transformer_jax.cli.process import GLIBC_TUNABLES
from transformer_jax.config import load_config
from transformer_jax.tools import synthetic

PEER = [os.environ.get("PEER_PYTHON", sys.executable), str(Path(__file__).with_name("cpu_peer_side.py"))]
OURS = [sys.executable, "-m", "transformer_jax"]
MODEL = "google-t5/t5-small"
PREFIX = "translate English to German: "
ROW_LENGTH = 64
SENTENCE_TOKENS = 16  # about Multi30k's
ROUNDS = 3  # the contenders take turns, since a shared machine's speed drifts


def output_of(*command, **environment):
    # Every side gets the allocator settings that our commands use.
    environment |= os.environ | {"JAX_PLATFORMS": "cpu", "GLIBC_TUNABLES": GLIBC_TUNABLES}
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, env=environment).stdout.decode()


def train(folder):
    """Steps the `tiny` shape on the same packed batch. We step with Muon; the peer gets the cheaper AdamW."""
    batch = synthetic.training_batch(load_config("tiny", {"data.max_length": ROW_LENGTH}), SENTENCE_TOKENS)
    np.savez(folder / "batch.npz", **batch.inputs, labels=batch.labels)
    for dtype in "float32", "bfloat16":
        settings = f"--config.data.max_length={ROW_LENGTH}", f"--config.model.dtype={dtype}", "--json"
        ours = *OURS, "benchmark", "train", "--config", "tiny", "--sentence-tokens", SENTENCE_TOKENS, *settings
        rounds = collections.defaultdict(list)
        for _ in range(ROUNDS):
            rounds["ours"].append(json.loads(output_of(*ours))[0]["tokens_per_second"])
            for mode in "eager", "compiled":
                rounds[f"PyTorch {mode}"].append(float(output_of(*PEER, "train", folder / "batch.npz", mode, dtype)))
        best = max(np.median(speeds) for name, speeds in rounds.items() if name != "ours")
        for name, speeds in rounds.items():
            speed = np.median(speeds)
            spread = f"{min(speeds):,.0f} to {max(speeds):,.0f}"
            print(f"{dtype:9}{name:17}{speed:7,.0f} target tokens/s ({spread})  {speed / best:.2f}x", flush=True)


def translate(folder, source, reference, lines):
    """Times whole commands, start-up and compilation included, with beam 4."""
    sources, references = (path.read_text(encoding="utf-8").split("\n")[:-1][:lines] for path in (source, reference))
    (folder / "input").write_text("".join(line + "\n" for line in sources), encoding="utf-8")
    output_of(*PEER, "convert", MODEL, folder / "converted")
    ours = [*OURS, "translate", f"hf:{MODEL}", "--input", folder / "input", "--prefix", PREFIX, "--beam", 4, "--dtype"]
    commands = {
        "CTranslate2, float32": [*PEER, "translate", MODEL, folder / "converted", folder / "input", PREFIX],
        "ours, float32": [*ours, "float32"],
        "ours, bfloat16": [*ours, "bfloat16"],
    }
    seconds = []
    for name, command in commands.items():
        began = time.perf_counter()
        outputs = output_of(*command, JAX_COMPILATION_CACHE_DIR=str(folder / "cold")).split("\n")[:-1]
        seconds.append(time.perf_counter() - began)
        bleu = sacrebleu.corpus_bleu(outputs, [references]).score
        print(f"{name:22}{seconds[-1]:7.1f} s  {seconds[0] / seconds[-1]:.2f}x  sacreBLEU {bleu:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tasks = parser.add_subparsers(required=True)
    tasks.add_parser("train").set_defaults(run=train)
    translating = tasks.add_parser("translate")
    translating.set_defaults(run=translate)
    translating.add_argument("source", type=Path)
    translating.add_argument("reference", type=Path)
    translating.add_argument("--lines", type=int, help="only the first N")
    arguments = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch:
        arguments.pop("run")(Path(scratch), **arguments)
