"""All that the manual and the examples of release 0.2.0 show still exists, or the changelog says what to do instead.

The lists only grow. To remove or rename something in them, write its upgrade step and enter it in `UPGRADE_STEPS`.
"""

import inspect
import pkgutil
import re
import shlex

import pytest

from tests.support import FIXTURES, ROOT
from transformer_jax import load
from transformer_jax.cli import parse_arguments
from transformer_jax.config import default_config, load_config

# An entry of the lists below, and the words in CHANGELOG.md that give its upgrade step.
UPGRADE_STEPS: dict[str, str] = {}

# Under `transformer_jax`. The arguments before a `*` may be given in that order, or by name.
CALLS = [
    "load(name, dtype, mesh)",
    "Model.translate(self, lines, beams, prefix)",
    "Model.generate(self, prompts, max_tokens, temperature, top_k, top_p, seed)",
    "Model.stream(self, prompt, max_tokens, temperature, top_k, top_p, seed)",
    "Model.hidden_states(self, texts)",
    "Model.fill_masks(self, texts)",
    "Model.evaluate(self, corpus)",
    "Model.attention(self, text)",
    "draw_attention(maps, path)",
    "InputError",
    "ModelConfig(*, vocab_size, width, heads, ff_width, encoder_layers, decoder_layers, pre_norm)",
    "EncoderDecoder(config)",
    "DecoderOnly(config)",
    "EncoderOnly(config)",
    "EncoderOnly.hidden(self, tokens, segment_ids)",
    "Block(config)",
    "Block.__call__(self, x, *, causal, dropout_seeds)",
    "MultiHeadAttention(width, heads)",
    "MultiHeadAttention.__call__(self, x, *, causal, window)",
    "FeedForward(width, ff_width)",
    "sinusoidal_positions(positions, width)",
    "dropout_seeds(key, batch)",
    "beam_search(step, cache, first, *, end_id, max_length, beams, alpha, n_best)",
    "sample(step, cache, logits, key, *, end_id, max_length, temperature, top_k, top_p)",
    "dot_product_attention(q, k, v, *, causal, window, segment_ids, kv_segment_ids, prefix_lengths, ranges)",
    "dot_product_attention(q, k, v, *, mask, bias, dropout_rate, dropout_seeds, implementation)",
    "key_ranges(batch, queries, keys, *, causal, segment_ids)",
    "flax_attention_fn(*, causal, window)",
    "kernels.attention.dot_product_attention(q, k, v, *, causal, window)",
    "kernels.attention.attention_weights(q, k, ranges)",
    "kernels.attention.interpret",
    "config.recipe(name)",
    "config.default_config()",
    "data.demo.pairs(split)",
]
MODEL_ATTRIBUTES = ["module", "params", "tokenizer", "config"]

COMMAND_LINES = [
    "train --config tiny --workdir runs/a --config.data.train=a,b --config.data.val c,d",
    "train --coordinator HOST:1 --num-processes 2 --process-id 0",
    "translate MODEL --input a --output b --prefix text --beam 4 --dtype bfloat16 --mesh data=-1",
    "generate MODEL --prompt Once --mesh tensor=4",
    "generate MODEL --input a --max-tokens 8 --temperature 0.5 --top-k 5 --top-p 0.9 --seed 1",
    "evaluate MODEL a,b --columns en,de --json",
    "attention MODEL text --output a.png",
    "export MODEL folder --average 2 --format huggingface",
    "plan --config big --devices 8 --chip h100 --config.mesh.fsdp=8 --json",
    "benchmark train --config base --config.train.batch_tokens=32768 --json --profile folder",
    "benchmark decode --config base --batch 1 128 --json --profile folder",
    "benchmark attention sentences --plot a.png --json",
]

SECTIONS = {
    "model": """activation attention attention_dropout attention_scale decoder_layers dropout dtype embedding_norm
        encoder_layers ff_width gated head head_dim heads kind kv_heads max_length norm norm_epsilon output_bias
        positions pre_norm relative_buckets relative_max_distance remat rope_base row_kernels scale_embeddings
        scan_layers start_token tie_embeddings token_types use_bias vocab_size width window window_pattern
        zero_outputs""",
    "data": "columns max_length train val",
    "optimizer": "beta1 beta2 clip epsilon learning_rate name schedule warmup weight_decay",
    "train": """accumulate average batch_tokens bleu_sentences checkpoint_every epochs eval_every init_from
        keep_checkpoints label_smoothing log_every mask_rate rdrop seed steps""",
    "decode": "alpha beams extra_length lookahead",
    "mesh": "context data fsdp tensor",
}
CHOICES = {
    "model.kind": "encoder-decoder decoder encoder",
    "model.activation": "relu gelu gelu_tanh silu",
    "model.norm": "layer rms",
    "model.positions": "sinusoidal learned rope relative",
    "model.head": "linear scaled transform",
    "model.dtype": "auto float32 bfloat16",
    "model.attention": "auto pallas cudnn xla",
    "model.remat": "none products full",
    "optimizer.name": "adam adamw muon",
    "optimizer.schedule": "paper trapezoid cosine constant",
}
RECIPES = ["base", "bert", "big", "demo", "finetune", "gpt2", "llama", "lm_tiny", "mlm_tiny", "quick", "small", "tiny"]
SCRIPTS = ["train.py", "benchmarks/attention_peers.py", "benchmarks/cpu_peers.py", "benchmarks/gpu_peers.py"]
MAKE_TARGETS = ["demo", "test", "test-slow", "test-hardware", "lint"]


def kept(entries):
    return [entry for entry in entries if entry not in UPGRADE_STEPS]


@pytest.mark.parametrize("call", kept(CALLS))
def test_a_public_name_takes_the_same_arguments(call):
    name, _, arguments = call.removesuffix(")").partition("(")
    function = pkgutil.resolve_name(f"transformer_jax.{name}")
    if call == name:
        assert callable(function)
        return
    in_order, _, by_name = arguments.partition("*")
    in_order, by_name = re.findall(r"\w+", in_order), re.findall(r"\w+", by_name)
    signature = inspect.signature(function)
    signature.bind(*in_order, **dict.fromkeys(by_name))  # no new argument is required
    assert list(signature.parameters)[: len(in_order)] == in_order


def test_a_loaded_model_has_the_same_attributes():
    model = load(FIXTURES / "format1" / "export")
    assert [name for name in kept(MODEL_ATTRIBUTES) if not hasattr(model, name)] == []


@pytest.mark.parametrize("line", kept(COMMAND_LINES))
def test_a_command_takes_the_same_options(line):
    words = shlex.split(line)
    assert parse_arguments(words).run.__module__ == f"transformer_jax.cli.{words[0]}"


def test_the_settings_and_their_choices_are_still_there():
    config = default_config()
    keys = [f"{section}.{name}" for section, names in SECTIONS.items() for name in names.split()]
    assert [key for key in kept(keys) if key.partition(".")[2] not in config[key.partition(".")[0]]] == []
    for setting in kept(f"{key}={value}" for key, values in CHOICES.items() for value in values.split()):
        section, name, value = re.split("[.=]", setting)
        loaded = load_config(config, {f"{section}.{name}": value})
        assert getattr(getattr(loaded, section), name) == value


def test_the_recipes_scripts_and_make_targets_are_still_there():
    paths = [f"configs/{name}.py" for name in RECIPES] + SCRIPTS
    assert [path for path in kept(paths) if not (ROOT / path).is_file()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(kept(MAKE_TARGETS)) <= set(targets)


def test_what_has_gone_has_its_upgrade_step():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert [entry for entry, words in UPGRADE_STEPS.items() if words not in changelog] == []
