"""Times our training step and decoding beside the peers, on one NVIDIA GPU, in bfloat16.

    PEER_PYTHON=/path/to/python python benchmarks/gpu_peers.py --flax /path/to/flax [--rows NAME ...] [--json]

The peers are torch.compile, transformers and Flax's WMT example. That Python needs a CUDA build of torch, and
transformers. Each contender runs in a process of its own, one after another, so that none holds memory while another
is timed. One that fails is reported, and the rest go on. Ratios are to the fastest peer that ran.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from transformer_jax.config import load_config
from transformer_jax.tasks import task_class
from transformer_jax.tools import synthetic, workloads
from transformer_jax.tools.benchmark import decode

TORCH = [os.environ.get("PEER_PYTHON", sys.executable), Path(__file__).with_name("gpu_peer_side.py")]
FLAX = [sys.executable, Path(__file__).with_name("gpu_peer_flax.py")]
OURS = [sys.executable, "-m", "transformer_jax", "benchmark"]
DEVICE = "import jax, json; print(json.dumps([jax.default_backend(), jax.devices()[0].device_kind, jax.__version__]))"

TRANSLATION = {"model.vocab_size": 32_768, "train.batch_tokens": 32_768, "optimizer.name": "adamw"}
SETTINGS = {"base": TRANSLATION, "big": TRANSLATION, "gpt2": {}}
TINY = {"model.width": 128, "model.heads": 2, "model.ff_width": 256, "model.vocab_size": 512, "data.max_length": 64}
TINY |= {"model.encoder_layers": 1, "model.decoder_layers": 1, "train.batch_tokens": 512}
# A row is a recipe, and a batch size if it decodes.
ROWS = {f"{recipe}-step": (recipe, None) for recipe in SETTINGS}
ROWS |= {f"base-beam-{batch}": ("base", batch) for batch in (1, 128)}
ROWS |= {f"gpt2-greedy-{batch}": ("gpt2", batch) for batch in (1, 64)}


def result_of(*command):
    """Runs a command on one GPU, and returns the JSON that it prints last, or None if it fails."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    command = list(map(str, command))
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, check=True)
        return json.loads(done.stdout.strip().rpartition("\n")[2])
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        print(f"{' '.join(command[:3])} failed: {getattr(error, 'returncode', error)}", file=sys.stderr)
        return None


def time_ours(task, recipe, settings, *options):
    overrides = (f"--config.{key}={value}" for key, value in settings.items())
    rows = result_of(*OURS, task, "--config", recipe, *overrides, *options, "--json")
    return rows and rows[0]["step_ms" if task == "train" else "ms"]


def time_torch_step(torch, config, shape):
    batch = synthetic.training_batch(config)
    _, segments = task_class(config.model).segment_ids(batch)
    starts = np.r_[0, np.concatenate(workloads.segment_lengths(segments)).cumsum()]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.npz")
        np.savez(path, starts=starts, positions=workloads.positions(segments))
        return result_of(*torch, "train", shape, path)


def time_row(name, on_gpu, flax_example, tiny):
    """Returns the peers' milliseconds and ours, by name. A contender that failed has None."""
    print(f"timing {name}", file=sys.stderr)
    recipe, batch = ROWS[name]
    settings = SETTINGS[recipe] | (TINY if tiny else {})
    # The commands refuse a setting that would have no effect.
    if batch:
        settings = {key: value for key, value in settings.items() if key.startswith("model.")}
    if recipe == "gpt2":
        settings.pop("model.encoder_layers", None)
    config = load_config(recipe, settings)
    shape = json.dumps(dataclasses.asdict(config.model) | {"smoothing": config.train.label_smoothing})
    torch = [*TORCH, "cuda" if on_gpu else "cpu"]
    if batch:
        workload = decode.workload_for(config)
        task = "decode"
        sizes = batch, workload.length
        our_ms = {"ours": time_ours(task, recipe, settings, "--batch", batch)}
        peer_ms = {"transformers": result_of(*torch, task, shape, *sizes, workload.beams)}
    else:
        task = "train"
        sizes = ()
        our_ms = {
            "ours": time_ours(task, recipe, settings),
            "ours, no row kernels": time_ours(task, recipe, settings | {"model.row_kernels": "false"}),
        }
        peer_ms = {"torch.compile": time_torch_step(torch, config, shape)}
    if flax_example and task_class(config.model).translates:
        peer_ms["Flax's WMT example"] = result_of(*FLAX, flax_example, task, recipe, json.dumps(settings), *sizes)
    return peer_ms, our_ms


def compare(peer_ms, our_ms):
    """Returns all the times, and our speeds as multiples of the fastest peer's."""
    best = min((name for name, ms in peer_ms.items() if ms), key=peer_ms.get, default=None)
    ratios = {name: peer_ms[best] / ms for name, ms in our_ms.items() if ms and best}
    return {"ms": peer_ms | our_ms, "best_peer": best, "ratios": ratios}


def table(row, result):
    lines = [row]
    for name, ms in result["ms"].items():
        ratio = f"   {result['ratios'][name]:.2f}x {result['best_peer']}" if name in result["ratios"] else ""
        time = f"{ms:9.1f} ms" if ms else "   failed"
        lines.append(f"  {name:22}{time}{ratio}")
    return "\n".join(lines)


def wmt_example(checkout):
    folder = Path(checkout, "examples", "wmt").resolve()
    if not all((folder / name).is_file() for name in ("models.py", "decode.py")):
        raise argparse.ArgumentTypeError(f"{folder} lacks models.py or decode.py: give a checkout of google/flax")
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--flax", type=wmt_example, metavar="DIR", help="a checkout of github.com/google/flax")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="NAME", help=", ".join(ROWS))
    parser.add_argument("--tiny", action="store_true", help="only try the set-up, with tiny models; a CPU will do")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    # Asked in another process, as this one must not take the GPU's memory.
    backend, device, version = result_of(sys.executable, "-c", DEVICE) or (None, None, None)
    if backend != "gpu" and not args.tiny:
        sys.exit('JAX finds no GPU here. It needs an NVIDIA GPU and `pip install "jax[cuda13]"`, or else --tiny.')
    print(f"{device}, JAX {version}{'; tiny models, whose times mean nothing' if args.tiny else ''}", file=sys.stderr)
    if not args.flax:
        print("Without --flax, the strongest peer in beam search is left out.", file=sys.stderr)
    results = {}
    for row in args.rows:
        results[row] = compare(*time_row(row, backend == "gpu", args.flax, args.tiny))
        # Row by row, so that a run that is cut short still leaves its figures.
        print(table(row, results[row]), file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.json:
        print(json.dumps(results, indent=2))
    sys.exit(any(ms is None for result in results.values() for ms in result["ms"].values()))


if __name__ == "__main__":
    main()
