"""Takes the peak memory of each process that fine-tunes or exports a large model, and prints it beside its limit.

    python benchmarks/large_model.py [--parameters 1.5e9] [--folder DIR] [--config.KEY=VALUE for the training]

It writes a random bfloat16 model of Llama's shape. Two processes on this machine load it onto a mesh, train it with
LoRA, validate and save. Then the adapted model is exported, and so is the plain one. The folder needs 7 bytes a
parameter. The exit status is 1 if a peak is over its limit.
"""

import argparse
import dataclasses
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

PROCESSES = 2
ROWS = 8
ROW_LENGTH = 16
VOCAB_SIZE = 32_000
HEAD_SIZE = 128
GB = 10**9


@dataclasses.dataclass(frozen=True)
class Shape:
    width: int
    ff_width: int
    layers: int

    @classmethod
    def with_about(cls, parameters):
        width = HEAD_SIZE * max(1, round(16 * (parameters / 1.5e9) ** (1 / 3)))
        empty = cls(width, width * 11 // 4, layers=0)
        return dataclasses.replace(
            empty, layers=max(1, round((parameters - empty.parameters) / empty.layer_parameters))
        )

    @property
    def layer_parameters(self):
        return 4 * self.width**2 + 3 * self.width * self.ff_width

    @property
    def parameters(self):
        return self.layers * self.layer_parameters + 2 * VOCAB_SIZE * self.width

    @property
    def activation_bytes(self):
        """One process's, in float32: each layer's input, and one layer's values and the logits with gradients."""
        per_token = self.layers * self.width + 2 * (6 * self.width + 3 * self.ff_width + VOCAB_SIZE)
        return 4 * per_token * ROWS * ROW_LENGTH // PROCESSES


def write_model_and_text(shape, folder):
    """Runs in a process of its own, since a child's peak memory starts at its parent's."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    from transformer_jax.data import demo
    from transformer_jax.models import ModelConfig, param_shapes
    from transformer_jax.storage.model_io import export_model
    from transformer_jax.storage.saved import SavedModel
    from transformer_jax.tokenizers.trained import SentencePieceTokenizer
    from transformer_jax.weights.lazy import LazyArray, matrix_stack_axes

    def random_weight(path, like):
        if like.ndim == 1 or path[-1].key == "scale":
            return np.ones(like.shape, np.float32)

        def read(index):
            rng = np.random.default_rng([zlib.crc32(str(path).encode()), *index])
            return ((rng.random(like.shape[-2:], np.float32) - 0.5) * 0.05).astype(jnp.bfloat16)

        return LazyArray(like.shape, np.dtype(jnp.bfloat16), read, matrix_stack_axes(like.shape))

    config = ModelConfig(
        kind="decoder",
        vocab_size=VOCAB_SIZE,
        width=shape.width,
        ff_width=shape.ff_width,
        heads=shape.width // HEAD_SIZE,
        decoder_layers=shape.layers,
        pre_norm=True,
        norm="rms",
        positions="rope",
        activation="silu",
        gated=True,
        use_bias=False,
        tie_embeddings=False,
        scale_embeddings=False,
        dropout=0.0,
    )
    lines = [english for english, _ in demo.pairs("test")]
    (folder / "train.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (folder / "val.txt").write_text(demo.pairs("val")[0][0] + "\n", encoding="utf-8")
    params = jax.tree.map_with_path(random_weight, param_shapes(config))
    tokenizer = SentencePieceTokenizer.train(lines, 700, sentences=False)
    export_model(SavedModel(config, params, tokenizer), folder / "base", "huggingface")


def start(*arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-m", "transformer_jax", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=sys.stderr)


def peak_bytes(process):
    """Waits for a process, and gives the most memory that it has had resident."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"this failed: {' '.join(process.args)}")
    return usage.ru_maxrss * 1024


def train_on_mesh(folder, overrides):
    """The peak of each process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {
        "train.init_from": folder / "base",
        "train.lora_rank": 8,
        "train.steps": 2,
        "train.log_every": 1,
        "train.batch_tokens": ROWS * ROW_LENGTH,
        "data.train": folder / "train.txt",
        "data.val": folder / "val.txt",
        "data.max_length": ROW_LENGTH,
        "model.dtype": "bfloat16",
        "model.remat": "full",
        "mesh.fsdp": PROCESSES,
    }
    command = ["train", "--config", "finetune", "--workdir", folder / "run"]
    command += [*(f"--config.{key}={value}" for key, value in settings.items()), *overrides]
    command += ["--coordinator", f"127.0.0.1:{port}", "--num-processes", PROCESSES]
    processes = [start(*command, "--process-id", number) for number in range(PROCESSES)]
    try:
        return list(map(peak_bytes, processes))
    finally:
        for process in processes:
            process.kill()


def export(model, form):
    """The peak of the process."""
    destination = model.with_name("export")
    peak = peak_bytes(start("export", model, destination, "--format", form))
    shutil.rmtree(destination)
    return peak


def measure(shape, folder, overrides):
    """Yields each process's name, peak and limit."""
    writer = multiprocessing.get_context("spawn").Process(target=write_model_and_text, args=(shape, folder))
    writer.start()
    writer.join()
    if writer.exitcode:
        sys.exit("the model could not be written")

    own_shards = 2 * shape.parameters / PROCESSES
    for number, peak in enumerate(train_on_mesh(folder, overrides)):
        yield f"LoRA, process {number}", peak, 1.3 * own_shards + GB + shape.activation_bytes
    yield "export of the run, merged", export(folder / "run", "huggingface"), 1.3 * own_shards + GB
    for form in "native", "huggingface":
        yield f"plain export, {form}", export(folder / "base", form), 5 * shape.parameters


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--parameters", type=float, default=1.5e9)
    parser.add_argument("--folder", help="where the temporary files go")
    args, overrides = parser.parse_known_args()
    shape = Shape.with_about(args.parameters)
    print(f"{shape.parameters:,} parameters: {shape.layers} layers of width {shape.width}", flush=True)
    is_over = False
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for name, peak, limit in measure(shape, Path(folder), overrides):
            verdict = "within" if peak <= limit else "OVER"
            per_parameter = f"{peak / shape.parameters:.2f} bytes a parameter"
            print(f"{name:<27} {peak / GB:5.2f} GB, {verdict} {limit / GB:5.2f} GB  ({per_parameter})", flush=True)
            is_over |= peak > limit
    sys.exit(int(is_over))


if __name__ == "__main__":
    main()
