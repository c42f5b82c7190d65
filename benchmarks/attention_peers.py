"""Times our attention beside other libraries' on one NVIDIA GPU: forward plus backward, in bfloat16.

    python benchmarks/attention_peers.py [--peers NAME ...] [--cases NAME ...] [--json]

The peers need `torch` and `tokamax` beside a CUDA build of JAX. Each runs in a process of its own, one after another,
so that none holds memory while another is timed. One that is missing or fails is reported, and the rest go on.
"cudnn" is its fastest mode for the case, and "cudnn-mask" is what `jax.nn.dot_product_attention` gives.
"""

import argparse
import functools
import json
import subprocess
import sys

import numpy as np

from transformer_jax.timing import median_ms
from transformer_jax.tools import workloads
from transformer_jax.tools.benchmark import attention

OURS = ("auto", "pallas")
PEERS = ("dense", "cudnn-mask", "cudnn", "tokamax", "tokamax-ranges", "torch-cudnn", "torch-flash", "torch-flex")


class NotApplicable(Exception):
    """The peer has no way to state the case's mask, or no reason to."""


def tokamax(case, segments, as_ranges):
    import jax.numpy as jnp

    if as_ranges and segments is None:
        raise NotApplicable
    from tokamax._src.ops.attention import api, base

    op = api.IMPLEMENTATIONS["mosaic_gpu"]
    if as_ranges:
        first = np.arange(case.length) - workloads.positions(segments)
        size = np.stack([np.bincount(row)[row] for row in segments])
        bounds = [jnp.asarray(x, jnp.int32)[:, None] for x in (first, first + size)]
        return lambda q, k, v, b: op(q, k, v, mask=base.Mask(k_start=b[0], k_end=b[1], is_causal=case.causal)), bounds

    def attend(q, k, v, ids):
        mask = None if ids is None else ids[:, None, :, None] == ids[:, None, None, :]
        return op(q, k, v, mask=base.Mask(mask, is_causal=case.causal))

    return attend, None if segments is None else jnp.asarray(segments)


def jax_candidate(name, case):
    if name.startswith("tokamax"):
        return tokamax(case, case.segments(), as_ranges=name == "tokamax-ranges")
    if name == "cudnn-mask":
        attend, ids = attention.candidate("dense", case)
        return functools.partial(attend, implementation="cudnn"), ids
    if name == "dense" and name not in attention.implementations(case):
        raise NotApplicable
    return attention.candidate(name, case)


def torch_attention(name, case, q, k, v):
    """Returns a function of no arguments that attends over q, k and v."""
    import torch
    from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

    segments = case.segments()
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]
    if name == "torch-cudnn":
        if segments is not None:
            raise NotApplicable

        def attend():
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=case.causal)
            return out.transpose(1, 2)

        return attend

    if name == "torch-flash":  # FlashAttention-2, with variable lengths
        rows = [np.full(case.batch, case.length)] if segments is None else workloads.segment_lengths(segments)
        sizes = np.concatenate(rows)
        starts = torch.tensor(np.r_[0, sizes.cumsum()], dtype=torch.int32, device="cuda")
        longest = int(sizes.max())
        arguments = starts, starts, longest, longest, 0.0, case.causal, False
        flash = torch.ops.aten._flash_attention_forward
        return lambda: flash(*(x.flatten(0, 1) for x in (q, k, v)), *arguments)[0].view(case.shape)

    ids = None if segments is None else torch.tensor(segments, device="cuda")

    def visible(row, head, i, j):
        if ids is None:
            return i >= j
        same_segment = ids[row, i] == ids[row, j]
        return same_segment & (i >= j) if case.causal else same_segment

    masked = ids is not None or case.causal
    blocks = flex_attention.create_block_mask(visible, case.batch, None, case.length, case.length) if masked else None
    kernel = torch.compile(flex_attention.flex_attention, dynamic=False)
    return lambda: kernel(*heads_first, block_mask=blocks).transpose(1, 2)


def torch_ms(name, case):
    import torch

    q, k, v, grad = (torch.randn(case.shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(4))
    attend = torch_attention(name, case, q, k, v)
    return median_ms(lambda: torch.autograd.grad(attend(), (q, k, v), grad), wait=lambda _: torch.cuda.synchronize())


def time_one(name, cases):
    """Prints a JSON row for each case that one contender can take."""
    for case_name in cases:
        case = workloads.ATTENTION[case_name]
        try:
            if name.startswith("torch"):
                figures = {"ms": torch_ms(name, case)}
            else:
                figures = attention.measure(case, jax_candidate(name, case))
        except NotApplicable:
            continue
        except Exception as error:
            figures = {"note": f"{type(error).__name__}: {str(error)[:200]}"}
        print(json.dumps({"case": case_name, "implementation": name, **figures}), flush=True)


def time_in_a_process(name, cases):
    print(f"timing {name}", file=sys.stderr)
    command = [sys.executable, __file__, "--only", name, "--cases", *cases]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        print(f"{name} ended with status {done.returncode}", file=sys.stderr)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def print_table(rows, cases):
    for case in cases:
        ranked = sorted((row for row in rows if row["case"] == case), key=lambda row: row.get("ms", np.inf))
        best = min((row["ms"] for row in ranked if "ms" in row and row["implementation"] not in OURS), default=None)
        print(case)
        for row in ranked:
            name = row["implementation"]
            text = row.get("note") or f"{row['ms']:8.3f} ms"
            if "error" in row:
                text += f"   error {row['error']:.1e}"
            if name in OURS and best and "ms" in row:
                text += f"   {best / row['ms']:.2f}x the fastest peer"
            print(f"  {'ours, ' + name if name in OURS else name:16}{text}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--cases", nargs="+", choices=workloads.ATTENTION, default=list(workloads.ATTENTION))
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", choices=OURS + PEERS, help="time one contender in this process")
    args = parser.parse_args()
    if args.only:
        time_one(args.only, args.cases)
        return
    rows = [row for name in (*OURS, *args.peers) for row in time_in_a_process(name, args.cases)]
    if args.json:
        print(json.dumps(rows, indent=2))
    else:
        print_table(rows, args.cases)


if __name__ == "__main__":
    main()
