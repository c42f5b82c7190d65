import dataclasses
import json

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.support import FIXTURES, assert_refused, finish, random_model, set_decoding_budget, start
from transformer_jax.config.schema import DecodeConfig
from transformer_jax.data import demo
from transformer_jax.engine import planning
from transformer_jax.evaluation.bleu import translation_scores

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
    together = model.translate(SOURCES)  # enough to refill the batch and wrap its ring
    assert [model.translate([line])[0] for line in SOURCES[::7]] == together[::7]
    assert model.translate(SOURCES[::-1]) == together[::-1]
    assert together[3] == uncached(model, SOURCES[3])
    assert len(set(together)) > 150


def test_finished_rows_do_not_spoil_their_successors(monkeypatch):
    """They keep stepping, here past the end of the position table."""
    set_decoding_budget(monkeypatch, beams=24, refill_groups=4)
    model = random_model(positions="learned", max_length=16, encoder_layers=1, decoder_layers=1)
    model.decode = DecodeConfig(beams=2, extra_length=3)
    lines = [" ".join(line.split()[: 1 + i % 5]) for i, line in enumerate(SOURCES[:60])]
    assert model.translate(lines, warn=False) == [model.translate([line], warn=False)[0] for line in lines]


@pytest.mark.parametrize(("steps", "gives_up"), [(20, False), pytest.param(12, True, marks=pytest.mark.slow)])
def test_moving_to_a_shorter_batch_or_outgrowing_it_changes_no_translation(
    model, monkeypatch, device_work, steps, gives_up
):
    lines = [*(" ".join(SOURCES[i : i + 3]) for i in range(9)), *SOURCES * 3]
    in_one_shape = model.translate(lines, warn=False)
    device_work.clear()
    set_decoding_budget(monkeypatch, cache_size=2**19, compilation_cost=1e5)
    monkeypatch.setattr(planning, "usual_steps", lambda *_: steps)
    assert model.translate(lines, warn=False) == in_one_shape
    first, second = device_work.values()
    assert len({shape.input_length for shape in first.shapes}) >= (2 if gives_up else 3)
    assert second.requests > 400 if gives_up else 0 < second.requests < 60


@pytest.mark.parametrize("mesh", [{"data": 8}, {"fsdp": 2, "context": 2, "tensor": 2}], ids=str)
def test_a_mesh_gives_what_one_device_gives(model, mesh, monkeypatch):
    set_decoding_budget(monkeypatch, beams=2 * model.decode.beams, refill_groups=2)
    assert tj.load(EXPORT, mesh=mesh).translate(SOURCES[:40]) == model.translate(SOURCES[:40])


def test_the_commands_take_a_mesh(model, command, tmp_path):
    (tmp_path / "a.tsv").write_text(f"{SOURCES[0]}\t{REFERENCES[0]}\n")
    scores = json.loads(command("evaluate", EXPORT, tmp_path / "a.tsv", "--mesh", "tensor=2", "--json")[1])
    expected = model.evaluate(str(tmp_path / "a.tsv"))
    assert all(scores[name] == pytest.approx(expected[name], rel=1e-5) for name in ("bleu", "perplexity"))
    for mesh, cause in {"model=2": "no axis 'model'", "tensor=0": "mesh.tensor must be", "data=3": "8 device"}.items():
        assert_refused(command("translate", EXPORT, "--mesh", mesh), cause)


def test_lines_of_every_length_compile_few_shapes(model, device_work):
    model.translate([" ".join(["the"] * n) for n in range(1, 64)], beams=1, warn=False)
    assert 1 <= len({shape for batch in device_work.values() for shape in batch.shapes}) <= 2


def test_details_say_why_a_translation_ended(model, monkeypatch):
    monkeypatch.setattr(model, "decode", dataclasses.replace(model.decode, extra_length=2))
    lines = ["", "The", SOURCES[0], f"{SOURCES[0]} The"]
    outputs = model.translate(lines, split_sentences=True, details=True, warn=False)
    assert [output.text for output in outputs] == model.translate(lines, split_sentences=True, warn=False)
    assert [output.finish_reason for output in outputs] == ["end_token", "length_limit"] * 2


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
