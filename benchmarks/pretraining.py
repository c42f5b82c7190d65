"""Measures preparing a pretraining corpus: the peak memory at each size, and the speed against the bare tokenizer.

    python benchmarks/pretraining.py TEXT 100e6 1e9 [--tokenizer MODEL] [--form parquet] [--folder DIR]

For each number of tokens, TEXT is written out as that many in shards of that form. A new process then prepares them
as `train` does, and streams batches through two changes of group. It needs 7 bytes of disk for each token.
"""

import argparse
import itertools
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from transformer_jax.compressed import zstd
from transformer_jax.config.recipes import read_draft
from transformer_jax.storage.run import RunFolder
from transformer_jax.storage.tokenizer_source import read_tokenizer
from transformer_jax.training.costs import peak_memory
from transformer_jax.training.job import open_run, prepare
from transformer_jax.training.parts import Parts

DOCUMENT_CHARACTERS = 4000  # about the mean of web text
SHARD_TOKENS = 10_000_000
BARE_SHARDS = 10  # the bare tokenizer is timed on this many, before the preparation and again after it
BARE_BATCH = 1000  # documents
SETTINGS = {"train.batch_tokens": 2**18, "train.steps": 1}


def documents_of(text):
    documents = [""]
    for line in text.splitlines(keepends=True):
        if len(documents[-1]) > DOCUMENT_CHARACTERS:
            documents.append("")
        documents[-1] += line
    return documents


def write_shards(folder, documents, count, shards):
    """Each shard starts with its own number, as shards with the same content would be tokenised only once."""
    lines = itertools.cycle([json.dumps({"text": document}) + "\n" for document in documents])
    for shard in range(shards):
        with (folder / f"{shard:05}.jsonl").open("w") as out:
            out.write(json.dumps({"text": f"Shard {shard}."}) + "\n")
            out.writelines(itertools.islice(lines, count // shards))


def convert(shard, form):
    """Writes a shard of JSON lines again in another form. The first stays, for the bare tokenizer."""
    if form == "parquet":
        import pyarrow.json  # only here, so that it does not count in the other forms' peak memory
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.json.read_json(shard), shard.with_suffix(".parquet"), compression="zstd")
    elif form == "jsonl.zst":
        shard.with_suffix(".jsonl.zst").write_bytes(zstd.compress(shard.read_bytes()))


def bare_speed(tokenizer_name, shards):
    """Tokens a second of the library's batch call that gives lists of ids, on all cores. Reading is not timed."""
    tokenizer = read_tokenizer(tokenizer_name)
    tokens = 0
    seconds = 0.0
    for shard in shards[:BARE_SHARDS]:
        with shard.open() as lines:
            texts = [json.loads(line)["text"] for line in lines]
        began = time.perf_counter()
        for start in range(0, len(texts), BARE_BATCH):
            tokens += sum(map(len, library_ids(tokenizer, texts[start : start + BARE_BATCH])))
        seconds += time.perf_counter() - began
    return tokens / seconds


def library_ids(tokenizer, texts):
    if hasattr(tokenizer, "processor"):
        return tokenizer.processor.encode(texts)
    return [encoding.ids for encoding in tokenizer._pipeline.encode_batch(texts, add_special_tokens=False)]


def prepare_and_stream(folder, form, tokenizer_name):
    draft = read_draft("gpt2", SETTINGS | {"data.train": f"{folder}/*.{form}", "data.tokenizer": tokenizer_name})
    run = RunFolder(folder / "run")
    with run.locked():
        began = time.perf_counter()
        opened = open_run(draft, run, Parts())
        opened_at = time.perf_counter()
        job = prepare(draft, run, Parts(), *opened)
        prepared_at = time.perf_counter()
    prepared_peak = peak_memory()

    steps = 5 * max(job.data.group_rows) // (2 * job.rows) + 1
    for step in range(1, steps + 1):
        job.batches.batch(step)
    return {
        "tokens": job.data.summary.tokens,
        "opening": opened_at - began,
        "preparing": prepared_at - opened_at,
        "prepared_peak": prepared_peak,
        "stream_speed": steps * job.tokens_per_step / (time.perf_counter() - prepared_at),
        "stream_peak": peak_memory(),
    }


def alone(work, *arguments):
    """Runs `work` in a new process, so that no other's memory counts in its peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def measure(folder, documents, tokens, form, tokenizer_name):
    tokenizer = read_tokenizer(tokenizer_name)
    document_tokens = sum(map(len, tokenizer.encode(documents))) / len(documents)
    write_shards(folder, documents, round(tokens / document_tokens), max(1, round(tokens / SHARD_TOKENS)))
    shards = sorted(folder.glob("*.jsonl"))
    for shard in shards:
        convert(shard, form)

    bare_before = alone(bare_speed, tokenizer_name, shards)
    found = alone(prepare_and_stream, folder, form, tokenizer_name)
    bare = (bare_before + alone(bare_speed, tokenizer_name, shards)) / 2
    speed = found["tokens"] / found["preparing"]
    whole_speed = found["tokens"] / (found["opening"] + found["preparing"])
    print(f"{found['tokens']:,} tokens in {len(shards)} shards; the bare tokenizer gives {bare / 1e6:.1f} M a second")
    print(f"  preparing: {found['preparing']:.1f} s, {speed / 1e6:.1f} M tokens/s, {speed / bare:.0%} of bare")
    print(
        f"  with {found['opening']:.1f} s for opening the run and hashing the shards: {whole_speed / bare:.0%} of bare"
    )
    print(f"  peak memory: {found['prepared_peak'] >> 20:,} MiB")
    print(f"  streaming: {found['stream_speed'] / 1e6:.1f} M tokens/s, peak memory {found['stream_peak'] >> 20:,} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("tokens", type=float, nargs="+")
    parser.add_argument("--tokenizer", default="hf:openai-community/gpt2")
    parser.add_argument("--form", choices=["jsonl", "jsonl.zst", "parquet"], default="jsonl")
    parser.add_argument("--folder", help="where the shards and their tokens are written; default: the temporary folder")
    arguments = parser.parse_args()
    for size in arguments.tokens:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
            measure(Path(scratch), documents_of(arguments.text.read_text()), size, arguments.form, arguments.tokenizer)
