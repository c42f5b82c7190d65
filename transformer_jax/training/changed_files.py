"""Saying which training corpus no longer has the files that its run began with."""

from pathlib import Path

from transformer_jax.data.layout import CorpusLayout
from transformer_jax.errors import DifferentRunError
from transformer_jax.storage.native import RunRecord
from transformer_jax.storage.run import RunFolder
from transformer_jax.training.corpora import Corpora


def refuse_changed_files(corpora: Corpora, record: RunRecord, run: RunFolder) -> None:
    """Refuses a corpus that is where it was, with other files. The user has then changed no setting."""
    keys = [key for key in corpora.layouts if key.startswith("data.train")]
    for key, member in zip(keys, corpora.mixture, strict=True):
        stored = record.layouts.get(key)
        corpus = member.as_read
        is_in_place = corpus.absolute_name == record.absolute_names.get(key)
        if not (stored and is_in_place and corpus.location):
            continue
        if stored["decided_for"]["text"] == corpora.layouts[key]["decided_for"]["text"]:
            continue

        count_before = len(CorpusLayout.from_json(stored).files)
        count = len(corpus.layout.files)
        change = f"{corpus.name} has changed since the run began"
        if count != count_before:
            change = f"{corpus.name} had {count_before:,} file(s) when the run began, and has {count:,}"
        on_disk = [file for file in corpus.location.files if isinstance(file, Path)]
        if len(on_disk) > 1 and count >= count_before:
            # The change time moves even where a copy keeps the modification time.
            change += f" (the last one written is {max(on_disk, key=lambda file: file.stat().st_ctime_ns)})"
        advice = (
            "To resume it, put the files back as they were. To train on the new text, choose another --workdir, "
            f"where train.init_from={run.name} starts from this run's weights."
        )
        raise DifferentRunError(run.name, f"data.train has other text: {change}", advice)
