"""`tfds:NAME:SPLIT` corpora, read from TensorFlow Datasets without TensorFlow."""

import importlib.util
import logging
from collections.abc import Sequence
from typing import Any

from transformer_jax.data.tables import Rows, pick_columns, say_once
from transformer_jax.errors import InputError, first_line

log = logging.getLogger(__name__)

RECORDS_PER_READ = 4096


def read(name: str, columns: Sequence[str], counts: Sequence[int]) -> Rows:
    source, picked = _data_source(name), None
    for start in range(0, len(source), RECORDS_PER_READ):
        records = source.__getitems__(range(start, min(start + RECORDS_PER_READ, len(source))))
        for number, record in enumerate(records, start + 1):
            if picked is None:
                keys = [key for key, value in record.items() if isinstance(value, bytes | str)]
                picked = [keys[i] for i in pick_columns(keys, columns, counts, name)]
                say_once(f"{name}: using the fields {', '.join(map(repr, picked))}; data.columns picks others.")
            try:
                yield number, [text.decode() if isinstance(text := record[key], bytes) else text for key in picked]
            except UnicodeDecodeError:
                raise InputError(f"{name}, line {number}: the text is not UTF-8") from None


def _data_source(name: str) -> Any:
    dataset, _, split = name.removeprefix("tfds:").partition(":")
    if not dataset or not split:
        raise InputError(f"{name}: write tfds:NAME:SPLIT, such as tfds:wmt14_translate/de-en:train")
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import read_only_builder

    try:
        builder = read_only_builder.builder_from_files(dataset)
    except tfds.core.DatasetNotFoundError:
        builder = _prepare(dataset, name)
    try:
        return builder.as_data_source(split)
    except (ValueError, KeyError, NotImplementedError) as error:
        raise InputError(f"{name}: {first_line(error)}") from None


def _prepare(dataset: str, name: str) -> Any:
    import tensorflow_datasets as tfds

    if dataset.startswith("wmt") and importlib.util.find_spec("tensorflow") is None:
        raise InputError(
            f"{name} is not on this machine yet, and preparing it needs TensorFlow: install the extra "
            'with `pip install ".[wmt]"`, or train on your own files with --config.data.train=A,B'
        )
    if dataset.startswith("wmt14"):
        importlib.import_module("tensorflow_datasets.translate.wmt14")  # TFDS does not find it by name alone
    try:
        builder = tfds.builder(dataset, file_format="array_record")
        log.info(f"Downloading and preparing {dataset} in {builder.data_dir}, once.")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except Exception as error:  # a builder can fail in any way: the network, a checksum, a missing module
        raise InputError(f"{name} cannot be prepared: {first_line(error)}") from None
    return builder
