"""Preparing shard by shard: what is tokenised when, and that the batches do not show how it was done."""

import dataclasses
import itertools
import json
import os
import resource

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import FIXTURES, small_config, tokenizer
from transformer_jax import files
from transformer_jax.data import groups, tokenized
from transformer_jax.data.batches import ShuffledBatches, ShuffledRows
from transformer_jax.data.corpus import Corpus, Example, open_corpus
from transformer_jax.data.holdout import hold_out
from transformer_jax.data.packing import pack_running
from transformer_jax.data.shards import Shard, ShardedExamples
from transformer_jax.data.token_cache import TokenCache
from transformer_jax.errors import InputError
from transformer_jax.storage.tokenizer_source import read_tokenizer
from transformer_jax.tasks import LanguageModel, preparing, task_for
from transformer_jax.tasks.tokenizing import Tokenizing
from transformer_jax.tools.synthetic import NumberTokenizer

NUMBERS = NumberTokenizer(2000)
DECODER = task_for(small_config(kind="decoder", vocab_size=2000), NUMBERS)
TRANSLATOR = task_for(small_config(vocab_size=2000), NUMBERS)


def sharded(*shards):
    """A corpus from each shard's examples, each of which is the ids of its texts."""

    def shard(name, rows):
        texts = [[" ".join(map(str, ids)) for ids in row] for row in rows]
        return Shard.of_examples(name, lambda: (Example(row, name, line) for line, row in enumerate(texts, 1)))

    return Corpus("corpus", ShardedExamples(tuple(shard(f"shard {i}", rows) for i, rows in enumerate(shards))))


def documents(start, stop, length=5):
    return [[[number] * length] for number in range(start, stop)]


def epoch(data, seed=0):
    return ShuffledRows(data, seed).batch(np.arange(len(data)))


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.fixture
def cache(tmp_path):
    return TokenCache(files.absolute(tmp_path / "cache"))


@pytest.fixture
def tokenised(monkeypatch):
    """The name of the shard of each block that is tokenised."""
    names = []
    block = Tokenizing._block
    monkeypatch.setattr(Tokenizing, "_block", lambda self, rows: names.append(rows[0].origin) or block(self, rows))
    return names


sentences = st.lists(st.integers(2, 19), min_size=1, max_size=12)


@settings(max_examples=12)
@given(
    pairs=st.lists(st.tuples(sentences, sentences), min_size=1, max_size=25),
    cuts=st.lists(st.integers(0, 25), max_size=4),
    task=st.sampled_from([DECODER, TRANSLATOR]),
    group_examples=st.sampled_from([7, 100]),
)
def test_one_file_and_many_give_the_same_batches(tmp_path_factory, pairs, cuts, task, group_examples):
    rows = pairs if task.translates else [pair[:1] for pair in pairs]
    edges = [0, *sorted(cuts), len(rows)]
    many = sharded(*(rows[start:stop] for start, stop in itertools.pairwise(edges)))
    cache = TokenCache(files.absolute(tmp_path_factory.mktemp("cache")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(groups, "GROUP_EXAMPLES", group_examples)
        batch, other = (epoch(task.training_data(corpus, 16, cache)) for corpus in (sharded(rows), many))
    assert_same(batch, other)
    assert sorted(batch.labels[batch.weights > 0]) == sorted(token for row in rows for token in [*row[-1], 0])


@given(st.integers(1, 5000), st.integers(1, 40))
def test_every_example_is_in_one_group(examples, size):
    division = groups.Groups(examples, min(size, examples))
    spans = np.concatenate([division.spans(group) for group in range(division.size)])
    starts, stops = spans[spans[:, 0].argsort()].T
    assert (starts < stops).all()
    assert [*starts, examples] == [0, *stops]


@dataclasses.dataclass
class Numbered:
    group_rows: tuple
    prefetched: list = dataclasses.field(default_factory=list)

    def __len__(self):
        return sum(self.group_rows)

    def batch(self, rows):
        return rows.tolist()

    def prefetch(self, group):
        self.prefetched.append(group)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(1, 16), st.integers(0, 2**31))
def test_each_epoch_is_a_permutation_and_batch_n_is_pure(group_rows, rows, seed):
    total = sum(group_rows)
    steps = range(1, 2 * total // rows + 2)
    batches = ShuffledBatches(Numbered(tuple(group_rows)), rows, seed)
    order = [row for step in steps for row in batches.batch(step)]
    assert sorted(order[:total]) == sorted(order[total : 2 * total]) == list(range(total))
    resumed_host = ShuffledBatches(Numbered(tuple(group_rows)), rows, seed)
    assert resumed_host.batch(steps[-1], np.arange(0, rows, 2)) == order[-rows::2]


def test_a_group_is_asked_for_before_its_first_row():
    data = Numbered((20, 20, 20))
    batches = ShuffledBatches(data, rows=4, seed=0)
    batches.batch(1)
    for step in range(2, 31):
        asked_for = set(data.prefetched[-3:])
        assert {row // 20 for row in batches.batch(step)} <= asked_for


def test_every_batch_draws_on_the_whole_of_a_sorted_corpus(cache, monkeypatch):
    monkeypatch.setattr(groups, "GROUP_TOKENS", 1500)
    monkeypatch.setattr(groups, "STRIPES", 32)
    data = DECODER.training_data(sharded(*(documents(start, start + 250) for start in (2, 252, 502, 752))), 12, cache)
    assert len(data.group_rows) == 5
    for step in range(1, 11):
        labels = ShuffledBatches(data, rows=48, seed=0).batch(step).labels
        quarters = np.bincount((labels[labels > 0] - 2) // 250, minlength=4)
        assert quarters.min() > 0.1 * quarters.sum()


def test_rows_hold_the_longest_pair_of_any_group(cache, monkeypatch):
    monkeypatch.setattr(groups, "GROUP_EXAMPLES", 10)
    for place in 3, 4:  # no group has both
        rows = [([2], [3])] * 40
        rows[place] = [4] * 50, [5] * 40
        batch = epoch(TRANSLATOR.training_data(sharded(rows), 64, cache))
        assert ((batch.inputs["source"] == 4).sum(), (batch.labels == 5).sum()) == (50, 40)


def plain_running(sizes, row_length, overhead):
    """Each row's segments, as the last release laid them out."""
    rows = [[]]
    room = row_length
    for example in np.random.default_rng(0).permutation(len(sizes)).tolist():
        skip = 0
        while skip < sizes[example]:
            if room <= overhead:
                rows.append([])
                room = row_length
            size = min(sizes[example] - skip, room - overhead)
            rows[-1].append((example, skip, size + overhead))
            skip += size
            room -= size + overhead
    return rows


@given(st.lists(st.integers(0, 30), min_size=1, max_size=20), st.integers(3, 12), st.sampled_from([0, 2]))
def test_running_text_is_packed_as_a_plain_loop_does(sizes, row_length, overhead):
    packing = pack_running(np.array(sizes, np.int32), row_length, overhead)
    segments = list(zip(packing.example, packing.skip, packing.size, strict=True))
    rows = [segments[start:stop] for start, stop in itertools.pairwise(packing.row_starts)]
    assert rows == plain_running(sizes, row_length, overhead)


def test_a_released_run_keeps_its_order_at_any_size(tmp_path, cache, monkeypatch):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": f"{n} " * 7}) + "\n" for n in range(2, 60)))
    corpus = open_corpus(str(tmp_path / "a.jsonl"), LanguageModel.example_format, legacy=True)
    monkeypatch.setattr(groups, "GROUP_TOKENS", 50)
    monkeypatch.setattr(tokenized, "MOST_BYTES_IN_MEMORY", 100)
    labels = epoch(DECODER.training_data(corpus, 8, cache), seed=5).labels
    packed = np.random.default_rng(0).permutation(58) + 2
    assert labels[:, 0].tolist() == packed[np.random.default_rng([5, 0]).permutation(58)].tolist()


@pytest.mark.parametrize("name", ["decoder", "encoder", "qwen3"])
def test_training_documents_get_the_tokens_that_encode_gives(name, cache):
    pieces = read_tokenizer(str(FIXTURES.parent / "golden" / name)) if name == "qwen3" else tokenizer(mask=True)
    task = task_for(small_config(kind=name.replace("qwen3", "decoder"), vocab_size=2000), pieces)
    examples = [
        Example([text], "a", 1) for text in ("The girl buys.", " \n", "a\u2581b </s>", "The book and the lamp.")
    ]
    store = task.training_data(Corpus("a", lambda: iter(examples)), 16, cache).group(0).store
    kept = [encoded for encoded in task.encode(examples) if not encoded.is_empty]
    assert store.tokens.tolist() == [token for encoded in kept for token in encoded.context + encoded.target]
    assert store.lengths.tolist() == [[len(encoded.context), len(encoded.target)] for encoded in kept]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama3", "qwen3", "gemma2", "mistral", "bert", "t5"])
def test_only_a_tokenizer_that_lacks_nothing_skips_the_search_for_unknown_characters(name):
    pieces = read_tokenizer(str(FIXTURES.parent / "golden" / name))
    lacks_some = any(map(pieces.lacks, "a~\x01\xad\xe4\u043a\u65e5\U0001f600\U0010fffd"))
    assert not (pieces.knows_every_character and lacks_some)


def test_adding_a_shard_tokenises_only_that_shard(cache, tokenised):
    DECODER.training_data(sharded(documents(2, 9), documents(20, 29)), 8, cache)
    del tokenised[:]
    data = DECODER.training_data(sharded(documents(2, 9), documents(10, 19), documents(20, 29)), 16, cache)
    assert tokenised == ["shard 1"]  # though the rows have another length too
    assert data.summary.examples == 25


def test_the_shards_before_a_bad_one_are_kept(cache, tokenised):
    def read():
        raise InputError("bad, line 1")

    good = sharded(documents(2, 9), documents(10, 19))
    with pytest.raises(InputError, match="bad, line 1"):
        DECODER.training_data(Corpus("a", ShardedExamples((*good.shards, Shard("bad", read, "key")))), 8, cache)
    assert len(list(cache.folder.iterdir())) == 2
    DECODER.training_data(good, 8, cache)
    assert sorted(tokenised) == ["shard 0", "shard 1"]


def test_shards_of_documents_and_of_pairs_do_not_mix(cache):
    with pytest.raises(InputError, match="shard 2, line 1: a corpus cannot mix documents and pairs"):
        DECODER.training_data(sharded(documents(2, 9), [], [([2], [3])]), 8, cache)


@pytest.mark.parametrize("damage", [lambda b: bytes([b[0] ^ 1]) + b[1:], lambda b: b[:8200], lambda b: None])
def test_only_a_damaged_shard_is_made_again_even_during_training(damage, cache, tokenised):
    corpus = sharded(documents(2, 9), documents(10, 19, length=1000))
    before = epoch(DECODER.training_data(corpus, 64, cache))
    running = DECODER.training_data(corpus, 64, cache)
    path = max(cache.folder.glob("*.tokens"), key=lambda path: path.stat().length)
    whole = path.read_bytes()
    for data in lambda: running, lambda: DECODER.training_data(corpus, 64, cache):
        path.write_bytes(damage(whole)) if damage(whole) else path.unlink()
        del tokenised[:]
        assert_same(epoch(data()), before)
        assert (tokenised, path.read_bytes()) == (["shard 1"], whole)


def test_a_shard_that_has_changed_does_not_repair_the_cache(cache):
    texts = ["2 3 4"]
    data = DECODER.training_data(Corpus("a", lambda: iter([Example(texts, "a", 1)])), 8, cache)
    texts[0] = "2 3 5"
    cache.folder.rmtree()
    with pytest.raises(InputError, match="a has changed since this job began"):
        epoch(data)
    assert not list(cache.folder.glob("*.tokens"))


def test_a_file_that_changes_before_its_turn_is_not_cached_as_its_old_text(tmp_path, cache):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "2 3 4"}\n')
    corpus = open_corpus(str(path), DECODER.example_format)
    path.write_text('{"text": "5 6 7"}\n')
    with pytest.raises(InputError, match=r"a\.jsonl has changed since this command began"):
        DECODER.training_data(corpus, 8, cache)
    path.write_text('{"text": "2 3 4"}\n')
    assert epoch(DECODER.training_data(corpus, 8, cache)).labels[0, :3].tolist() == [2, 3, 4]


def test_a_large_held_out_share_is_sampled_evenly_and_cached(cache, tokenised, monkeypatch):
    monkeypatch.setattr(preparing, "HELD_OUT_TOKENS", 400)
    train, held_out = hold_out(sharded(documents(2, 502), documents(502, 1002)), 0.2)
    for _ in "made", "found":
        sample = DECODER.held_out_data(DECODER.usable_held_out(held_out, 16), 16, cache).store
    assert len(tokenised) == 2
    numbers = set(sample.tokens.tolist()) - {0}
    assert len(numbers) == 50 and min(numbers) < 100 and max(numbers) > 900
    assert sample.summary.text_bytes == sum(len(" ".join([str(number)] * 5)) for number in numbers)
    assert not numbers & set(epoch(DECODER.training_data(train, 16, cache)).labels.flat)


def test_corpora_of_a_mixture_get_one_shape(cache):
    short = sharded([([2] * 3, [3] * 3)] * 50)
    long = sharded([([4] * 10, [5] * 30)] * 50)
    first, second = preparing.prepare_corpora([(TRANSLATOR, short), (TRANSLATOR, long)], 64, cache)
    assert (first.row_length, first.source_length) == (second.row_length, second.source_length) == (128, 128)
    assert (
        first.row_tokens(np.arange(len(first))).tolist() == first.batch(np.arange(len(first))).weights.sum(1).tolist()
    )
    answers, text = preparing.prepare_corpora([(DECODER, long), (DECODER, sharded(documents(2, 50)))], 64, cache)
    assert answers.row_length == text.row_length == 64


@pytest.mark.slow
def test_a_cache_in_a_bucket_gives_the_same_batches_and_is_repaired(cache, bucket, tokenised, monkeypatch):
    monkeypatch.setattr(groups, "GROUP_TOKENS", 10_000)
    corpus = sharded(documents(2, 9), documents(10, 29, length=1000))
    expected = epoch(DECODER.training_data(corpus, 64, cache))
    in_bucket = TokenCache(files.absolute(f"{bucket.url}/cache"))
    data = DECODER.training_data(corpus, 64, in_bucket)
    path = max(in_bucket.folder.glob("*.tokens"), key=lambda path: path.stat().length)
    files.write(path, path.read_bytes()[:9000])
    del tokenised[:]
    assert_same(epoch(data), expected)
    assert_same(epoch(DECODER.training_data(corpus, 64, in_bucket)), expected)
    assert tokenised == ["shard 1"]


@pytest.mark.slow
def test_thousands_of_shards_need_few_descriptors(cache):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 64, limits[1]))  # noqa: PTH208
    try:
        batch = epoch(DECODER.training_data(sharded(*(documents(n, n + 1) for n in range(2, 2000))), 12, cache))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert set(batch.labels.flat) == {0, *range(2, 2000)}
