import dataclasses

import pytest

import transformer_jax as tj
from tests.support import set_decoding_budget
from transformer_jax.decoding.beam import BeamSearch
from transformer_jax.engine import ModelSizes, Request
from transformer_jax.engine.planning import Planner
from transformer_jax.engine.runners import KVCacheRunner
from transformer_jax.engine.strategies import BeamStrategy

BASE = ModelSizes(layers=6, width=512, ff_width=2048, kv_width=512, vocab_size=37_000)
SOURCES = Planner(KVCacheRunner(tj.EncoderDecoder(), 512, 0), BeamStrategy(BeamSearch(0, 4, 0.6)), BASE, row_shards=1)


def plan(lengths, planner=SOURCES, fit_every_output=False):
    return planner.plan(dict(enumerate(Request([1] * n, n + 50) for n in lengths)), fit_every_output)


def test_one_long_source_gets_a_row_of_its_own():
    found = plan([20] * 15 + [500])
    assert [(shape.rows, shape.input_length) for shape in found.shapes] == [(1, 512), (16, 24)]
    assert found.request_ids == [15, *range(15)]


@pytest.mark.parametrize(("cost", "lengths"), [(1e13, [512]), (1e11, [512, 48]), (2e9, [512, 48, 24])])
def test_a_shape_is_added_only_where_it_saves_more_than_its_compilation(monkeypatch, cost, lengths):
    set_decoding_budget(monkeypatch, compilation_cost=cost)
    assert [shape.input_length for shape in plan([500] + [45] * 300 + [20] * 2000 + [10] * 10).shapes] == lengths


def test_only_a_second_batch_has_room_for_every_output():
    lengths = [500] + [20] * 15
    assert plan(lengths).shapes[1].steps < 20 + 50 <= plan(lengths, fit_every_output=True).shapes[1].steps


def test_prompts_go_by_length_bucket_and_the_oldest_first():
    prompts = dataclasses.replace(SOURCES, runner=KVCacheRunner(tj.DecoderOnly(), 512))
    found = plan([40, 5, 64, 65], prompts)
    assert found.request_ids == [0, 2] and [shape.input_length for shape in found.shapes] == [64]


def test_on_a_cpu_a_small_translator_in_int8_gets_small_caches_and_a_large_one_as_many_rows_as_before():
    def shapes(sizes):
        return plan([100] * 50 + [30] * 550, dataclasses.replace(SOURCES, sizes=sizes)).shapes

    for shape in shapes(BASE._replace(is_int8=True)):
        keys_and_values = 2 * shape.rows * (4 * shape.steps + shape.input_length) * BASE.layers * BASE.kv_width
        assert 128 < 4 * keys_and_values / 2**20 <= 160
    large = ModelSizes(layers=12, width=1024, ff_width=4096, kv_width=1024, vocab_size=256_000)
    assert shapes(large._replace(is_int8=True)) == shapes(large)
