"""`tfds:NAME:SPLIT` corpora: finding a dataset of TensorFlow Datasets, or preparing it. Reading needs no TensorFlow."""

import contextlib
import functools
import importlib.util
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from transformer_jax import files
from transformer_jax.data import tfds_records
from transformer_jax.data.bucket_files import list_bucket
from transformer_jax.data.corpus_files import File
from transformer_jax.data.tables import Dataset, DatasetPart, RecordTable
from transformer_jax.errors import InputError, first_line

log = logging.getLogger(__name__)

NAME = re.compile(r"tfds:(?P<dataset>[^:]+(?::[\d*]+\.[\d*]+\.[\d*]+)?):(?P<split>(?![\d*]+\.).+)")
# TFDS does not find the datasets in these packages until they are imported.
TEXT_PACKAGES = ("question_answering", "summarization", "text", "text_simplification", "translate")
NEEDS_TENSORFLOW = 'preparing it needs TensorFlow: install the extra with `pip install ".[wmt]"`'


class _Name(NamedTuple):
    dataset: str  # with its config and its version, if they are given
    split: str


def dataset(name: str, legacy: bool = False) -> Dataset:
    """The text features of a split, with a part for each of its files.

    A `legacy` run, of format 1 or 2, had no nested features, and read the whole of each Parquet file in a slice.
    """
    split = _parse(name).split
    builder = find(name) or _prepare(name)
    file_format = _file_format(builder, name)
    try:
        instructions = builder.info.splits[split].file_instructions
    except (AssertionError, KeyError, ValueError) as error:
        raise InputError(f"{name}: {first_line(error)}") from None

    features = [feature for feature in _text_features(builder.info.features) if not (legacy and "/" in feature)]
    if not features:
        raise InputError(f"{name} has no feature that is a text")
    stored = _files_in(os.fspath(builder.data_dir))
    parts = []
    for instruction in instructions:
        if (file := stored.get(instruction.basename())) is None:
            raise InputError(f"{name}: {instruction.filename} is missing; copy or prepare the dataset again")
        rows = range(instruction.skip, instruction.skip + instruction.take)
        if legacy and file_format == "parquet":
            rows = range(instruction.examples_in_shard)
        records = functools.partial(tfds_records.read_texts, file, file_format, rows, features)
        parts.append(DatasetPart(RecordTable(str(file), records, unit="row"), file, identity=(rows.start, rows.stop)))
    return Dataset(name, tuple(parts))


def _parse(name: str) -> _Name:
    if not (match := NAME.fullmatch(name)):
        raise InputError(
            f"{name}: write tfds:NAME:SPLIT or tfds:NAME:VERSION:SPLIT, such as tfds:wmt14_translate/de-en:1.0.0:train"
        )
    return _Name(match["dataset"], match["split"])


def _chosen_folder() -> str | None:
    """TFDS itself reads this variable only when it is imported."""
    return os.environ.get("TFDS_DATA_DIR") or None


def data_folder() -> str:
    """Where this host keeps its datasets."""
    return os.path.expanduser(_chosen_folder() or "~/tensorflow_datasets")  # noqa: PTH111 (it may be a URL)


def _import_tfds() -> Any:
    if not files.is_local(data_folder()):
        files.absolute(data_folder())  # which refuses a bucket that cannot be read, and makes TFDS use our client
    import tensorflow_datasets as tfds

    for package in TEXT_PACKAGES:
        importlib.import_module(f"tensorflow_datasets.{package}")
    return tfds


def find(name: str) -> Any | None:
    """The builder of a corpus's dataset, if this host has it prepared."""
    tfds = _import_tfds()
    try:
        return tfds.core.read_only_builder.builder_from_files(_parse(name).dataset, data_dir=_chosen_folder())
    except tfds.core.DatasetNotFoundError:
        return None
    except Exception as error:  # its name or its description is wrong, and TFDS has no one error for that
        raise InputError(f"{name} cannot be opened: {first_line(error)}") from None


def _prepare(name: str) -> Any:
    """Downloads and prepares a dataset that is not on this machine, and returns its builder."""
    tfds = _import_tfds()
    wanted = _parse(name).dataset
    missing = f"{name} is not in {data_folder()} yet"
    if wanted.startswith("wmt") and not _has_tensorflow():  # said before the long download
        raise InputError(f"{missing}, and {NEEDS_TENSORFLOW}, or train on your own files with --config.data.train=A,B")
    try:
        builder = tfds.builder(wanted, data_dir=_chosen_folder(), file_format="array_record")
        log.info(f"Downloading and preparing {wanted} in {builder.data_dir}, once.")
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for results
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except tfds.core.DatasetNotFoundError:
        raise InputError(f"{missing}, and TensorFlow Datasets knows no dataset of that name") from None
    except Exception as error:  # a builder can fail in any way: the network, a checksum, a missing module
        if isinstance(error, ImportError) and error.name == "tensorflow":
            raise InputError(f"{missing}, and {NEEDS_TENSORFLOW}") from None
        raise InputError(f"{missing}, and cannot be prepared: {' '.join(str(error).split()):.500}") from None
    return find(name) or builder  # as every later run will find it


def _has_tensorflow() -> bool:
    return importlib.util.find_spec("tensorflow") is not None


def _file_format(builder: Any, name: str) -> str:
    """The format of the dataset's own files. The oldest datasets name none."""
    file_format = builder.info.file_format.value if builder.info.file_format else "tfrecord"
    if file_format not in tfds_records.READERS:
        raise InputError(f"{name} is stored as {file_format}; prepare it as one of {', '.join(tfds_records.READERS)}")
    return file_format


def _text_features(features: Any) -> list[str]:
    """The names of the features that are one text each. Those of nested ones, such as `question/text`, come last."""
    return sorted(_texts_within(features.get_tensor_info()), key=lambda name: ("/" in name, name))


def _texts_within(tensors: object, prefix: str = "") -> Iterator[str]:
    for name, tensor in tensors.items() if isinstance(tensors, Mapping) else ():
        if isinstance(tensor, Mapping):
            yield from _texts_within(tensor, f"{prefix}{name}/")
        elif tensor.shape == () and tensor.np_dtype in tfds_records.TEXT_TYPES:
            yield prefix + name


def _files_in(folder: str) -> dict[str, File]:
    listed: Iterable[File] = Path(folder).iterdir() if files.is_local(folder) else list_bucket(f"{folder}/*")
    return {file.name: file for file in listed}
