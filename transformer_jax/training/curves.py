"""curves.png: a run's losses and scores against its steps."""

from transformer_jax import files
from transformer_jax.config.schema import TrainConfig
from transformer_jax.storage.run import RunFolder


def draw_curves(run: RunFolder, settings: TrainConfig, last_step: int) -> None:
    """The two losses measure different things, so each has a panel of its own that says what."""
    from matplotlib.figure import Figure

    added = [
        name for name, weight in [("label smoothing", settings.label_smoothing), ("R-Drop", settings.rdrop)] if weight
    ]
    panels = {
        "training loss" + (f", with {' and '.join(added)}" if added else ""): {"loss": "training"},
        "validation loss, unsmoothed": {"val_loss": "validation"},
        "validation scores": {"val_bleu": "BLEU", "val_chrf": "chrF"},
    }
    records = run.read_metrics(last_step)
    reported = {"loss"}.union(*records)
    panels = {title: curves for title, curves in panels.items() if reported & curves.keys()}
    figure = Figure(figsize=(5 * len(panels), 3.5), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for key, label in curves.items():
            points = [(record["step"], record[key]) for record in records if key in record]
            if points:
                marker = "o" if len(points) < 50 else None
                axes.plot(*zip(*points, strict=True), marker=marker, markersize=3, label=label)
        axes.set(xlabel="step", title=title)
        if len(curves) > 1:
            axes.legend()
    with files.replacing(run.curves) as file:
        figure.savefig(file, format="png", dpi=120)
