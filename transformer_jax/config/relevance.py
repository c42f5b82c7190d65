"""A setting works or is refused. These tables say which settings another setting, or a command, leaves unused."""

from collections.abc import Callable
from typing import NamedTuple

from transformer_jax.config.draft import ConfigDraft, Values
from transformer_jax.config.schema import DEFAULTS, Config, section_keys
from transformer_jax.errors import InputError


class Rule(NamedTuple):
    """Some settings that have an effect only under a condition."""

    keys: tuple[str, ...]
    condition: Callable[[Config], bool]
    depends_on: tuple[str, ...]  # the settings that decide the condition
    reason: str  # completes "KEY=VALUE would have no effect: ..."
    # False for the settings that recipes hold in case they apply, since a user's copy of a recipe holds them too.
    checks_files: bool = True


class Command(NamedTuple):
    """The settings that a command does not read, and why."""

    unread: tuple[str, ...] = ()
    does: str = ""  # completes "`COMMAND` ..."


def _has_a_windowed_layer(config: Config) -> bool:
    deepest = max(config.model.stacks.values())
    return "w" in config.model.window_pattern[:deepest]


def _has_a_full_layer(config: Config) -> bool:
    deepest = max(config.model.stacks.values())
    return any(spec.window is None for spec in config.model.layer_specs(deepest))


_ARCHITECTURE = ("model.kind", "train.init_from")
_BLEU = ("train.bleu_sentences", "train.bleu_tokenizer")

RULES = (
    Rule(
        keys=("model.encoder_layers",),
        condition=lambda config: "encoder" in config.model.stacks,
        depends_on=_ARCHITECTURE,
        reason="this model is a decoder alone",
    ),
    Rule(
        keys=("model.decoder_layers",),
        condition=lambda config: "decoder" in config.model.stacks,
        depends_on=_ARCHITECTURE,
        reason="this model is an encoder alone",
    ),
    Rule(
        keys=("model.start_token", "model.separate_positions", "data.segmentations", *_BLEU, *section_keys("decode")),
        condition=lambda config: "encoder" in config.model.stacks and "decoder" in config.model.stacks,
        depends_on=_ARCHITECTURE,
        reason="it is for a translator, whose model.kind is encoder-decoder",
    ),
    Rule(
        keys=("data.prefix", "train.embedding_init"),
        condition=lambda config: len(config.model.stacks) == 2,
        depends_on=_ARCHITECTURE,
        reason="it is for a translator, whose model.kind is encoder-decoder",
    ),
    Rule(
        keys=("data.prefix",),
        condition=lambda config: any(entry.prefix == config.data.prefix for entry in config.data.train_entries),
        depends_on=("data.train",),
        reason="no corpus of data.train is without a prefix of its own",
    ),
    Rule(
        keys=("data.source_language", "data.target_language"),
        condition=lambda config: (
            len(config.model.stacks) == 2 and bool(config.train.init_from or config.data.tokenizer)
        ),
        depends_on=(*_ARCHITECTURE, "data.tokenizer"),
        reason="it is for fine-tuning a multilingual translator, which train.init_from names",
    ),
    Rule(
        keys=("data.tokenizer",),
        condition=lambda config: not config.train.init_from,
        depends_on=("train.init_from",),
        reason="the model of train.init_from keeps its own tokenizer",
    ),
    Rule(
        keys=("train.embedding_init",),
        condition=lambda config: not config.train.init_from,
        depends_on=("train.init_from",),
        reason="the model of train.init_from has its embeddings already",
    ),
    Rule(
        keys=("optimizer.embedding_rate",),
        condition=lambda config: not config.train.lora_rank,
        depends_on=("train.lora_rank",),
        reason="LoRA leaves the token tables as they are",
    ),
    Rule(
        keys=("model.vocab_size",),
        condition=lambda config: not config.data.tokenizer,
        depends_on=("data.tokenizer",),
        reason="data.tokenizer decides the size",
        checks_files=False,
    ),
    Rule(
        keys=("train.mask_rate",),
        condition=lambda config: "decoder" not in config.model.stacks,
        depends_on=_ARCHITECTURE,
        reason="it is for model.kind=encoder",
    ),
    Rule(
        keys=("data.label",),
        condition=lambda config: config.model.head == "classifier",
        depends_on=(),
        reason="a classifier is an encoder (model.kind, or train.init_from) with no other model.head",
    ),
    Rule(
        keys=("model.labels", "model.problem_type", "model.classifier_activation"),
        condition=lambda config: config.model.head == "classifier",
        depends_on=("model.head", "train.init_from"),
        reason="it needs model.head=classifier",
    ),
    Rule(
        keys=("model.tie_embeddings", "model.output_bias", "train.mask_rate"),
        condition=lambda config: config.model.predicts_tokens,
        depends_on=("model.head", "train.init_from"),
        reason="this model's head predicts no tokens",
    ),
    Rule(
        keys=("model.rope_base", "model.rope_scaling", "model.window_rope_base"),
        condition=lambda config: config.model.positions == "rope",
        depends_on=("model.positions",),
        reason="it needs model.positions=rope",
    ),
    Rule(
        keys=("model.rope_factor",),
        condition=lambda config: config.model.rope_scaling != "none",
        depends_on=("model.rope_scaling",),
        reason="it needs model.rope_scaling",
    ),
    Rule(
        keys=("model.rope_original_length", "model.rope_slow_turns", "model.rope_fast_turns"),
        condition=lambda config: config.model.rope_scaling in ("llama3", "yarn"),
        depends_on=("model.rope_scaling",),
        reason="it needs model.rope_scaling=llama3 or yarn",
    ),
    Rule(
        keys=("model.rope_gain",),
        condition=lambda config: config.model.rope_scaling == "yarn",
        depends_on=("model.rope_scaling",),
        reason="it needs model.rope_scaling=yarn",
    ),
    Rule(
        keys=("model.rope_scaling",),
        condition=lambda config: (
            config.model.rope_scaling == "none" or config.model.rope_factor != 1 or bool(config.model.rope_gain)
        ),
        depends_on=("model.rope_factor",),
        reason="it needs a model.rope_factor other than 1",
    ),
    Rule(
        keys=("model.rope_base", "model.rope_scaling"),
        condition=lambda config: not config.model.window_rope_base or _has_a_full_layer(config),
        depends_on=("model.window_rope_base", "model.window_pattern"),
        reason="every layer is windowed, and takes model.window_rope_base",
    ),
    Rule(
        keys=("model.sinusoid_base",),
        condition=lambda config: config.model.positions == "sinusoidal",
        depends_on=("model.positions",),
        reason="it needs model.positions=sinusoidal",
    ),
    Rule(
        keys=("model.first_position",),
        condition=lambda config: config.model.positions in ("sinusoidal", "learned"),
        depends_on=("model.positions",),
        reason="it needs model.positions=sinusoidal or learned",
    ),
    Rule(
        keys=("model.separate_positions",),
        condition=lambda config: config.model.positions == "learned" or config.model.embedding_norm,
        depends_on=("model.positions", "model.embedding_norm"),
        reason="it needs model.positions=learned or model.embedding_norm",
    ),
    Rule(
        keys=("model.qkv_bias",),
        condition=lambda config: not config.model.use_bias,
        depends_on=("model.use_bias",),
        reason="model.use_bias already gives every projection a bias",
    ),
    Rule(
        keys=("model.relative_buckets", "model.relative_max_distance"),
        condition=lambda config: config.model.positions == "relative",
        depends_on=("model.positions",),
        reason="it needs model.positions=relative",
    ),
    Rule(
        keys=("model.window_pattern", "model.window_rope_base"),
        condition=lambda config: config.model.window is not None,
        depends_on=("model.window",),
        reason="it needs model.window",
    ),
    Rule(
        keys=("model.window",),
        condition=_has_a_windowed_layer,
        depends_on=("model.window_pattern",),
        reason="model.window_pattern marks no layer w",
    ),
    Rule(
        keys=("model.experts_per_token", "model.normalize_gates", "model.balancing_loss", "mesh.expert"),
        condition=lambda config: config.model.experts is not None,
        depends_on=("model.experts", "train.init_from"),
        reason="it needs model.experts",
    ),
    Rule(
        keys=("data.max_length",),
        condition=lambda config: (config.data.max_length or 0) <= config.model.max_length,
        depends_on=("model.max_length", "train.init_from"),
        reason="it can only be lower than the model's own max_length",
        checks_files=False,
    ),
    Rule(
        keys=("train.epochs", "train.min_steps"),
        condition=lambda config: config.train.steps is None,
        depends_on=("train.steps",),
        reason="train.steps overrides it",
        checks_files=False,
    ),
    Rule(
        keys=("train.lora_alpha", "train.lora_targets"),
        condition=lambda config: config.train.lora_rank is not None,
        depends_on=("train.lora_rank",),
        reason="it needs train.lora_rank",
    ),
    Rule(
        keys=("train.rdrop",),
        condition=lambda config: config.model.dropout > 0 or config.model.attention_dropout > 0,
        depends_on=("model.dropout", "model.attention_dropout", "train.init_from"),
        reason="it compares two passes under dropout, so it needs model.dropout above 0",
    ),
    Rule(
        keys=("train.eval_every", "train.patience", *_BLEU),
        condition=lambda config: config.data.val != "",
        depends_on=("data.val", "data.train"),
        reason="nothing is validated without data.val",
        checks_files=False,
    ),
    Rule(
        keys=("decode.alpha", "decode.lookahead"),
        condition=lambda config: config.decode.length_penalty is None,
        depends_on=("decode.length_penalty",),
        reason="decode.length_penalty takes its place, unless that is set to none",
        checks_files=False,
    ),
    Rule(
        keys=("decode.early_stopping",),
        condition=lambda config: config.decode.length_penalty is not None,
        depends_on=("decode.length_penalty",),
        reason="it belongs to transformers' beam search, which decode.length_penalty turns on",
    ),
    Rule(
        keys=("train.bleu_tokenizer",),
        condition=lambda config: config.train.bleu_sentences > 0,
        depends_on=("train.bleu_sentences",),
        reason="train.bleu_sentences=0 translates nothing",
    ),
)

# These values ask for nothing to be done, so they are honoured even where their setting is unused.
_SWITCHED_OFF = {"train.bleu_sentences": 0, "decode.split_sentences": False, "model.attention": "xla"}

# What matters to a whole training run, but not to the cost of one step.
_OUTSIDE_THE_STEP = (
    *(key for key in section_keys("data") if key != "data.max_length"),
    *("train.epochs", "train.min_steps", "train.log_every", "train.eval_every", "train.patience", *_BLEU),
    *("train.checkpoint_every", "train.keep_checkpoints", "train.average", "train.branch_from", "train.profile"),
    *section_keys("decode"),
    *("model.start_token", "model.zero_outputs", "train.embedding_init"),
)

COMMANDS = {
    "train": Command(),
    "plan": Command(
        unread=(*_OUTSIDE_THE_STEP, *section_keys("kernels"), "model.attention", "model.row_kernels"),
        does="compiles one training step on the XLA path, for no real device or text",
    ),
    "benchmark train": Command(unread=_OUTSIDE_THE_STEP, does="times one training step, on random tokens"),
    "benchmark decode": Command(
        unread=(
            *section_keys("data"),
            *section_keys("optimizer"),
            *(key for key in section_keys("train") if key != "train.init_from"),
            *("model.dropout", "model.attention_dropout", "model.zero_outputs", "model.balancing_loss"),
            *("model.remat", "model.row_kernels", "model.scan_layers"),
            *("decode.extra_length", "decode.max_tokens", "decode.split_sentences", "kernels.repeatable"),
        ),
        does="decodes a fixed number of tokens, with random weights",
    ),
}


def refuse_ignored(draft: ConfigDraft, config: Config, command: str = "train", accepted: Values = DEFAULTS) -> None:
    """Raises InputError for a setting that the user chose and that would change nothing in `config`.

    A config file serves several commands, and the command line may make another model of it. So one of its settings
    is at fault only where the file itself makes it meaningless. `accepted` are the values that a run already has.
    """
    for key, value in draft.chosen.items():
        if any(key in harmless and harmless[key] == value for harmless in (DEFAULTS, _SWITCHED_OFF, accepted)):
            continue
        if key in COMMANDS[command].unread:
            if key in draft.from_command:
                raise InputError(f"{key} has no effect here: `{command}` {COMMANDS[command].does}. Leave it out.")
            continue
        for rule in RULES:
            if _applies(rule, key, draft) and not rule.condition(config):
                raise InputError(f"{key}={value} would have no effect: {rule.reason}")


def _applies(rule: Rule, key: str, draft: ConfigDraft) -> bool:
    if key not in rule.keys:
        return False
    if key in draft.from_command:
        return True
    command_line_decides = any(cause in draft.from_command for cause in rule.depends_on)
    return rule.checks_files and not command_line_decides
