"""The plots that runs log. They use no pyplot state, so a caller's figures are left alone."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

MOST_LABELS = 40
MOST_LETTERS = 30  # of a label
DPI = 110
WHITE_TEXT_ABOVE = 0.6  # of a row's count, where a cell is too dark for black


def _plain(names: Sequence[str]) -> list[str]:
    """Matplotlib would read text between dollar signs as a formula."""
    return [name[:MOST_LETTERS].replace("$", r"\$") for name in names]


def confusion_matrix(counts: np.ndarray, classes: Sequence[str], title: str, path: str) -> None:
    shown = np.sort(np.argsort(-counts.sum(1))[:MOST_LABELS])
    counts = counts[np.ix_(shown, shown)]
    names = _plain([classes[place] for place in shown])
    figure = Figure((3 + 0.45 * len(names), 2.6 + 0.45 * len(names)), layout="constrained")
    axes = figure.subplots()
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > WHITE_TEXT_ABOVE else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=colour)
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Predicted", ylabel="True", title=title)
    figure.savefig(path, dpi=DPI)


def bars(values: Mapping[str, float], measure: str, title: str, path: str) -> None:
    ranked = sorted(list(values.items())[:MOST_LABELS], key=lambda item: item[1])
    figure = Figure((6, 1.4 + 0.25 * len(ranked)), layout="constrained")
    axes = figure.subplots()
    names = _plain([name for name, _ in ranked])
    lengths = [value for _, value in ranked]
    drawn = axes.barh(range(len(ranked)), lengths, tick_label=names)
    axes.bar_label(drawn, fmt="%.2f", padding=2)
    axes.set(xlabel=measure, title=title, xlim=(0, 1.1))
    figure.savefig(path, dpi=DPI)
