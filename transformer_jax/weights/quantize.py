"""Rounding weights to `Int8` on the host, a tensor at a time as they are read. It needs no sample of text.

Two kinds of weight are prone to outliers, and keep a small part in floating point:

- A feed-forward's down projection. A few of its inputs can be a thousand times the others, and they are those that
  have its largest weights (Yu et al., 2024). Their rows stay whole.
- A token table. All tokens share large offsets in a few columns, so its mean row is taken out, and its columns are
  brought closer in size.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from transformer_jax.kernels.int8 import AXES, LARGEST, Int8, rotation
from transformer_jax.weights import lazy
from transformer_jax.weights.lazy import HostArray, Index, LazyArray
from transformer_jax.weights.roles import Role, Use

ROTATION_SIZE = 32
WHOLE_ROWS = 8  # of a down projection
CHUNK_ELEMENTS = 2**17  # the numbers that are made float32 at a time

ByOutput = Float[np.ndarray, "outputs inputs"]
Arrays = dict[str, np.ndarray]  # those of one `Int8`, by name


def can_quantize(role: Role, shape: tuple[int, ...]) -> bool:
    """Whether a parameter is a token table, a matrix or a stack of matrices."""
    return len(shape) == 2 if role.use is Use.TOKEN_TABLE else role.use is Use.MATRIX and len(shape) >= 2


def quantized(weight: HostArray, role: Role, mesh: Mesh, input_bytes: int = 1) -> Int8:
    """A weight in the form for this mesh's devices. Its arrays are lazy: nothing is read until they are."""
    is_table = role.use is Use.TOKEN_TABLE
    *stack, inputs, outputs = weight.shape[::-1] if is_table else weight.shape
    rotation_size = _rotation_size(inputs, role, mesh)
    if is_table:
        quantize, rank = _table, 1
    elif role.axes[-2] == "mlp":
        quantize, rank = _down_projection, min(WHOLE_ROWS, inputs)
    else:
        quantize, rank = _matrix, 0

    waiting: dict[Index, Arrays] = {}  # a matrix is quantized once, and each of its arrays waits here until it is read

    def read(name: str, index: Index) -> np.ndarray:
        if name not in waiting.get(index, ()):
            matrix = lazy.values(weight[index])
            waiting[index] = quantize(matrix if is_table else matrix.T, rotation_size)
        return waiting[index].pop(name)

    def unread(name: str) -> Any:
        sizes = {"inputs": inputs, "outputs": outputs, "rank": rank}
        shape = (*stack, *(sizes[axis] for axis in AXES[name]))
        dtype = np.dtype(np.int8 if name == "values" else np.float32)
        return LazyArray(shape, dtype, functools.partial(read, name), len(stack))

    int8 = Int8(
        unread("values"), unread("scales"), rotation_size=rotation_size, input_bytes=input_bytes, is_table=is_table
    )
    return (
        dataclasses.replace(int8, input_scales=unread("input_scales"), a=unread("a"), b=unread("b")) if rank else int8
    )


def _rotation_size(inputs: int, role: Role, mesh: Mesh) -> int:
    """The rotation is for the sake of a token's inputs, which only a CPU rounds."""
    if mesh.devices.flat[0].platform != "cpu":
        return 1
    if role.is_of_experts and role.axes[-2] == "mlp":  # each device rotates its own part of an expert's inner layer
        inputs //= math.gcd(inputs, mesh.shape["tensor"])
    return math.gcd(inputs, ROTATION_SIZE)


def _matrix(matrix: ByOutput, rotation_size: int) -> Arrays:
    return _rounded(_chunks(matrix), matrix.shape, rotation_size)


def _down_projection(matrix: ByOutput, rotation_size: int) -> Arrays:
    peaks = functools.reduce(np.maximum, (np.abs(chunk).max(axis=0) for chunk in _chunks(matrix)))
    whole = np.argsort(-peaks, kind="stable")[:WHOLE_ROWS]
    selection = (np.arange(len(peaks))[:, None] == whole).astype(np.float32)
    is_rounded = 1 - selection.sum(axis=1)
    arrays = _rounded((chunk * is_rounded for chunk in _chunks(matrix)), matrix.shape, rotation_size)
    return arrays | {"input_scales": is_rounded, "a": selection, "b": matrix[:, whole].T.astype(np.float32)}


def _table(matrix: ByOutput, rotation_size: int) -> Arrays:
    mean = np.sum([chunk.sum(axis=0) for chunk in _chunks(matrix)], axis=0) / len(matrix)
    variance = np.sum([np.square(chunk - mean).sum(axis=0) for chunk in _chunks(matrix)], axis=0) / len(matrix)
    # The root of the deviation leaves half of the columns' differences in the table, and moves half to its inputs.
    sizes = np.where(variance > 0, variance**0.25, 1)
    arrays = _rounded(((chunk - mean) / sizes for chunk in _chunks(matrix)), matrix.shape, rotation_size)
    return arrays | {"input_scales": sizes, "a": mean[:, None], "b": np.ones((1, len(matrix)), np.float32)}


def _chunks(matrix: ByOutput) -> Iterator[ByOutput]:
    """A few outputs at a time, in float32."""
    outputs = max(1, CHUNK_ELEMENTS // matrix.shape[1])
    for start in range(0, len(matrix), outputs):
        yield np.ascontiguousarray(matrix[start : start + outputs], np.float32)


def _rounded(chunks: Iterator[ByOutput], shape: tuple[int, ...], rotation_size: int) -> Arrays:
    """The values and the scales of a matrix that comes in chunks. Each output's largest weight becomes 127."""
    values = np.empty(shape, np.int8)
    scales = np.empty(shape[0], np.float32)
    start = 0
    for chunk in chunks:
        if rotation_size > 1:
            chunk = (chunk.reshape(-1, rotation_size) @ rotation(rotation_size)).reshape(chunk.shape)
        own = slice(start, start + len(chunk))
        scales[own] = np.abs(chunk).max(axis=1) / LARGEST
        values[own] = np.rint(chunk / np.maximum(scales[own, None], np.finfo(np.float32).tiny))
        start = own.stop
    return {"values": values, "scales": scales}
