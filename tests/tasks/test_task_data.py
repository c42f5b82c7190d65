import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st

from tests.support import small_config, tokenizer
from transformer_jax.data import packing
from transformer_jax.data.batches import ShuffledBatches, batch_rows
from transformer_jax.data.corpus import Corpus, Example, open_corpus
from transformer_jax.data.token_cache import TokenCache
from transformer_jax.errors import InputError
from transformer_jax.kernels.dropout import fold
from transformer_jax.models.interface import example_inputs
from transformer_jax.tasks import LanguageModel, Translation, task_for
from transformer_jax.tasks.samples import even_sample
from transformer_jax.tasks.texts import line_number
from transformer_jax.tasks.tokenizing import Encoded
from transformer_jax.tools.synthetic import NumberTokenizer

NUMBERS = NumberTokenizer(20)  # its end token is 0, as padding's value is
sentences = st.lists(st.integers(2, 19), min_size=1, max_size=30)


def corpus_of(*examples):
    texts = [[" ".join(map(str, ids)) for ids in example] for example in examples]
    return Corpus(repr(texts), lambda: (Example(t, "corpus", line) for line, t in enumerate(texts, 1)))


def evaluation_dataset(corpus, config, tokenizer):
    return task_for(config, tokenizer).evaluation_data(corpus)


def training_dataset(corpus, config, tokenizer, max_length, cache):
    return task_for(config, tokenizer).training_data(corpus, max_length, TokenCache(cache))


def whole(dataset):
    return dataset.batch(np.arange(len(dataset) + 1))


def segments(segment_ids, *arrays):
    """For each segment in order, its values in each array."""
    places = [(row, ids == i) for row, ids in enumerate(segment_ids) for i in np.unique(ids[ids > 0])]
    return [[array[row, inside].tolist() for array in arrays] for row, inside in places]


@given(st.lists(st.tuples(sentences, sentences), min_size=1, max_size=40))
def test_every_pair_is_packed_once_and_whole(pairs):
    inputs, labels, weights = whole(evaluation_dataset(corpus_of(*pairs), small_config(), NUMBERS))
    sources = segments(inputs["source_segment_ids"], inputs["source"])
    targets = segments(inputs["target_segment_ids"], inputs["target"], labels, weights)
    expected = [[[*s, 0], [-1, *t], [*t, 0], [1] * (len(t) + 1)] for s, t in pairs]
    assert sorted(s + t for s, t in zip(sources, targets, strict=True)) == sorted(expected)
    assert weights.sum() == sum(len(t) + 1 for _, t in pairs)


@given(st.lists(sentences, min_size=1, max_size=8), st.sampled_from(["decoder", "encoder"]), st.booleans())
def test_every_token_of_a_document_is_scored_once(tmp_path_factory, documents, kind, training):
    corpus, config = corpus_of(*zip(documents, strict=True)), small_config(kind=kind, max_length=8)
    if training:
        dataset = training_dataset(corpus, config, NUMBERS, 8, epath.Path(tmp_path_factory.mktemp("tokens")))
    else:
        dataset = evaluation_dataset(corpus, config, NUMBERS)
    inputs, labels, weights = whole(dataset)
    found = sorted(zip(inputs["tokens"][weights > 0], labels[weights > 0], strict=True))
    if kind == "decoder":
        assert found == sorted(pair for d in documents for pair in zip([0, *d], [*d, 0], strict=True))
        assert not training or (inputs["segment_ids"][:-2] > 0).all()
    else:
        assert found == sorted((token, token) for d in documents for token in d)
        assert all(ids[0] == ids[-1] == 0 for (ids,) in segments(inputs["segment_ids"], inputs["tokens"]))


def test_only_the_answer_is_scored():
    inputs, labels, weights = whole(
        evaluation_dataset(corpus_of(([5, 6], [7, 8])), small_config(kind="decoder"), NUMBERS)
    )
    assert segments(inputs["segment_ids"], inputs["tokens"], labels, weights) == [
        [[5, 6, 7, 8], [6, 7, 8, 0], [0, 1, 1, 1]]
    ]


def test_masking_picks_no_special_token_and_keeps_berts_shares():
    batch = whole(evaluation_dataset(corpus_of([[5, 6]]), small_config(kind="encoder"), NUMBERS))
    task = task_for(small_config(kind="encoder"), NUMBERS, mask_rate=1.0)
    assert task.augment(batch, jnp.zeros(2, jnp.uint32)).weights[0, :5].tolist() == [0, 1, 1, 0, 0]
    batch = whole(evaluation_dataset(corpus_of([[5] * 62 * 500]), small_config(kind="encoder"), NUMBERS))
    task = task_for(small_config(kind="encoder"), NumberTokenizer(1000))
    masked = task.augment(batch, fold(jnp.uint32(0), jnp.arange(501)))
    chosen = np.asarray(masked.inputs["tokens"])[masked.weights > 0]
    assert (len(chosen) / 31_000, (chosen == 1).mean(), (chosen == 5).mean()) == pytest.approx(
        (0.15, 0.8, 0.1), abs=0.015
    )
    assert (masked.inputs["tokens"] == batch.labels)[masked.weights == 0].all()


@pytest.mark.parametrize(("mean", "sigma", "ratio"), [(8, 0.3, 1.0), (15, 0.3, 0.9), (30, 0.55, 1.0), (30, 0.55, 1.7)])
def test_packing_fills_the_target(mean, sigma, ratio):
    rng = np.random.default_rng(0)
    sizes = np.minimum(rng.lognormal(np.log(mean), sigma, 20_000), 250).astype(int) + 1
    sources = (sizes * ratio * rng.lognormal(0, 0.15, len(sizes))).astype(int) + 1
    length, source_length = packing.row_lengths(sizes, sources)
    rows = len(packing.pack_whole(sizes, sources, length, source_length).row_starts) - 1
    assert sizes.sum() / (rows * length) > 0.95 and sources.sum() / (rows * source_length) > 0.7


def test_dropping_a_pair_shifts_no_other(tmp_path):
    corpus = corpus_of(([2], [12]), ([], [13]), ([4], [14]), ([5] * 9, [15]), ([6], [16]))
    data = training_dataset(corpus, small_config(), NUMBERS, 8, epath.Path(tmp_path))
    assert data.group(0).store.tokens.tolist() == [2, 0, 12, 0, 4, 0, 14, 0, 6, 0, 16, 0]
    assert (data.summary.empty, data.summary.too_long) == (1, 1)
    with pytest.raises(InputError, match="corpus, line 4: longer than the 8 tokens"):
        evaluation_dataset(corpus, small_config(max_length=8), NUMBERS)
    with pytest.raises(InputError, match="loses most of its 3 examples"):
        training_dataset(corpus_of(([2], []), ([2], []), ([2], [3])), small_config(), NUMBERS, 8, epath.Path(tmp_path))


def test_a_tokenizer_larger_than_the_model_is_refused():
    with pytest.raises(InputError, match=r"101 tokens, but model.vocab_size is only 100"):
        evaluation_dataset(corpus_of(([2], [3])), small_config(vocab_size=100), NumberTokenizer(101))


def test_the_cache_is_reused_until_the_text_or_the_tokenizer_changes(tmp_path):
    def cached(text, pieces):
        (tmp_path / "a.tsv").write_text(text)
        corpus = open_corpus(str(tmp_path / "a.tsv"), Translation.example_format)
        cache = TokenCache(epath.Path(tmp_path / "tokens"))
        store = task_for(small_config(vocab_size=700), pieces).training_data(corpus, 64, cache).group(0).store
        cache.remove_unused()
        (path,) = (tmp_path / "tokens").glob("*.tokens")
        return pieces.decode([store.tokens]), store.tokens.tolist(), path.stat().st_mtime_ns

    first = cached("a\tb\n", tokenizer())
    assert cached("a\tb\n", tokenizer()) == first
    assert cached("a\tb\n", tokenizer(mask=True))[1] != first[1]
    assert cached("a\tc\n", tokenizer(mask=True))[0] == ["ac"]


@pytest.mark.parametrize("pattern", ["*.tokens", "*.rows", "*.counts"])
@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-4], lambda b: bytes([b[0] ^ 1]) + b[1:]]
)
def test_a_damaged_cache_is_made_again(pattern, damage, tmp_path):
    def rows():
        corpus = corpus_of(([2, 3], [12]), ([4], [14, 15]))
        return jax.tree.map(np.array, whole(training_dataset(corpus, small_config(), NUMBERS, 8, epath.Path(tmp_path))))

    before = rows()
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    jax.tree.map(np.testing.assert_array_equal, rows(), before)


def test_each_epoch_has_every_row_once_in_a_new_order():
    def order(seed):
        batches = ShuffledBatches(RowNumbers(), rows=8, seed=seed)
        assert batches.batch(2, np.array([1, 6])) == batches.batch(2)[1::5]  # a host's rows are part of the whole
        return [row for step in range(1, 6) for row in batches.batch(step)]

    class RowNumbers:
        def __len__(self):
            return 20

        def batch(self, rows):
            return rows.tolist()

    first, second = order(3)[:20], order(3)[20:]
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert order(4)[:8] != first[:8]
    assert [batch_rows(tokens, 256) for tokens in (1, 25_000, 32_768)] == [8, 96, 128]


@pytest.mark.parametrize("kind", ["encoder-decoder", "decoder", "encoder"])
def test_a_prompt_is_framed_as_in_training(kind):
    task = task_for(small_config(kind=kind, vocab_size=700, start_token=3), tokenizer(mask=kind == "encoder"))
    text = "The\u00a0girl  buys the lamp. "
    texts = [text, "Ja."] if task.example_format.takes_pairs else [text]
    inputs = whole(task.evaluation_data(Corpus("corpus", lambda: iter([Example(texts, "corpus", 1)])))).inputs
    [prompt] = task.prompts([text], line_number)
    assert inputs.get("source", inputs.get("tokens"))[0, : len(prompt.tokens)].tolist() == prompt.tokens
    assert prompt.start_token == (inputs["target"][0, 0] if task.translates else None)
    assert inputs.keys() == example_inputs(1 + task.translates).keys()


@given(st.lists(st.lists(sentences, min_size=2, max_size=6), min_size=1, max_size=6))
def test_a_task_may_score_several_spans_of_an_example(tmp_path_factory, conversations):
    class Chat(LanguageModel):
        """Scores every second text."""

        def encode(self, examples, tallies=()):
            encoded = []
            for example in examples:
                context, *turns = self.tokenizer.encode(example.texts)
                ends = np.cumsum(list(map(len, turns))).tolist()
                gaps = list(zip(ends[::2], ends[1::2], strict=False))
                encoded.append(Encoded(context, list(itertools.chain(*turns)), text_bytes=1, gaps=gaps))
            return encoded

    task = Chat(tokenizer=NUMBERS, max_length=200, vocab_size=20)
    cache = TokenCache(epath.Path(tmp_path_factory.mktemp("tokens")))
    expected = sorted(list(itertools.chain(*turns[1::2])) for turns in conversations)
    for _ in "made", "read from the cache":
        inputs, labels, weights = whole(task.training_data(corpus_of(*conversations), 200, cache))
        found = segments(inputs["segment_ids"], labels, weights)
        assert sorted(list(itertools.compress(*segment)) for segment in found) == expected


@given(st.integers(0, 500), st.integers(1, 40))
def test_a_sample_is_even_and_as_large_as_its_limit_allows(count, limit):
    sample = even_sample(range(count), limit)
    stride = next(2**n for n in itertools.count() if len(range(0, count, 2**n)) <= limit)
    assert sample == list(range(0, count, stride))


@pytest.mark.parametrize(("kind", "kept_lines"), [("encoder-decoder", [1, 3]), ("decoder", [1])])
def test_held_out_pairs_that_training_would_drop_are_not_validated_on(kind, kept_lines):
    corpus = corpus_of(([2] * 3, [3] * 3), ([], [3]), ([2] * 6, [3]), ([2], [3] * 8))
    usable = task_for(small_config(kind=kind), NUMBERS).usable_held_out(corpus, max_length=8)
    assert [example.line for example in usable.read()] == kept_lines
