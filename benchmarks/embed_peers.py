"""Times `model.embed` beside transformers with length-sorted batches, on this machine's CPU.

    PEER_PYTHON=/path/to/python python benchmarks/embed_peers.py newstest2013.en newstest2014.en [--dtype bfloat16]

That Python needs torch and transformers. Each contender runs in a process of its own, and is timed from a loaded model
to the last vector. So tokenising counts, and so does our compilation, whose cache starts empty.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_LENGTH = 256  # as the model's sentence_bert_config.json says
PEER_BATCH_SIZES = (16, 32, 128)


def ours(dtype):
    import transformer_jax as tj

    return tj.load(f"hf:{MODEL}", dtype=dtype).embed


def peer(dtype, batch_size):
    import torch
    import transformers

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=getattr(torch, dtype), add_pooling_layer=False)

    @torch.inference_mode()
    def embed(texts):
        ids = tokenizer(texts, truncation=True, max_length=MAX_LENGTH).input_ids
        longest_first = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
        vectors = torch.empty(len(ids), model.config.hidden_size)
        for start in range(0, len(ids), batch_size):
            chosen = longest_first[start : start + batch_size]
            batch = tokenizer.pad({"input_ids": [ids[index] for index in chosen]}, return_tensors="pt")
            states = model(**batch).last_hidden_state.float()
            sums = (states * batch.attention_mask[..., None]).sum(dim=1)
            vectors[chosen] = torch.nn.functional.normalize(sums)  # which is the normalised mean
        return vectors.numpy()

    return embed


def contend(folder, dtype, batch_size=None):
    """One contender's side, in its own process."""
    texts = json.loads((folder / "texts.json").read_text())
    embed = peer(dtype, int(batch_size)) if batch_size else ours(dtype)
    began = time.perf_counter()
    cpu_began = time.process_time()
    vectors = embed(texts)
    seconds = time.perf_counter() - began
    np.savez(folder / "result.npz", vectors=vectors, seconds=seconds, cpu_seconds=time.process_time() - cpu_began)


def compare(folder, files, sentences, dtype):
    from transformer_jax.cli.process import GLIBC_TUNABLES

    texts = [line for path in files for line in path.read_text(encoding="utf-8").split("\n") if line][:sentences]
    (folder / "texts.json").write_text(json.dumps(texts))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": str(folder / "cold")}
    # The peer gets the allocator settings of our commands. We run without them, as a library does.
    peer_environment = environment | {"GLIBC_TUNABLES": GLIBC_TUNABLES}

    def result_of(python, environment, *arguments):
        subprocess.run([python, __file__, "--contend", folder, dtype, *arguments], check=True, env=environment)
        return dict(np.load(folder / "result.npz"))

    peer_python = os.environ.get("PEER_PYTHON", sys.executable)
    results = {
        f"transformers, batches of {size}": result_of(peer_python, peer_environment, str(size))
        for size in PEER_BATCH_SIZES
    }
    best = min(results.values(), key=lambda result: result["seconds"])
    results["ours"] = result_of(sys.executable, environment)

    print(f"{len(texts):,} sentences, {MODEL}, {dtype}")
    for name, result in results.items():
        speed = f"{len(texts) / result['seconds']:6,.0f} sentences/s  {best['seconds'] / result['seconds']:.2f}x"
        print(f"{name:30}{result['seconds']:6.1f} s ({result['cpu_seconds']:5.1f} s of CPU)  {speed}")
    print(f"largest difference of the vectors: {np.abs(results['ours']['vectors'] - best['vectors']).max():.1e}")


def main():
    if sys.argv[1:2] == ["--contend"]:
        contend(Path(sys.argv[2]), *sys.argv[3:])
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", help="a sentence a line")
    parser.add_argument("--sentences", type=int, default=5000, help="only the first N")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch), **vars(parser.parse_args()))


if __name__ == "__main__":
    main()
