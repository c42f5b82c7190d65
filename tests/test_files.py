"""files.py, on a disk and in the emulator's buckets."""

import gc
import itertools
from concurrent import futures

import pytest
from etils import epath

from tests import support
from transformer_jax import files
from transformer_jax.data.token_cache import TokenCache
from transformer_jax.errors import InputError


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    return files.absolute(tmp_path if request.param == "disk" else f"{request.getfixturevalue('bucket').url}/folder")


@pytest.mark.parametrize("size", [10, 6 * 2**20], ids=["one request", "several"])
def test_a_write_that_fails_leaves_the_old_file(folder, size):
    files.write(folder / "a", b"old")
    with pytest.raises(ZeroDivisionError), files.replacing(folder / "a") as file:
        file.write(bytes(size))
        raise ZeroDivisionError
    del file
    gc.collect(1)
    assert [(path.name, path.read_bytes()) for path in folder.iterdir()] == [("a", b"old")]
    files.write(folder / "a", bytes(size))
    assert (folder / "a").stat().length == size


def test_a_token_cache_takes_anothers_whole_files(folder, tmp_path_factory):
    caches = [TokenCache(path) for path in (files.absolute(tmp_path_factory.mktemp("first")), folder / "second")]
    caches.append(TokenCache(folder / "third"))
    files.write(caches[0].folder / "a.tokens", b"whole")
    files.write(caches[0].folder / ".b.tokens.7.partial", b"half")
    for source, target in itertools.pairwise(caches):
        target.take_from(source)
        assert [(path.name, path.read_bytes()) for path in target.folder.iterdir()] == [("a.tokens", b"whole")]


def test_one_of_many_creates_a_file(folder):
    with futures.ThreadPoolExecutor(4) as pool:
        created = list(pool.map(lambda number: files.create(folder / "claim", bytes([number])), range(4)))
    assert sum(created) == 1
    assert (folder / "claim").read_bytes() == bytes([created.index(True)])


def test_a_range_stops_where_the_file_ends(folder):
    files.write(folder / "a", b"0123456789")
    for start, stop in (0, 3), (4, 4), (8, 20), (10, 12):
        assert files.read_range(folder / "a", start, stop) == b"0123456789"[start:stop]
    with pytest.raises(FileNotFoundError):
        files.read_range(folder / "b", 0, 1)


def test_patterns_match_objects_in_order(bucket):
    for name in "b.txt", "a.txt", "a.gz", "deep.txt/", "deep.txt/er/c.txt":
        bucket.put(name, b"" if name.endswith("/") else name[0].encode())

    def found(pattern):
        paths = [each.path for each in files.matching_objects(f"{bucket.url}/{pattern}")]
        return [str(path).removeprefix(f"{bucket.url}/") for path in paths]

    assert found("*.txt") == ["a.txt", "b.txt"]
    assert found("**/*.txt") == ["a.txt", "b.txt", "deep.txt/er/c.txt"]
    assert found("?.gz") == found("a.gz") == ["a.gz"]
    assert found("*.xz") == []
    a_gz, a_txt, b_txt = files.matching_objects(f"{bucket.url}/?.*")
    assert a_gz.checksum == a_txt.checksum != b_txt.checksum and not bucket.downloads


def test_what_another_host_writes_is_seen_at_once(bucket):
    bucket.put("run/a", b"")
    for folder in files.absolute(f"{bucket.url}/run"), epath.Path(f"{bucket.url}/run"):  # Orbax makes its own paths
        count = len(list(folder.iterdir()))
        bucket.put(f"run/{count}", b"")
        assert (folder / str(count)).exists() and len(list(folder.iterdir())) == count + 1


def test_what_cannot_be_reached_is_refused(bucket):
    bucket.is_private = True
    refusals = {
        "s3://bucket/run": "only local paths and gs:// buckets",
        "gs://": "names no bucket",
        "gs://mistyped/run": "there is no bucket named mistyped",
        f"{bucket.url}/run": "no Google Cloud credentials were found: run `gcloud auth",
    }
    for name, words in refusals.items():
        with pytest.raises(InputError, match=words):
            files.absolute(name)


def test_a_model_goes_to_a_bucket_unless_the_write_is_denied(bucket, command):
    model = support.ROOT / "tests" / "golden" / "gpt2"
    bucket.is_read_only = True
    for form in "native", "huggingface":
        result = command("export", model, f"{bucket.url}/model", "--format", form)
        support.assert_refused(result, f"cannot write {bucket.url}/model", "credentials")
    bucket.is_read_only = False
    assert command("export", model, f"{bucket.url}/model", "--format", "huggingface")[0] == 0
    support.assert_same_weights(f"{bucket.url}/model", model)
