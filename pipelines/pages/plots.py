"""The plots that runs log. They use no pyplot state, so a caller's figures are left alone."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

MOST_LABELS = 40


def _plain(names: Sequence[str]) -> list[str]:
    """Matplotlib would read text between dollar signs as a formula."""
    return [name[:30].replace("$", r"\$") for name in names]


def confusion_matrix(counts: np.ndarray, classes: Sequence[str], title: str, path: str) -> None:
    shown = np.sort(np.argsort(-counts.sum(1))[:MOST_LABELS])
    counts, names = counts[np.ix_(shown, shown)], _plain([classes[place] for place in shown])
    figure = Figure((3 + 0.45 * len(names), 2.6 + 0.45 * len(names)), layout="constrained")
    axes = figure.subplots()
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        axes.text(
            column,
            row,
            str(count),
            ha="center",
            va="center",
            color="w" if shares[row, column] > 0.6 else "k",
        )
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Predicted", ylabel="True", title=title)
    figure.savefig(path, dpi=110)


def bars(values: Mapping[str, float], measure: str, title: str, path: str) -> None:
    ranked = sorted(list(values.items())[:MOST_LABELS], key=lambda item: item[1])
    figure = Figure((6, 1.4 + 0.25 * len(ranked)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(
        range(len(ranked)),
        [value for _, value in ranked],
        tick_label=_plain([n for n, _ in ranked]),
    )
    axes.bar_label(drawn, fmt="%.2f", padding=2)
    axes.set(xlabel=measure, title=title, xlim=(0, 1.1))
    figure.savefig(path, dpi=110)
