"""Older stored formats, brought up to today's."""

import copy
from typing import Any

FORMAT = 3

Record = dict[str, Any]  # the content of a model.json


def upgrade(record: Record) -> Record:
    """`record` in today's format. What an older one lacks gets the value that keeps its behaviour."""
    record = copy.deepcopy(record)
    for number in range(record["format"], FORMAT):
        _STEPS[number](record)
    return record | {"format": FORMAT}


def _from_format_1(record: Record) -> None:
    record["decode"].setdefault("lookahead", None)


def _from_format_2(record: Record) -> None:
    decode = record["decode"]
    decode["split_sentences"] = False
    for name, limit in {"alpha": 10, "extra_length": 10**6, "lookahead": 10**6}.items():  # they had no upper bound
        decode[name] = decode[name] and min(decode[name], limit)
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


_STEPS = {1: _from_format_1, 2: _from_format_2}
