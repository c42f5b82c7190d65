"""curves.png: a run's losses and scores against its steps."""

from transformer_jax import files
from transformer_jax.storage.run import RunFolder

MOST_MARKED_POINTS = 50


def draw_curves(run: RunFolder, training_title: str, last_step: int) -> None:
    """Draws the picture. The two losses measure different things, so each has its own panel that says what."""
    from matplotlib.figure import Figure

    all_panels = {
        training_title: {"loss": "training"},
        "validation loss, unsmoothed": {"val_loss": "validation"},
        "validation scores": {"val_bleu": "BLEU", "val_chrf": "chrF", "val_accuracy": "accuracy", "val_f1": "F1"},
    }
    records = run.read_metrics(last_step)
    reported = {"loss"}.union(*records)
    panels = {title: curves for title, curves in all_panels.items() if reported & curves.keys()}

    figure = Figure(figsize=(5 * len(panels), 3.5), layout="constrained")
    [row] = figure.subplots(1, len(panels), squeeze=False)
    for axes, (title, curves) in zip(row, panels.items(), strict=True):
        for key, label in curves.items():
            steps = [record["step"] for record in records if key in record]
            values = [record[key] for record in records if key in record]
            if steps:
                marker = "o" if len(steps) < MOST_MARKED_POINTS else None
                axes.plot(steps, values, marker=marker, markersize=3, label=label)
        axes.set(xlabel="step", title=title)
        if len(curves) > 1:
            axes.legend()
    with files.replacing(run.curves) as file:
        figure.savefig(file, format="png", dpi=120)
