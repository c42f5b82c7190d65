"""Older stored formats, brought up to today's."""

import copy
from typing import Any

FORMAT = 3

Record = dict[str, Any]  # the content of a model.json

DECODE_LIMITS = {"alpha": 10, "extra_length": 10**6, "lookahead": 10**6}  # format 2 had no upper bounds

# The `decode` settings that an older folder lacks, each with the value at which it does nothing.
NEUTRAL_DECODE = {
    "max_tokens": None,
    "min_tokens": 1,
    "no_repeat_ngram_size": 0,
    "repetition_penalty": 1.0,
    "length_penalty": None,
    "early_stopping": False,
}

_FORMER_TRAINING = {
    "optimizer.schedule": "trapezoid",
    "optimizer.embedding_rate": 1.0,
    "train.embedding_init": "random",
}
# By recipe, the values that it had under formats 1 and 2 and has no longer. Those formats did not name a run's recipe.
FORMER_RECIPES: dict[str, dict[str, Any]] = {
    "finetune": {"train.patience": None},
    "small": _FORMER_TRAINING,
    "quick": {**_FORMER_TRAINING, "optimizer.learning_rate": 0.007},
    "tiny": {
        **_FORMER_TRAINING,
        "model.ff_width": 256,
        "model.decoder_layers": 2,
        "model.vocab_size": 4000,
        "model.dropout": 0.05,
        "optimizer.learning_rate": 0.007,
    },
}

# A renamed setting's old full name, and its present one in the same section. An old name is never used again.
RENAMED_SETTINGS: dict[str, str] = {}


def upgrade(record: Record) -> Record:
    """`record` in today's format. What an older one lacks gets the value that keeps its behaviour."""
    record = copy.deepcopy(record)
    if record["format"] == 1:
        _from_format_1(record)
    if record["format"] == 2:
        _from_format_2(record)
    if record["format"] != FORMAT:
        raise ValueError(f"there is no format {record['format']}")
    _fill_optional_keys(record)
    _rename_settings(record)
    return record


def _from_format_1(record: Record) -> None:
    record["format"] = 2
    record["decode"].setdefault("lookahead", None)


def _from_format_2(record: Record) -> None:
    record["format"] = 3
    decode = record["decode"]
    decode["split_sentences"] = False
    for name, limit in DECODE_LIMITS.items():
        if decode[name] is not None:
            decode[name] = min(decode[name], limit)
    run = record["run"]
    record["tokenizer"] = run["tokenizer"] if run else {}
    if not run:
        return
    settings = run["settings"]
    fingerprint = settings.pop("data.train")  # the corpora's names and the run's length were not stored
    record["run"] = {
        "settings": settings | {"data.columns": record["columns"]},
        "recipe": "",
        "chosen": list(settings),  # any of them may have been
        "fingerprint": fingerprint,
        "absolute_names": {},
        "legacy": True,
        # Training on deleted the weights, so any that are there belong to the last checkpoint.
        "finish": {"step": 0, "average": None, "checkpoints": []},
    }


def _fill_optional_keys(record: Record) -> None:
    """A folder that says nothing of LoRA or own parts has none. A run without layouts gets them when it resumes."""
    record.setdefault("module", None)
    record.setdefault("prefixes", {})
    record["decode"] = NEUTRAL_DECODE | record["decode"]
    if record["run"]:
        record["run"].setdefault("layouts", {})
        record["run"]["settings"].setdefault("train.min_steps", 0)  # or its recipe's would lengthen it
        record["run"].setdefault("lora", None)
        record["run"].setdefault("reorderings", [])
        record["run"].setdefault("parts", {"loss": None, "optimizer": None, "frozen": []})


def _rename_settings(record: Record) -> None:
    """Applies RENAMED_SETTINGS in every place where a record names a setting."""
    for section in ("model", "decode"):
        record[section] = _with_present_names(record[section], prefix=f"{section}.")
    if run := record["run"]:
        for table in ("settings", "absolute_names", "layouts"):
            run[table] = _with_present_names(run[table])
        run["chosen"] = [_present_name(key) for key in run["chosen"]]


def _with_present_names(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`prefix` is what the table's keys lack of a full name."""
    return {_present_name(prefix + key).removeprefix(prefix): value for key, value in table.items()}


def _present_name(key: str) -> str:
    return RENAMED_SETTINGS.get(key, key)
