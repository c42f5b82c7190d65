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
PROMPTS = dataclasses.replace(SOURCES, runner=KVCacheRunner(tj.DecoderOnly(), 512))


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


def test_a_shallow_decoder_compiles_sooner_and_so_gets_as_many_shapes_as_a_deep_one():
    lengths = [45] * 100 + [20] * 600
    shallow = dataclasses.replace(SOURCES, sizes=BASE._replace(layers=1))
    assert [shape.input_length for shape in plan(lengths, shallow).shapes] == [48, 24]
    assert [shape.input_length for shape in plan(lengths).shapes] == [48, 24]


def test_only_a_second_batch_has_room_for_every_output():
    lengths = [500] + [20] * 15
    assert plan(lengths).shapes[1].steps < 20 + 50 <= plan(lengths, fit_every_output=True).shapes[1].steps


def test_on_a_cpu_a_hundred_sources_get_fewer_rows_than_as_many_prompts():
    assert plan([20] * 100).shapes[0].rows == 32
    assert plan([20] * 100, PROMPTS).shapes[0].rows == 64


def test_a_long_job_is_padded_less_than_to_a_power_of_two():
    assert plan([70] * 2000).shapes[0].input_length == 96
    assert plan([70] * 2).shapes[0].input_length == 128


def test_prompts_go_by_length_bucket_and_the_oldest_first(monkeypatch):
    set_decoding_budget(monkeypatch, compilation_cost=0)
    found = plan([40, 5, 64, 65], PROMPTS)
    assert found.request_ids == [0, 2] and [shape.input_length for shape in found.shapes] == [64]


def test_a_few_short_prompts_are_padded_to_join_longer_ones_but_many_are_not():
    few = plan([5, 40, 65], PROMPTS)
    assert few.request_ids == [0, 1, 2] and few.shapes[0].input_length == 128
    many = plan([5] * 1000 + [40, 65], PROMPTS)
    assert many.request_ids == list(range(1000)) and many.shapes[0].input_length == 32


def test_on_a_cpu_a_translator_in_int8_keeps_its_caches_under_128_mib():
    planner = dataclasses.replace(SOURCES, sizes=BASE._replace(is_int8=True))
    for shape in plan([100] * 500 + [30] * 5000, planner).shapes:
        keys_and_values = 2 * shape.rows * (4 * shape.steps + shape.input_length) * BASE.layers * BASE.kv_width
        assert 64 < keys_and_values / 2**20 <= 128
