"""Times LoRA on SmolLM2-135M-Instruct beside transformers with PEFT, on this machine's CPU, and takes the peak memory.

    PEER_PYTHON=/path/to/python python benchmarks/lora_peers.py [--dtype bfloat16] [--config.KEY=VALUE for our side]

That Python needs torch, transformers and peft. Both sides train rank 8 on every matrix of the layers, with AdamW, on
the assistant's turns of the same conversations. We run the `train` command. The peer pads batches of 8 conversations.
Speeds count the conversations' own tokens, and leave out each side's first step.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from transformer_jax.cli.process import GLIBC_TUNABLES
from transformer_jax.data import demo
from transformer_jax.storage.model_io import read_model
from transformer_jax.tokenizers.chat import chat_format

PEER = [os.environ.get("PEER_PYTHON", sys.executable), str(Path(__file__).with_name("lora_peer_side.py"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 8
CONVERSATIONS = 400
MAX_LENGTH = 256


class Result(NamedTuple):
    tokens_per_second: float
    peak_bytes: int


def write_conversations(folder):
    """Conversations of 1 to 4 exchanges: as messages for us, and as the same tokens for the peer."""
    template = chat_format(read_model(f"hf:{MODEL}").tokenizer)
    pairs = demo.pairs("test")
    rng = random.Random(0)
    rows, tokenized = [], []
    while len(rows) < CONVERSATIONS:
        messages = []
        for english, german in rng.sample(pairs, rng.randint(1, 4)):
            messages.append({"role": "user", "content": f"Say in German: {english}"})
            messages.append({"role": "assistant", "content": german})
        tokens, replies = template.conversation(messages)
        tokens = tokens[: replies[-1][1]]
        if len(tokens) <= MAX_LENGTH:
            rows.append(json.dumps({"messages": messages}) + "\n")
            tokenized.append({"tokens": tokens, "replies": replies})
    (folder / "chats.jsonl").write_text("".join(rows))
    (folder / "tokens.json").write_text(json.dumps(tokenized))


def run(command, **environment):
    """A process's output, and the most memory that it held."""
    environment |= os.environ | {"JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[1]} failed")
    return output, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def ours(folder, dtype, steps, overrides):
    settings = {
        "train.init_from": f"hf:{MODEL}",
        "train.lora_rank": RANK,
        "train.steps": steps,
        "train.log_every": 1,
        "data.train": folder / "chats.jsonl",
        "model.dtype": dtype,
    }
    command = [sys.executable, "-m", "transformer_jax", "train", "--config", "finetune", "--workdir", folder / "run"]
    command += [*(f"--config.{key}={value}" for key, value in settings.items()), *overrides]
    _, peak_bytes = run(command, JAX_COMPILATION_CACHE_DIR=str(folder / "cold"))
    reports = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines()[1:])
    seconds_per_token = [1 / report["tokens_per_second"] for report in reports]
    return Result(len(seconds_per_token) / sum(seconds_per_token), peak_bytes)


def peer(folder, dtype, steps, **environment):
    output, peak_bytes = run([*PEER, MODEL, folder / "tokens.json", RANK, dtype, steps], **environment)
    return Result(float(output), peak_bytes)


def main(folder, dtype, steps, overrides):
    # A child's peak memory is at least its parent's, so this process must never hold the model.
    run([sys.executable, __file__, "--write", folder])
    peers = {
        "PEFT": peer(folder, dtype, steps),
        "PEFT, our malloc settings": peer(folder, dtype, steps, GLIBC_TUNABLES=GLIBC_TUNABLES),
    }
    fastest = max(result.tokens_per_second for result in peers.values())
    smallest = min(result.peak_bytes for result in peers.values())
    for name, (speed, peak_bytes) in (peers | {"ours": ours(folder, dtype, steps, overrides)}).items():
        memory = f"{peak_bytes / 1e9:5.2f} GB {peak_bytes / smallest:5.2f}x"
        print(f"{dtype:9}{name:27}{speed:6,.0f} tokens/s {speed / fastest:5.2f}x  {memory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--write", type=Path, metavar="DIR", help="only write the conversations there")
    arguments, overrides = parser.parse_known_args()
    if arguments.write:
        write_conversations(arguments.write)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch), arguments.dtype, arguments.steps, overrides)
