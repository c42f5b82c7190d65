"""Opening the corpus that a caller gives a trained model."""

import functools
import os
from collections.abc import Sequence

from transformer_jax.data.corpus import Corpus, open_corpus
from transformer_jax.data.mixture_text import first_that_opens
from transformer_jax.tasks import Task


def opened(
    task: Task,
    corpus: str | os.PathLike,
    trained_on: Sequence[str],
    columns: str,
    header: bool | None,
    encoding: str,
    label: str = "",
    keeps_broken_rows: bool = False,
) -> Corpus:
    """A CORPUS. Without `columns`, it is read by the first of those that the model was `trained_on` that it has."""
    opener = functools.partial(
        open_corpus,
        corpus,
        task.example_format,
        columns,
        header,
        encoding,
        label=label,
        keeps_broken_rows=keeps_broken_rows,
    )
    return first_that_opens([functools.partial(opener, trained_on=bound) for bound in trained_on or [""]])
