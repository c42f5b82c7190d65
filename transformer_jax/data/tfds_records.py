"""The records in one file of a TensorFlow Datasets dataset. In every format, each is a serialised `tf.Example`."""

import contextlib
import itertools
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from transformer_jax.data.corpus_files import File, damaged, open_bytes
from transformer_jax.data.tables import BrokenText, Records
from transformer_jax.errors import first_line

TEXT_TYPES = (np.str_, np.object_)
RECORDS_PER_READ = 1024
TFRECORD_HEADER = struct.Struct("<8sI")  # the length of a record, and the checksum of that length
TFRECORD_CHECKSUM_BYTES = 4


def read_texts(file: File, file_format: str, rows: range, features: Sequence[str]) -> Records:
    """These features of these rows."""
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto import tf_example_pb2

    number = rows.start
    for number, serialised in enumerate(READERS[file_format](file, rows), rows.start + 1):
        try:
            stored = tf_example_pb2.Example.FromString(serialised).features.feature
        except DecodeError:
            raise damaged(file, f"row {number:,} is no tf.Example") from None
        texts = {}
        for feature in features:
            if values := stored[feature].bytes_list.value:
                try:
                    texts[feature] = values[0].decode()
                except UnicodeDecodeError:
                    texts[feature] = BrokenText(values[0].decode(errors="surrogateescape"))
        yield number, texts
    if number < rows.stop:
        raise damaged(file, f"it ends before row {number + 1:,}, though its dataset lists {rows.stop:,} or more")


def _read_tfrecord(file: File, rows: range) -> Iterator[bytes]:
    """Each record is its length, its content, and a checksum after each of the two."""
    import google_crc32c

    def masked_crc(content: bytes) -> int:
        crc = google_crc32c.value(content)
        return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF

    with open_bytes(file) as opened:
        for row in range(rows.stop):
            header = opened.read(TFRECORD_HEADER.size)
            if len(header) < TFRECORD_HEADER.size:
                return
            length, checksum = TFRECORD_HEADER.unpack(header)
            if masked_crc(length) != checksum:
                raise damaged(file, f"the length of row {row + 1:,} fails its checksum")
            content = opened.read(int.from_bytes(length, "little"))
            if masked_crc(content) != int.from_bytes(opened.read(TFRECORD_CHECKSUM_BYTES), "little"):
                raise damaged(file, f"row {row + 1:,} fails its checksum")
            if row >= rows.start:
                yield content


def _read_array_record(file: File, rows: range) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    with _on_disk(file) as path:
        reader = ArrayRecordReader(str(path))
        try:
            stop = min(rows.stop, reader.num_records())
            for start in range(rows.start, stop, RECORDS_PER_READ):
                yield from reader.read(start, min(start + RECORDS_PER_READ, stop))
        except RuntimeError as error:
            raise damaged(file, first_line(error)) from None
        finally:
            with contextlib.suppress(RuntimeError):  # which repeats the error above
                reader.close()


@contextlib.contextmanager
def _on_disk(file: File) -> Iterator[Path]:
    """The file, or a temporary copy of an object in a bucket: ArrayRecord's reader takes only a path."""
    if isinstance(file, Path):
        yield file
        return
    with tempfile.NamedTemporaryFile() as copy:
        with open_bytes(file) as opened:
            shutil.copyfileobj(opened, copy)
        copy.flush()
        yield Path(copy.name)


def _read_parquet(file: File, rows: range) -> Iterator[bytes]:
    from transformer_jax.data.columnar import parquet_table

    return (fields["data"] for _, fields in itertools.islice(parquet_table(file).records(), rows.start, rows.stop))


READERS: dict[str, Callable[[File, range], Iterator[bytes]]] = {
    "array_record": _read_array_record,
    "parquet": _read_parquet,
    "tfrecord": _read_tfrecord,
}
