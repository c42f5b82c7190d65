import dataclasses
import json

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.support import FIXTURES, assert_refused, finish, random_model, resize_pools, small_config, start
from transformer_jax.config.schema import DecodeConfig
from transformer_jax.data import demo
from transformer_jax.inference import search
from transformer_jax.inference.model import Model
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tasks.bleu import translation_scores
from transformer_jax.tools import synthetic

EXPORT = FIXTURES / "format1" / "export"
SOURCES, REFERENCES = zip(*demo.pairs("val"), strict=True)


@pytest.fixture(scope="module")
def model():
    return tj.load(EXPORT)


def uncached(model, line):
    """The public beam search, over a step that runs the whole model again."""
    end, steps, variables = model.tokenizer.end_id, 40, {"params": model.params}
    ids = [*model.tokenizer.encode([line])[0], end]
    source, beams = np.tile(ids, (model.decode.beams, 1)), model.decode.beams

    def step(tokens, cache):
        history, position = cache[0].at[0, :, cache[1][0, 0]].set(tokens[0]), cache[1]
        logits = model.module.apply(variables, source, history[0])[None, :, position[0, 0]]
        return logits.at[..., 1].set(-np.inf), (history, position + 1)

    cache = jax.numpy.zeros((1, beams, steps), int), jax.numpy.zeros((1, beams), int)
    options = {"end_id": end, "beams": beams, "max_length": len(ids) + model.decode.extra_length}
    return model.tokenizer.decode(tj.beam_search(step, cache, jax.numpy.array([-1]), **options).tokens[0].tolist())[0]


def test_a_line_translates_the_same_in_any_company(model):
    together = model.translate(SOURCES)  # enough to refill the pool and wrap its ring
    assert [model.translate([line])[0] for line in SOURCES[::7]] == together[::7]
    assert model.translate(SOURCES[::-1]) == together[::-1]
    assert together[3] == uncached(model, SOURCES[3])
    assert len(set(together)) > 150


def test_finished_rows_do_not_spoil_their_successors(monkeypatch):
    """They keep stepping, here past the end of the position table."""
    resize_pools(monkeypatch, beams=24, refills=4)
    model = random_model(positions="learned", max_length=16, encoder_layers=1, decoder_layers=1)
    model.decode = DecodeConfig(beams=2, extra_length=3)
    lines = [" ".join(line.split()[: 1 + i % 5]) for i, line in enumerate(SOURCES[:60])]
    assert model.translate(lines, warn=False) == [model.translate([line], warn=False)[0] for line in lines]


@pytest.fixture
def searches(monkeypatch):
    """For each search, its number of sentences and the pools that it worked in."""
    seen, run, advance = [], search._search, search._advance
    monkeypatch.setattr(search, "_search", lambda *args: seen.append((len(args[2]), set())) or run(*args))
    monkeypatch.setattr(search, "_advance", lambda *args: seen[-1][1].add(args[0]) or advance(*args))
    return seen


@pytest.mark.parametrize(("steps", "gives_up"), [(20, False), pytest.param(12, True, marks=pytest.mark.slow)])
def test_moving_to_a_narrower_pool_or_outgrowing_it_changes_no_translation(
    model, monkeypatch, searches, steps, gives_up
):
    lines = [*(" ".join(SOURCES[i : i + 3]) for i in range(9)), *SOURCES * 3]
    in_one_pool = model.translate(lines, warn=False)
    resize_pools(monkeypatch, cached=2**19, compilation=1e5)
    monkeypatch.setattr(search, "_usual_steps", lambda *_: steps)
    assert model.translate(lines, warn=False) == in_one_pool
    _, (_, pools), (outgrown, _) = searches
    assert len({p.width for p in pools}) == len({p.rows for p in pools}) == (3 if gives_up else 4)
    assert outgrown > 400 if gives_up else 0 < outgrown < 60


def test_outputs_that_run_on_do_not_keep_the_search_in_its_wide_pool(searches):
    """No output ever ends here, and the rows are out of step, so one is always too old for the narrow pool."""
    config = small_config(vocab_size=200, encoder_layers=1, decoder_layers=1)
    model = Model(SavedModel(config, synthetic.params(config), synthetic.NumberTokenizer(200), DecodeConfig(beams=1)))
    sources = {i: [2 + i] * (30 if i < 4 else 1 + i % 7) for i in range(24)}
    beams = search.BeamSearch(0, beams=1, alpha=0.6, follow=search.Cache.follow)
    pools = [search._Beams(config, 4, 1, width, steps, beams) for width, steps in ((32, 60), (16, 3))]
    with jax.set_mesh(model.mesh):
        found = dict(
            search._search(pools, model._weights.decoding_variables, sources, {i: 20 + 7 * (i % 4) for i in sources})
        )
    assert {index: len(ids) for index, ids in found.items() if index < 4} == {0: 20, 1: 27, 2: 34, 3: 41}
    assert searches[0][1] == set(pools) and len(found) < 8


def test_one_long_line_gets_a_row_of_its_own():
    lengths, beams = np.array([500] + [20] * 15), search.BeamSearch(0, beams=4, alpha=0.6)
    with jax.set_mesh(make_mesh(devices=jax.devices()[:1])):
        pools = search._pools(tj.ModelConfig(max_length=512), beams, lengths, extra=50, roomy=False)
    assert [(p.rows, p.width) for p in pools] == [(1, 512), (16, 24)]


def test_widths_are_added_only_where_enough_sentences_gain():
    lengths = np.array([500] + [45] * 300 + [20] * 2000 + [10] * 10)
    assert [search._widths(lengths, 0, 1, 512, worth) for worth in (1e9, 1e7, 1e5)] == [
        [512],
        [512, 48],
        [512, 48, 24],
    ]


@pytest.mark.parametrize("mesh", [{"data": 8}, {"fsdp": 2, "context": 2, "tensor": 2}], ids=str)
def test_a_mesh_gives_what_one_device_gives(model, mesh, monkeypatch):
    resize_pools(monkeypatch, beams=2 * model.decode.beams, refills=2)
    assert tj.load(EXPORT, mesh=mesh).translate(SOURCES[:40]) == model.translate(SOURCES[:40])


def test_the_commands_take_a_mesh(model, command, tmp_path):
    (tmp_path / "a.tsv").write_text(f"{SOURCES[0]}\t{REFERENCES[0]}\n")
    scores = json.loads(command("evaluate", EXPORT, tmp_path / "a.tsv", "--mesh", "tensor=2", "--json")[1])
    expected = model.evaluate(str(tmp_path / "a.tsv"))
    assert all(scores[name] == pytest.approx(expected[name], rel=1e-5) for name in ("bleu", "perplexity"))
    for mesh, cause in {"model=2": "no axis 'model'", "tensor=0": "mesh.tensor must be", "data=3": "8 device"}.items():
        assert_refused(command("translate", EXPORT, "--mesh", mesh), cause)


def test_lines_of_every_length_compile_few_shapes(model):
    before = search._advance._cache_size()
    model.translate([" ".join(["the"] * n) for n in range(1, 64)], beams=1, warn=False)
    assert search._advance._cache_size() - before <= 2


def test_a_generated_line_break_adds_no_line(model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "decode", lambda ids: ["a\nb\r\u2028c"] * len(ids))
    assert model.translate(["x"], warn=False) == ["a b  c"]


def test_reaching_the_length_limit_is_reported(model, command, tmp_path):
    from transformer_jax.storage.model_io import export_model, load_model

    short = dataclasses.replace(load_model(EXPORT), decode=DecodeConfig(beams=1, extra_length=0))
    export_model(short, tmp_path / "short")
    (tmp_path / "in").write_text("\nThe\n")
    status, out, err = command("translate", tmp_path / "short", "--input", tmp_path / "in")
    assert status == 0 and out.count("\n") == 2 and "in, line 2: the translation had not ended" in err


def test_files_keep_their_lines_and_a_failure_keeps_the_old_output(model, command, tmp_path):
    source, output = tmp_path / "in.txt", tmp_path / "out.txt"
    source.write_bytes(f"\ufeff{SOURCES[0]}\r\n \r\n{SOURCES[1]}".encode())
    assert command("translate", EXPORT, "--input", source, "--output", output)[0] == 0
    expected = "{}\n\n{}\n".format(*model.translate(SOURCES[:2]))
    assert output.read_text() == expected
    source.write_text("a\n" + "the " * 200 + "\nb\n")
    assert_refused(command("translate", EXPORT, "--input", source, "--output", output), "in.txt, line 2", "room for 63")
    assert_refused(command("translate", EXPORT, "--input", tmp_path / "none", "--output", output), "cannot read")
    assert output.read_text() == expected and len(list(tmp_path.iterdir())) == 2
    assert_refused(command("generate", EXPORT, "--prompt", "a"), "decoder", "encoder-decoder")


def test_a_pipe_gets_each_answer_before_it_closes(model):
    process = start("translate", EXPORT, stdin=-1)
    for line in SOURCES[:2]:
        print(line, file=process.stdin, flush=True)
        assert process.stdout.readline() == model.translate([line])[0] + "\n"
    assert finish(process) == ("", "")


def test_evaluate_scores_every_pair_once(model, command, tmp_path):
    pairs = [*zip(SOURCES[1:], REFERENCES[1:], strict=True), ("", "Nichts.")]
    (tmp_path / "a.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs))
    scores = json.loads(command("evaluate", EXPORT, tmp_path / "a.tsv", "--json")[1])
    sources, references = zip(*pairs, strict=True)
    assert scores.items() >= translation_scores(model.translate(sources), references).items()

    arrays = np.zeros((5, 200, 40), int)
    for row, (source, target) in enumerate(zip(*map(model.tokenizer.encode, (sources, references)), strict=True)):
        for array, values in zip(
            arrays,
            ([*source, 0], [-1, *target], [1] * (len(source) + 1), [1] * (len(target) + 1), [*target, 0]),
            strict=True,
        ):
            array[row, : len(values)] = values
    log_p = jax.nn.log_softmax(jax.jit(model.module.apply)({"params": model.params}, *arrays[:4]))
    nats = -(np.take_along_axis(np.asarray(log_p), arrays[4][..., None], -1)[..., 0] * arrays[3]).sum()
    assert scores["perplexity"] == pytest.approx(np.exp(nats / arrays[3].sum()), rel=1e-4)
    assert scores["bits_per_byte"] == pytest.approx(nats / np.log(2) / len("".join(references).encode()), rel=1e-4)


def test_evaluate_keeps_the_direction_that_the_model_was_trained_in(model, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "columns", "en,de")
    (tmp_path / "named.tsv").write_text(f"de\ten\n{REFERENCES[0]}\t{SOURCES[0]}\n")
    (tmp_path / "plain.tsv").write_text(f"{SOURCES[0]}\t{REFERENCES[0]}\n")
    assert [model.evaluate(str(tmp_path / name))["bleu"] for name in ("named.tsv", "plain.tsv")] == pytest.approx(
        [100] * 2
    )
