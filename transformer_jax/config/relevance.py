"""A setting works or is refused: which ones another setting, or a command, leaves with nothing to do."""

from collections.abc import Callable
from typing import NamedTuple

from transformer_jax.config.draft import ConfigDraft, Values
from transformer_jax.config.schema import DEFAULTS, Config, section_keys
from transformer_jax.errors import InputError


class Rule(NamedTuple):
    """The settings in `keys` mean something only where `holds`, which depends on those in `causes`."""

    keys: tuple[str, ...]
    holds: Callable[[Config], object]
    causes: tuple[str, ...]
    reason: str
    in_files: bool = True  # false for what recipes set in case it applies, and so copies of them do too


def _has_a_windowed_layer(config: Config) -> bool:
    model = config.model
    depths = {"encoder": model.encoder_layers, "decoder": model.decoder_layers}
    return "w" in model.window_pattern[: depths.get(model.kind, max(depths.values()))]


_KIND = ("model.kind", "train.init_from")
_BLEU = ("train.bleu_sentences", "train.bleu_tokenizer")

RULES = (
    Rule(("model.encoder_layers",), lambda c: c.model.kind != "decoder", _KIND, "this model is a decoder alone"),
    Rule(("model.decoder_layers",), lambda c: c.model.kind != "encoder", _KIND, "this model is an encoder alone"),
    Rule(
        ("model.start_token", *_BLEU, *section_keys("decode")),
        lambda c: c.model.kind == "encoder-decoder",
        _KIND,
        "it is for a translator, whose model.kind is encoder-decoder",
    ),
    Rule(("train.mask_rate",), lambda c: c.model.kind == "encoder", _KIND, "it is for model.kind=encoder"),
    Rule(
        ("model.rope_base",),
        lambda c: c.model.positions == "rope",
        ("model.positions",),
        "it needs model.positions=rope",
    ),
    Rule(
        ("model.relative_buckets", "model.relative_max_distance"),
        lambda c: c.model.positions == "relative",
        ("model.positions",),
        "it needs model.positions=relative",
    ),
    Rule(("model.window_pattern",), lambda c: c.model.window, ("model.window",), "it needs model.window"),
    Rule(("model.window",), _has_a_windowed_layer, ("model.window_pattern",), "model.window_pattern marks no layer w"),
    Rule(
        ("data.max_length",),
        lambda c: (c.data.max_length or 0) <= c.model.max_length,
        ("model.max_length", "train.init_from"),
        "it can only be lower than the model's own max_length",
        in_files=False,
    ),
    Rule(
        ("train.epochs",), lambda c: c.train.steps is None, ("train.steps",), "train.steps overrides it", in_files=False
    ),
    Rule(
        ("train.rdrop",),
        lambda c: c.model.dropout or c.model.attention_dropout,
        ("model.dropout", "model.attention_dropout", "train.init_from"),
        "it compares two passes under dropout, so it needs model.dropout above 0",
    ),
    Rule(
        ("train.eval_every", "train.patience", *_BLEU),
        lambda c: c.data.val,
        ("data.val", "data.train"),
        "nothing is validated without data.val",
        in_files=False,
    ),
    Rule(
        ("train.bleu_tokenizer",),
        lambda c: c.train.bleu_sentences,
        ("train.bleu_sentences",),
        "train.bleu_sentences=0 translates nothing",
    ),
)

# Values that ask for nothing to be done, as the defaults do. They hold even where the setting means nothing.
_OFF = {"train.bleu_sentences": 0, "decode.split_sentences": False, "model.attention": "xla"}

_RUN_ONLY = (
    *(key for key in section_keys("data") if key != "data.max_length"),
    *("train.epochs", "train.log_every", "train.eval_every", "train.patience", *_BLEU),
    *("train.checkpoint_every", "train.keep_checkpoints", "train.average"),
    *section_keys("decode"),
    *("model.start_token", "model.zero_outputs"),
)

# For each command: the settings that it does not read, and what it does instead.
UNREAD = {
    "train": ((), ""),
    "plan": (
        (*_RUN_ONLY, *section_keys("kernels"), "model.attention", "model.row_kernels"),
        "compiles one training step on the XLA path, for no real device or text",
    ),
    "benchmark train": (_RUN_ONLY, "times one training step, on random tokens"),
    "benchmark decode": (
        (
            *section_keys("data"),
            *section_keys("optimizer"),
            *(key for key in section_keys("train") if key != "train.init_from"),
            *("model.dropout", "model.attention_dropout", "model.zero_outputs"),
            *("model.remat", "model.row_kernels", "model.scan_layers"),
            *("decode.extra_length", "decode.split_sentences", "kernels.repeatable"),
        ),
        "decodes a fixed number of tokens, with random weights",
    ),
}


def refuse_ignored(draft: ConfigDraft, config: Config, command: str = "train", accepted: Values = DEFAULTS) -> None:
    """Raises for a setting that the user chose and that would change nothing in `config`.

    A config file serves several commands, and the command line may make another model of it. So one of its settings
    is at fault only where the file itself makes it meaningless. `accepted` are the values that a run already has.
    """
    unread, instead = UNREAD[command]
    for key, value in draft.chosen.items():
        if any(key in values and values[key] == value for values in (DEFAULTS, _OFF, accepted)):
            continue
        on_command_line = key in draft.from_command
        if key in unread:
            if on_command_line:
                raise InputError(f"{key} has no effect here: `{command}` {instead}. Leave it out.")
            continue
        for rule in RULES:
            is_overruled = any(cause in draft.from_command for cause in rule.causes)
            applies = on_command_line or (rule.in_files and not is_overruled)
            if key in rule.keys and applies and not rule.holds(config):
                raise InputError(f"{key}={value} would have no effect: {rule.reason}")
