"""A progress bar on a terminal, and nothing anywhere else."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(
    title: str, total: int | None, start: int = 0, show: bool = True
) -> Iterator[Callable[[int, str], None]]:
    """Yields `update(done, note)`."""
    if not (show and sys.stderr.isatty()):
        yield lambda _done, _note: None
        return
    from rich import console, progress

    text = progress.TextColumn("{task.description}", markup=False)
    note = progress.TextColumn("{task.fields[note]}", markup=False)
    columns = text, progress.BarColumn(), progress.MofNCompleteColumn(), note, progress.TimeRemainingColumn()
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(title, total=total, completed=start, note="")
        yield lambda done, note: bar.update(task, completed=done, note=note)
