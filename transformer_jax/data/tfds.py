"""`tfds:NAME:SPLIT` corpora, read from TensorFlow Datasets without TensorFlow."""

import importlib.util
import logging
from collections.abc import Iterator
from typing import Any

from transformer_jax.data.tables import RecordTable
from transformer_jax.errors import InputError, first_line

log = logging.getLogger(__name__)

RECORDS_PER_READ = 1024


def table(name: str, whole_shards: bool = False) -> RecordTable:
    """The text features of a split. `whole_shards` reads a slice of a Parquet dataset as runs of format 2 did."""
    source = _data_source(name)
    spans = [range(len(source))] if whole_shards else _spans(source, name)

    def records() -> Iterator[dict[str, str]]:
        for span in spans:
            for start in range(0, len(span), RECORDS_PER_READ):
                for record in source.__getitems__(span[start : start + RECORDS_PER_READ]):
                    yield _text_features(record)

    return RecordTable(name, lambda: enumerate(records(), 1))


def _text_features(record: dict[str, Any]) -> dict[str, str]:
    """Bytes that are not UTF-8 become surrogates, which are refused only if that feature is read."""
    texts = {}
    for key, value in record.items():
        if isinstance(value, bytes):
            texts[key] = value.decode(errors="surrogateescape")
        elif isinstance(value, str):
            texts[key] = value
    return texts


def _spans(source: Any, name: str) -> list[range]:
    """Which of a source's records are in its split. A Parquet source holds every shard that a slice touches, whole."""
    shards = source.dataset_info.splits[source.split].file_instructions
    if all(shard.takes_all for shard in shards) or len(source) == sum(shard.take for shard in shards):
        return [range(len(source))]
    spans = []
    start = 0
    for shard in shards:
        spans.append(range(start + shard.skip, start + shard.skip + shard.take))
        start += shard.examples_in_shard
    if start != len(source):
        raise InputError(f"{name}: its files hold {len(source):,} rows, not the {start:,} listed; prepare it again")
    return spans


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
    """Downloads and prepares a dataset that is not on this machine, and returns its builder."""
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
