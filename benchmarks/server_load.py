"""Times `transformer-jax serve` under many clients, beside the same model given all the same texts at once.

    python benchmarks/server_load.py hf:HuggingFaceTB/SmolLM2-135M newstest2014.en
    python benchmarks/server_load.py hf:google-t5/t5-small newstest2014.en --prefix "translate English to German: "
    python benchmarks/server_load.py MODEL newstest2014.en --soak 10

Each client sends its next request as soon as its last is answered. A translator or an encoder gets a line of the file.
A language model gets 1 to 8 lines as a prompt, and streams 16 to 128 greedy tokens. Neither side's loading or
compilation is timed. With --soak, the clients go on for that many minutes, a tenth of them hanging up early, and the
server's memory is reported.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import http.client
import itertools
import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from transformer_jax.cli import process

MOST_LINES = 8
MAX_TOKENS = (16, 32, 64, 128)
REQUESTS = {"decoder": 160, "encoder-decoder": 600, "encoder": 3000}
SOAK_REPORTS = 10


class Job(NamedTuple):
    text: str
    max_tokens: int  # for a language model


class Reply(NamedTuple):
    output: str | list[float]
    first_seconds: float
    seconds: float


def make_jobs(kind, lines, count):
    rng = random.Random(0)
    lines = itertools.cycle(lines)
    sizes = [rng.randint(1, MOST_LINES) if kind == "decoder" else 1 for _ in range(count)]
    return [Job(" ".join(itertools.islice(lines, size)), rng.choice(MAX_TOKENS)) for size in sizes]


@contextlib.contextmanager
def server(args):
    """Starts the command, and gives its port once it is ready."""
    command = [sys.executable, "-m", "transformer_jax", "serve", args.model, "--port", "0", "--dtype", args.dtype]
    command += ["--rows", str(args.clients), "--prefix", args.prefix]
    began = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            while not (line := child.stderr.readline()).startswith("Ready at"):
                print(line or sys.exit("The server did not start."), end="", file=sys.stderr)
            print(f"ready after {time.perf_counter() - began:.0f} s", flush=True)
            yield int(line.rpartition(":")[2])
        finally:
            child.terminate()
            print(child.stderr.read(), end="", file=sys.stderr)


def metrics(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
        return {sample.name.removeprefix("transformer_jax_"): sample.value for f in families for sample in f.samples}


def ask(port, kind, job, hangs_up=False):
    path, body = {
        "decoder": (
            "/v1/completions",
            {"prompt": job.text, "max_tokens": job.max_tokens, "temperature": 0, "stream": True},
        ),
        "encoder-decoder": ("/translate", {"q": job.text, "source": "en", "target": "de"}),
        "encoder": ("/v1/embeddings", {"input": job.text}),
    }[kind]
    began = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        if hangs_up:
            time.sleep(random.random())
            return None
        response = connection.getresponse()
        first = response.readline()
        first_seconds = time.perf_counter() - began
        text = (first + response.read()).decode()
    assert response.status == 200, text
    if kind == "decoder":
        events = [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n")[:-2]]
        output = "".join(event["choices"][0]["text"] for event in events)
    else:
        reply = json.loads(text)
        output = reply["data"][0]["embedding"] if kind == "encoder" else reply["translatedText"]
    return Reply(output, first_seconds, time.perf_counter() - began)


def offline(model, jobs, prefix):
    """All the jobs in one call."""
    from transformer_jax.decoding.sampling import Sampling
    from transformer_jax.inference import generate
    from transformer_jax.inference.continuation import Ending
    from transformer_jax.tasks import LanguageModel

    texts = [job.text for job in jobs]
    if model.config.kind != "decoder":
        return model.embed(texts) if model.config.kind == "encoder" else model.translate(texts, prefix=prefix)
    # `Model.generate` has one limit for all its prompts, and a call for each limit would be slower than this.
    task = model.require(LanguageModel, "generating")
    requests = generate.requests_for(task, texts, 1, Sampling(0, None, None), 0, str, collections.Counter())
    requests = [request._replace(max_tokens=job.max_tokens) for request, job in zip(requests, jobs, strict=True)]
    with model.computing() as on_device:
        outputs = generate.generate(on_device, model.tokenizer, requests, Ending(model.tokenizer.end_ids))
    return [output.text for output in outputs]


def is_same(served, expected):
    if isinstance(served, str):
        return served == expected
    return max(abs(expected - served)) < 1e-4


def compare(args, model, jobs):
    kind = model.config.kind
    with server(args) as port, concurrent.futures.ThreadPoolExecutor(args.clients) as clients:
        cpu_before = metrics(port)["process_cpu_seconds_total"]
        began = time.perf_counter()
        replies = list(clients.map(lambda job: ask(port, kind, job), jobs))
        served_seconds = time.perf_counter() - began
        counted = metrics(port)
        served_cpu = counted["process_cpu_seconds_total"] - cpu_before

    offline(model, jobs, args.prefix)  # which compiles
    cpu_before = time.process_time()
    began = time.perf_counter()
    expected = offline(model, jobs, args.prefix)
    offline_seconds = time.perf_counter() - began
    offline_cpu = time.process_time() - cpu_before

    print(
        f"{len(jobs):,} requests from {args.clients} clients, with {counted['input_tokens_total']:,.0f} tokens in and "
        f"{counted['output_tokens_total']:,.0f} out, and {counted['compilations_total']:.0f} compilations"
    )
    tokens = counted["output_tokens_total"] or counted["input_tokens_total"]
    for name, seconds, cpu in ("server", served_seconds, served_cpu), ("offline", offline_seconds, offline_cpu):
        rates = f"{len(jobs) / seconds:.2f} requests/s, {tokens / seconds:,.0f} tokens/s"
        print(f"{name}: {seconds:.1f} s, {rates}, {cpu:.1f} s of CPU")
    print(f"the server has {offline_seconds / served_seconds:.0%} of the offline rate")
    for name, column in {"first output": "first_seconds", "whole reply": "seconds"}.items():
        percentiles = statistics.quantiles([getattr(reply, column) for reply in replies], n=100, method="inclusive")
        print(f"{name}: median {percentiles[49]:.2f} s, 95th percentile {percentiles[94]:.2f} s")
    same = sum(is_same(reply.output, output) for reply, output in zip(replies, expected, strict=True))
    print(f"{same:,} of {len(jobs):,} replies equal the offline ones")


def soak(args, kind, jobs):
    with server(args) as port, concurrent.futures.ThreadPoolExecutor(args.clients) as clients:
        began = time.monotonic()
        answered = itertools.count()

        def client(seed):
            rng = random.Random(seed)
            while time.monotonic() < began + 60 * args.soak:
                ask(port, kind, rng.choice(jobs), hangs_up=rng.random() < 0.1)
                next(answered)

        running = [clients.submit(client, seed) for seed in range(args.clients)]
        for _ in range(SOAK_REPORTS):
            # The batch's cache grows and shrinks with its texts, so a leak shows in the least that is in use.
            sizes = []
            for _ in range(20):
                time.sleep(60 * args.soak / SOAK_REPORTS / 20)
                sizes.append(metrics(port)["process_resident_memory_bytes"] / 2**20)
            minutes = (time.monotonic() - began) / 60
            print(f"{minutes:5.1f} minutes: {min(sizes):,.0f} to {max(sizes):,.0f} MiB", flush=True)
        for future in running:
            future.result()
        counted = metrics(port)
    print(f"{next(answered):,} requests and {counted['compilations_total']:.0f} compilations")


def main():
    process.restart_with_tuned_malloc([Path(__file__).name])  # as the server does
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("text", type=Path, metavar="FILE", help="a sentence a line")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, help="default: by the kind of model")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--prefix", default="", help="a translator's")
    parser.add_argument("--soak", type=float, metavar="MINUTES")
    args = parser.parse_args()
    process.set_up()

    import transformer_jax as tj

    model = tj.load(args.model, dtype=args.dtype)
    kind = model.config.kind
    lines = filter(str.strip, args.text.read_text(encoding="utf-8").split("\n"))
    jobs = make_jobs(kind, lines, args.requests or REQUESTS[kind])
    if args.soak:
        soak(args, kind, jobs)
    else:
        compare(args, model, jobs)


if __name__ == "__main__":
    main()
