"""All the checks and benchmarks that need a GPU, in parts of under 9 minutes, with the most valuable first.

    python benchmarks/gpu_work.py [PART ...] [--out DIR] [--multi30k DIR] [--flax DIR] [--list]

A part is a name or a number. Each leaves its output in DIR/PART.log, and one that fails does not stop the others.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIMIT_SECONDS = 530

PRODUCT = [sys.executable, "-m", "transformer_jax"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", ""]
WHOLE_STEP = "tests/training/test_step.py::test_a_whole_step_through_a_kernel_gives_the_xla_loss_and_gradients"


def quick_recipe(multi30k, run):
    """Trains and translates through the Pallas kernels. On a CPU this recipe scores BLEU 41.08."""
    train, val, test = (f"{multi30k}/{name}.en,{multi30k}/{name}.de" for name in ("train", "val", "test2016"))
    settings = f"--config.data.train={train}", f"--config.data.val={val}", "--config.model.attention=pallas"
    return [
        [*PRODUCT, "train", "--config", "quick", "--workdir", run, *settings],
        [*PRODUCT, "evaluate", run, test, "--bleu-tokenizer", "none", "--no-tune"],
    ]


def parts(multi30k, flax, scratch):
    """Returns the commands of each part. None stands for a part that lacks its input."""
    steps = [sys.executable, "benchmarks/gpu_peers.py", *(["--flax", flax] if flax else []), "--rows"]
    attention = [sys.executable, "benchmarks/attention_peers.py", "--cases"]
    tests = "tests/kernels/test_"
    return {
        "check": [[*PRODUCT, "check", "--json"]],
        "quick": multi30k and quick_recipe(multi30k, f"{scratch}/quick"),
        "test-step": [[*PYTEST, WHOLE_STEP, f"{tests}rows.py"]],
        "base-step": [[*steps, "base-step"]],
        "packed-attention": [[*attention, "sentences", "sentences-causal", "documents"]],
        "test-hopper": [[*PYTEST, f"{tests}attention_gpu.py"]],
        "gpt2-step": [[*steps, "gpt2-step"]],
        "big-step": [[*steps, "big-step"]],
        "test-attention": [[*PYTEST, f"{tests}attention.py", "-k", "gpu or cudnn"]],
        "dense-attention": [[*attention, "gpt2", "long-causal", "long-full"]],
        "translating": [[*steps, "base-beam-1", "base-beam-128"]],
        "generating": [[*steps, "gpt2-greedy-1", "gpt2-greedy-64"]],
    }


def run_part(commands, log, cache):
    """Runs the commands in turn until one fails or the time is up, and says how it went."""
    environment = os.environ | {"JAX_PLATFORMS": "cuda,cpu", "XDG_CACHE_HOME": cache, "PYTHONPATH": str(ROOT)}
    start = time.monotonic()
    with log.open("w") as file:
        for command in commands:
            print(f"[{time.monotonic() - start:.0f} s] $ {shlex.join(command)}", file=file, flush=True)
            # In a group of its own, so that its children end with it and free the GPU.
            process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file, process_group=0)
            try:
                status = process.wait(start + LIMIT_SECONDS - time.monotonic())
            except subprocess.TimeoutExpired:
                return f"cut off after {LIMIT_SECONDS} s"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            if status:
                return f"failed with status {status}"
    return f"done in {time.monotonic() - start:.0f} s"


def main():
    def folder(name):
        return str(Path(name).resolve())

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), metavar="DIR", help="default: runs/gpu")
    parser.add_argument(
        "--multi30k", type=folder, metavar="DIR", help="tokenised: train, val and test2016, .en and .de"
    )
    parser.add_argument("--flax", type=folder, metavar="DIR", help="a checkout of github.com/google/flax")
    parser.add_argument("--list", action="store_true", help="only name the parts")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the running part ends too
    with tempfile.TemporaryDirectory() as scratch:
        known = parts(args.multi30k, args.flax, scratch)
        numbered = {str(number): name for number, name in enumerate(known, 1)}
        if args.list:
            print("\n".join(f"{number:>2} {name}" for number, name in numbered.items()))
            return
        chosen = [numbered.get(part, part) for part in args.parts or known]
        if unknown := [name for name in chosen if name not in known]:
            parser.error(f"there is no part {unknown[0]}: choose from {', '.join(known)}")
        args.out.mkdir(parents=True, exist_ok=True)
        all_done = True
        for name in chosen:
            log = args.out / f"{name}.log"
            print(f"{name}: starting", flush=True)
            # Each part has an empty cache, so that its times are those of a first start.
            outcome = run_part(known[name], log, f"{scratch}/{name}-cache") if known[name] else "needs --multi30k"
            print(f"{name}: {outcome}" + (f"; see {log}" if known[name] else ""), flush=True)
            all_done &= outcome.startswith("done")
    sys.exit(not all_done)


if __name__ == "__main__":
    main()
