"""Guessing which column of a table holds a classifier's labels, and which hold the texts that they are for."""

from transformer_jax.data import column_names
from transformer_jax.data.columns import ReadOptions, find_column, find_columns, is_by_number, split_columns
from transformer_jax.data.guess.cells import text_columns
from transformer_jax.data.guess.columns import Columns, asked_for_columns
from transformer_jax.data.tables import LABEL_SETTING, Picked
from transformer_jax.errors import InputError


def pick_label(where: str, columns: Columns, options: ReadOptions) -> int:
    """The column that is asked for or bound, or else the only one that is named as labels are, or holds no text."""
    names = columns.names
    if options.label:
        if (column := find_column(options.label, names)) is None:
            raise InputError(f"{where}: there is no single column {options.label!r}. {columns.advice(LABEL_SETTING)}")
        return column

    # A bound number says nothing of a table that has names, whose columns may come in any order.
    is_usable = not (is_by_number(options.bound_label) and any(names))
    if is_usable and (column := find_column(options.bound_label, names)) is not None:
        return column
    candidates = [column for name in column_names.LABELS if (column := find_column(name, names)) is not None]
    if not any(names):
        texts = text_columns(names, columns.rows)
        candidates = [column for column in range(len(names)) if column not in texts]
    if len(candidates) != 1:
        raise InputError(f"{where}: it is not clear which column holds the labels. {columns.advice(LABEL_SETTING)}")
    return candidates[0]


def pick_labelled_texts(where: str, columns: Columns, label: int, options: ReadOptions) -> Picked:
    """The columns that are asked for or bound, or else the text or the pair of texts beside the label."""
    picked = asked_for_columns(where, columns, options) or _guess_texts(columns, label)
    if not picked:
        raise InputError(f"{where}: it is not clear which text, or pair of texts, to classify. {columns.advice()}")
    trained_on = split_columns(options.bound_names)
    if trained_on and len(trained_on) != len(picked):
        problem = f"these are not the columns that the model is trained on, {options.bound_names}"
        raise InputError(f"{where}: {problem}. {columns.advice()}")
    if any(label in parts for parts in picked):
        raise InputError(f"{where}: column {label + 1} cannot be both a text and its label. {columns.advice()}")
    return picked


def _guess_texts(columns: Columns, label: int) -> Picked | None:
    names = columns.names
    others = [column for column in range(len(names)) if column != label]
    if len(others) == 1:
        return (tuple(others),)

    # A pair with well-known names. One of its texts may repeat so often that it looks like a label.
    for pair in column_names.PAIRS_TO_CLASSIFY:
        picked = find_columns(",".join(pair), names)
        if picked and (label,) not in picked:
            return picked

    picked = _texts_by_content(columns, others)
    # A column such as `query` or `hypothesis` is half of a pair, so the other text alone would not do.
    halves = {name for pair in column_names.PAIRS_TO_CLASSIFY for name in pair} - set(column_names.DOCUMENTS)
    left_out = [names[column].strip().casefold() for column in others if (column,) not in (picked or ())]
    return picked if halves.isdisjoint(left_out) else None


def _texts_by_content(columns: Columns, others: list[int]) -> Picked | None:
    """The text or the pair among the columns beside the label, where no well-known pair is named."""
    names = columns.names

    # 1. The only text, or two that are numbered or have no names.
    texts = [column for column in text_columns(names, columns.rows) if column in others]
    numbered = [
        column
        for column in others
        if texts and names[column] and column_names.differ_only_in_number(names[column], names[texts[0]])
    ]
    if len(numbered) == 2 and set(texts) <= set(numbered):
        texts = numbered
    if len(texts) == 1 or (len(texts) == 2 and column_names.differ_only_in_number(*(names[i] for i in texts))):
        return tuple((column,) for column in texts)

    # 2. A named document, as beside its title.
    documents = (find_column(name, names) for name in column_names.DOCUMENTS)
    return next((((column,),) for column in documents if column in texts), None)
