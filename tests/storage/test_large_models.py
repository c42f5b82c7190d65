"""Weights that move a tensor at a time between their files and the devices."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from etils import epath
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from tests.support import FIXTURES, MODERN, ROOT, assert_trees_close, kept_steps, random_like, small_config, tokenizer
from transformer_jax.errors import InputError
from transformer_jax.models import param_shapes
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.storage import checkpoint_weights, checkpoints, tensor_files
from transformer_jax.storage.huggingface import safetensors_files
from transformer_jax.storage.model_io import export_model, load_model, open_model
from transformer_jax.storage.saved import SavedModel
from transformer_jax.storage.tensor_files import TensorFile, write_tensors
from transformer_jax.training.resolve import resolve_config
from transformer_jax.weights import lazy
from transformer_jax.weights.padding import unwrapped
from transformer_jax.weights.partitioning import device_layout
from transformer_jax.weights.placement import place

LLAMA = ROOT / "tests" / "golden" / "llama3"
EXPORT = FIXTURES / "format1" / "export"
TENSORS = {
    "odd": np.arange(3).astype(jnp.bfloat16),
    "scalar": np.array(2.5, np.float32),
    "stack": np.arange(24, dtype=np.float32).reshape(2, 3, 4),
    "transposed": np.arange(6, dtype=np.float16).reshape(2, 3).T,
}


@pytest.fixture
def path(tmp_path):
    write_tensors(epath.Path(tmp_path / "tensors"), TENSORS, {"note": "é"})
    return epath.Path(tmp_path / "tensors")


def peak_bytes(work):
    """The most that Python and NumPy hold at once for `work`."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_our_files_and_those_of_the_safetensors_library_are_alike(path):
    with safetensors.safe_open(path, framework="numpy") as file:
        assert file.metadata() == {"note": "é"}
        np.testing.assert_equal({name: file.get_tensor(name) for name in TENSORS}, TENSORS)
    # PyTorch cannot map a tensor that does not start at a multiple of its type's size.
    assert all(entry.start % TENSORS[name].itemsize == 0 for name, entry in TensorFile(path).entries.items())

    path.write_bytes(safetensors.numpy.save({name: array.copy(order="C") for name, array in TENSORS.items()}))
    file = TensorFile(path)
    np.testing.assert_equal({name: np.asarray(file.array(name)) for name in TENSORS}, TENSORS)
    np.testing.assert_array_equal(file.array("stack")[-1], TENSORS["stack"][1])


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content + b"\0",
        lambda content: b"\xff" * 8 + content[8:],
        lambda content: content.replace(b"[2,3,4]", b"[2,3,5]"),
    ],
)
def test_a_damaged_file_is_refused_as_it_is_opened(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match="tensors is damaged"):
        TensorFile(path)


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"x": {"shape": [2], "data_offsets": [0, 8]}},
        {"x": {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]}},
        {"x": {"dtype": "F32", "shape": [2.0], "data_offsets": [0, 8]}},
        {"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8, 8]}},
        {"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}, "__metadata__": ["format"]},
    ],
)
def test_a_malformed_header_gets_one_message(path, header):
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + bytes(8))
    with pytest.raises(InputError, match=r"tensors is damaged \(its header is not that of a safetensors file\)$"):
        TensorFile(path)


def test_an_open_file_never_gives_the_values_of_its_successor(path):
    replaced = TensorFile(path).array("scalar")
    write_tensors(path, TENSORS | {"scalar": np.array(7, np.float32)})
    assert np.asarray(replaced) == 2.5

    overwritten = TensorFile(path).array("scalar")
    path.write_bytes(path.read_bytes())
    os.utime(path, (0, 0))  # a file system's clock may not have moved
    with pytest.raises(InputError, match="has been overwritten since it was opened"):
        np.asarray(overwritten)


@given(st.sampled_from([(1, 1), (3, 2), (5, 1), (8, 1), (2, 4)]), st.integers(1, 9), st.integers(0, 2))
def test_each_device_gets_its_part_of_tensors_that_are_read_once(mesh_shape, width, stacked_axes):
    fsdp, tensor = mesh_shape
    mesh = make_mesh(data=1, fsdp=fsdp, tensor=tensor, devices=jax.devices()[: fsdp * tensor])
    whole = np.arange(1, 1 + 2 * width * 4, dtype=np.float32).reshape(2, width, 4)
    reads = []
    stored = lazy.LazyArray(whole.shape, whole.dtype, lambda index: reads.append(index) or whole[index], stacked_axes)
    weights = {"up": {"kernel": stored}}

    placed = unwrapped(place(weights, device_layout(weights, mesh)))["up"]["kernel"]
    assert reads == list(np.ndindex(whole.shape[:stacked_axes]))
    assert placed.addressable_shards[0].data.shape == (2, -(-width // fsdp), 4 // tensor)
    np.testing.assert_array_equal(placed, np.pad(whole, ((0, 0), (0, -width % fsdp), (0, 0))))


def test_opening_a_model_and_planning_its_training_read_no_weights(monkeypatch):
    reads = []
    read = tensor_files._LocalBytes.read
    monkeypatch.setattr(tensor_files._LocalBytes, "read", lambda self, *at: reads.append(at) or read(self, *at))
    assert resolve_config("finetune", {"train.init_from": str(LLAMA)}, "plan").model.width == 12
    assert [start for start, _ in reads] == [0, 8]  # the header's length, and the header


def test_a_large_export_has_shards_and_an_index(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_files, "SHARD_BYTES", 2000)  # less than a token table
    export_model(open_model(LLAMA), tmp_path, "huggingface")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    shards = {path.name: safetensors.numpy.load_file(path) for path in tmp_path.glob("*.safetensors")}
    expected = safetensors.numpy.load_file(LLAMA / "model.safetensors")

    assert f"model-00003-of-{len(shards):05}.safetensors" in shards
    np.testing.assert_equal({name: shards[shard][name] for name, shard in index["weight_map"].items()}, expected)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in expected.values())
    assert all(len(shard) == 1 or sum(x.nbytes for x in shard.values()) <= 2000 for shard in shards.values())


def test_a_model_on_a_mesh_reads_its_params_when_asked_and_takes_edits(tmp_path):
    folder = shutil.copytree(EXPORT, tmp_path / "export")
    model = tj.load(folder, mesh={"fsdp": 8})
    shutil.rmtree(folder)
    assert_trees_close(model.params, tj.load(EXPORT).params, rtol=0)
    model.params["embedding"]["tokens"][0, 0] = np.nan
    model.params["embedding"]["tokens"] = model.params["embedding"]["tokens"].copy()
    with pytest.raises(InputError, match="embedding/tokens hold NaN"):
        model.translate(["The book."])


def test_an_export_that_meets_a_tensor_that_is_not_finite_leaves_nothing(tmp_path):
    folder = shutil.copytree(EXPORT, tmp_path / "model")
    tensors = safetensors.numpy.load_file(folder / "params.safetensors")
    tensors[max(tensors)][-1] = np.inf
    safetensors.numpy.save_file(tensors, folder / "params.safetensors")
    opened = open_model(folder)
    with pytest.raises(InputError, match=f"its weights {max(tensors)} hold infinity"):
        export_model(opened, tmp_path / "export")
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("large_layer", [1, 2**20], ids=["a chunk for each layer", "one chunk"])
def test_checkpoints_are_averaged_a_layer_at_a_time_and_a_short_one_is_found(tmp_path, monkeypatch, large_layer):
    monkeypatch.setattr(checkpoints, "LARGE_LAYER", large_layer)
    stacks = np.random.default_rng(0).normal(size=(2, 3, 32, 32)).astype(np.float32)
    with contextlib.closing(checkpoints.CheckpointWriter(tmp_path)) as writer:
        for step, stack in enumerate(stacks):
            writer.save(step, {"kernel": jnp.asarray(stack)}, {}, keep=[0])
    averaged = checkpoint_weights.average_params(tmp_path, [0, 1])["kernel"]
    np.testing.assert_allclose(averaged[2], stacks.mean(0)[2], atol=1e-6)
    chunk_shape = checkpoint_weights._StoredParams(tmp_path / "0" / "params").chunk_shape("kernel")
    assert chunk_shape == (1 if large_layer == 1 else 3, 32, 32)

    assert checkpoints.opens(tmp_path, 1)
    chunks = max((tmp_path / "1" / "params").rglob("d/*"), key=lambda file: file.stat().st_size)
    chunks.write_bytes(chunks.read_bytes()[:-1000])  # an index of no further use follows the last chunk
    assert not checkpoints.opens(tmp_path, 1)
    with pytest.raises(InputError, match="params is damaged"):
        np.asarray(checkpoint_weights.average_params(tmp_path, [0, 1])["kernel"])


def save_kernel(directory, step, kernel):
    with contextlib.closing(checkpoints.CheckpointWriter(directory)) as writer:
        writer.save(step, {"kernel": jnp.asarray(kernel)}, {}, keep=[])


def test_a_large_layer_of_small_experts_is_read_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "LARGE_LAYER", 4 * 8 * 8)
    experts = np.arange(3 * 4 * 8 * 8, dtype=np.float32).reshape(3, 4, 8, 8)
    save_kernel(tmp_path, 1, experts)
    assert checkpoint_weights._StoredParams(tmp_path / "1" / "params").chunk_shape("kernel") == (1, 4, 8, 8)
    np.testing.assert_array_equal(checkpoint_weights.average_params(tmp_path, [1])["kernel"], experts)


def test_an_open_checkpoint_never_gives_the_values_of_its_successor(tmp_path):
    save_kernel(tmp_path, 1, np.ones((2, 2)))
    opened = checkpoint_weights.average_params(tmp_path, [1])["kernel"]
    shutil.rmtree(tmp_path / "1")
    with pytest.raises(InputError, match="1 has been deleted or replaced since it was opened"):
        np.asarray(opened)
    save_kernel(tmp_path, 1, np.zeros((2, 2)))
    with pytest.raises(InputError, match="1 has been deleted or replaced since it was opened"):
        np.asarray(opened)


def test_a_small_model_outlives_the_checkpoint_that_it_was_opened_from(tmp_path):
    run = shutil.copytree(FIXTURES / "format3" / "run", tmp_path / "run")
    name = f"{run}@{max(kept_steps(run))}"
    expected = load_model(name).params
    opened = open_model(name)
    shutil.rmtree(run / "checkpoints")
    assert_trees_close(lazy.in_memory(opened.params), expected, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["native", "huggingface"])
@pytest.mark.parametrize("form", ["native", "huggingface"])
def test_an_export_holds_a_small_part_of_the_model(tmp_path, source, form):
    shape = {"width": 256, "ff_width": 512, "decoder_layers": 24, "vocab_size": tokenizer().vocab_size}
    config = small_config(kind="decoder", **MODERN, **shape)
    params = random_like(param_shapes(config))
    export_model(SavedModel(config, params, tokenizer()), tmp_path / "model", source)
    opened = open_model(tmp_path / "model")
    model_bytes = sum(x.nbytes for x in jax.tree.leaves(params))
    assert peak_bytes(lambda: export_model(opened, tmp_path / "export", form)) < model_bytes / 10


@pytest.mark.slow
@pytest.mark.parametrize("form", ["native", "huggingface"])
def test_a_model_goes_to_a_bucket_and_back(bucket, form):
    export_model(open_model(LLAMA), f"{bucket.url}/model", form)
    assert_trees_close(*(as_float32(load_model(name).params) for name in (f"{bucket.url}/model", LLAMA)), rtol=0)

    opened = open_model(f"{bucket.url}/model")
    name = "model/params.safetensors" if form == "native" else "model/model.safetensors"
    bucket.put(name, bucket.get(name)[:-1] + b"\1")
    with pytest.raises(InputError, match="has been overwritten since it was opened"):
        lazy.in_memory(opened.params)


def as_float32(params):
    return jax.tree.map(lambda x: x.astype(np.float32), params)


@pytest.mark.slow
def test_two_hosts_stay_within_their_memory_with_lora(tmp_path):
    script = ROOT / "benchmarks" / "large_model.py"
    command = [sys.executable, script, "--parameters", "1.5e8", "--folder", tmp_path]
    command.append("--config.model.scan_layers=true")  # by default, only a model near the size of the memory gets that
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("within") == 5
