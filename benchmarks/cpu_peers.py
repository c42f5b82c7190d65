"""Times us on this machine's CPU beside PyTorch in training, CTranslate2 in translating and llama.cpp in generating.

    PEER_PYTHON=/path/to/python python benchmarks/cpu_peers.py train
    PEER_PYTHON=/path/to/python python benchmarks/cpu_peers.py translate newstest2014.en newstest2014.de [--lines N ...]
    PEER_PYTHON=/path/to/python python benchmarks/cpu_peers.py generate

That Python needs torch and transformers, with ctranslate2 to translate, or llama-cpp-python and gguf to generate. Let
pip compile llama.cpp, since a build that is not for this CPU is far slower.

Everything runs in a process of its own, one after another. A peer runs twice, with and without the allocator settings
of our commands, and its better result counts. bfloat16 is left out on a chip that lacks it.
"""

import argparse
import collections
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sacrebleu

from transformer_jax.cli.process import GLIBC_TUNABLES

PEER = [os.environ.get("PEER_PYTHON", sys.executable), str(Path(__file__).with_name("cpu_peer_side.py"))]
OURS = [sys.executable, "-m", "transformer_jax"]
TRANSLATOR = "google-t5/t5-small"
PREFIX = "translate English to German: "
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
NEW_TOKENS = {1: 128, 16: 64}  # by the number of sequences
ROW_LENGTH = 64
SENTENCE_TOKENS = 16  # about Multi30k's
ROUNDS = 3  # since a shared machine's speed drifts

OUR_ALLOCATOR = {"GLIBC_TUNABLES": GLIBC_TUNABLES}
PEER_ENVIRONMENTS = {"its own environment": {}, "our environment": OUR_ALLOCATOR}


class Finished(NamedTuple):
    """A process that has run."""

    output: str
    seconds: float
    peak_gb: float  # resident. It is at least this script's own, which therefore imports JAX only where it must


def run(command, environment=OUR_ALLOCATOR):
    inherited = {name: value for name, value in os.environ.items() if name not in OUR_ALLOCATOR}
    environment = inherited | {"JAX_PLATFORMS": "cpu"} | environment
    began = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, env=environment) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return Finished(output, time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9)


def on_this_chip(dtypes):
    """Those of the types that it has instructions for."""
    if "bfloat16" not in dtypes or re.search(r"bf16\b", Path("/proc/cpuinfo").read_text()):
        return dtypes
    print("This chip has no bfloat16 instructions, so that type is left out.")
    return [dtype for dtype in dtypes if dtype != "bfloat16"]


def train(folder):
    """Steps the `tiny` shape on the same packed batch. We step with Muon; the peer gets the cheaper AdamW."""
    from transformer_jax.config import load_config
    from transformer_jax.tools import synthetic

    batch = synthetic.training_batch(load_config("tiny", {"data.max_length": ROW_LENGTH}), SENTENCE_TOKENS)
    np.savez(folder / "batch.npz", **batch.inputs, labels=batch.labels)
    for dtype in on_this_chip(["float32", "bfloat16"]):
        settings = f"--config.data.max_length={ROW_LENGTH}", f"--config.model.dtype={dtype}", "--json"
        ours = *OURS, "benchmark", "train", "--config", "tiny", "--sentence-tokens", SENTENCE_TOKENS, *settings
        rounds = collections.defaultdict(list)
        for _ in range(ROUNDS):  # the contenders take turns
            rounds["ours"].append(json.loads(run(ours).output)[0]["tokens_per_second"])
            for mode in "eager", "compiled":
                for where, environment in PEER_ENVIRONMENTS.items():
                    peer = run([*PEER, "train", folder / "batch.npz", mode, dtype], environment)
                    rounds[f"PyTorch {mode}, {where}"].append(float(peer.output))
        best = max(np.median(speeds) for name, speeds in rounds.items() if name != "ours")
        for name, speeds in rounds.items():
            speed = np.median(speeds)
            spread = f"{min(speeds):,.0f} to {max(speeds):,.0f}"
            print(f"{dtype:9}{name:38}{speed:7,.0f} target tokens/s ({spread})  {speed / best:.2f}x", flush=True)


def translate(folder, source, reference, lines, skip, dtypes, rounds):
    """Times whole commands, start-up and compilation included, with beam 4."""
    sources, references = (path.read_text(encoding="utf-8").split("\n")[skip:-1] for path in (source, reference))
    dtypes = on_this_chip(dtypes)
    for peer_dtype in dict.fromkeys(map(peer_dtype_for, dtypes)):
        run([*PEER, "convert", TRANSLATOR, folder / peer_dtype, peer_dtype])
    for count in lines or [len(sources)]:
        compare_translations(folder, sources[:count], references[:count], dtypes, rounds)


def peer_dtype_for(dtype):
    """CTranslate2 has no bfloat16 on a CPU."""
    return "int8" if dtype == "int8" else "float32"


def compare_translations(folder, sources, references, dtypes, rounds):
    print(f"{len(sources):,} lines")
    input_file = folder / "input"
    input_file.write_text("".join(line + "\n" for line in sources), encoding="utf-8")

    def run_ours(dtype):
        options = "--input", input_file, "--prefix", PREFIX, "--beam", 4, "--dtype", dtype
        no_cache = {"JAX_COMPILATION_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
        return run([*OURS, "translate", f"hf:{TRANSLATOR}", *options], OUR_ALLOCATOR | no_cache)

    for peer_dtype in dict.fromkeys(map(peer_dtype_for, dtypes)):
        command = [*PEER, "translate", TRANSLATOR, folder / peer_dtype, peer_dtype, input_file, PREFIX]
        peers, ours = collections.defaultdict(list), collections.defaultdict(list)
        for _ in range(rounds):  # the contenders take turns
            for where, environment in PEER_ENVIRONMENTS.items():
                peers[f"CTranslate2, {peer_dtype}, {where}"].append(run(command, environment))
            for dtype in dtypes:
                if peer_dtype_for(dtype) == peer_dtype:
                    ours[f"ours, {dtype}"].append(run_ours(dtype))
        best = min(np.median([finished.seconds for finished in runs]) for runs in peers.values())
        for name, runs in (peers | ours).items():
            times = [finished.seconds for finished in runs]
            speed = f"{np.median(times):7.1f} s ({min(times):.1f} to {max(times):.1f})  {best / np.median(times):.2f}x"
            bleu = sacrebleu.corpus_bleu(runs[0].output.split("\n")[:-1], [references]).score
            peak_gb = max(finished.peak_gb for finished in runs)
            print(f"{name:43}{speed}  {peak_gb:.2f} GB  sacreBLEU {bleu:.2f}", flush=True)


def generate(folder):
    """Times greedy decoding after a prompt of one token, once all is loaded and compiled: the best of a few rounds."""
    run([*PEER, "convert_to_gguf", LANGUAGE_MODEL, folder / "q8_0.gguf"])
    for sequences, new_tokens in NEW_TOKENS.items():
        work = sequences, new_tokens, ROUNDS
        peers = {
            f"llama.cpp, Q8_0, {where}": run([*PEER, "generate", folder / "q8_0.gguf", *work], environment)
            for where, environment in PEER_ENVIRONMENTS.items()
        }
        best = max(float(finished.output) for finished in peers.values())
        print(f"{sequences} x {new_tokens} tokens")
        for name, finished in (peers | {"ours, int8": run([sys.executable, __file__, "--generate", *work])}).items():
            speed = float(finished.output)
            print(f"{name:38}{speed:6,.0f} tokens/s  {speed / best:.2f}x  {finished.peak_gb:.2f} GB", flush=True)


def our_generation(sequences, new_tokens, rounds):
    """Our side of `generate`. It prints the tokens per second."""
    import transformer_jax as tj

    model = tj.load(f"hf:{LANGUAGE_MODEL}", dtype="int8")
    prompts = [[1000 + sequence] for sequence in range(sequences)]
    seconds = []
    for _ in range(1 + rounds):  # the first compiles
        began = time.perf_counter()
        outputs = model.generate(prompts, new_tokens, temperature=0, details=True)
        seconds.append(time.perf_counter() - began)
    if any(output.finish_reason != "length_limit" for output in outputs):
        sys.exit("a text ended early, so we did less work than the peer")
    print(sequences * new_tokens / min(seconds[1:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tasks = parser.add_subparsers(required=True)
    tasks.add_parser("train").set_defaults(task=train)
    tasks.add_parser("generate").set_defaults(task=generate)
    translating = tasks.add_parser("translate")
    translating.set_defaults(task=translate)
    translating.add_argument("source", type=Path)
    translating.add_argument("reference", type=Path)
    translating.add_argument("--lines", type=int, nargs="+", metavar="N", help="only the first N; several are compared")
    translating.add_argument("--skip", type=int, default=0, metavar="N", help="start after N lines")
    translating.add_argument("--rounds", type=int, default=ROUNDS, metavar="N", help="the median of N counts")
    dtypes = ["float32", "bfloat16", "int8"]
    translating.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes, help="ours (default: all)")
    arguments = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch:
        arguments.pop("task")(Path(scratch), **arguments)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--generate"]:
        our_generation(*map(int, sys.argv[2:]))
    else:
        main()
