"""A detector's scores as charts."""

from collections.abc import Sequence
from io import BytesIO

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from dusknet.formats.files import write_atomically

_MOST_NAMED_CURVES, _MOST_CELLS_WITH_NUMBERS, _LONGEST_NAME = 20, 25, 24


def plot_precision_recall(
    path: str, curves: Sequence[NDArray[np.float64]], names: list[str], scores: list[float]
) -> None:
    """Each curve is the precision at evenly spaced recalls."""
    figure = Figure(figsize=(9, 6), dpi=110, layout="constrained")
    axes, recalls = figure.subplots(), np.linspace(0, 1, len(curves[0]))
    named = len(curves) <= _MOST_NAMED_CURVES
    lines = [axes.plot(recalls, each, lw=1, color=None if named else "0.8")[0] for each in curves]
    labels = [f"{_short(name)} {score:.1%}" for name, score in zip(names, scores, strict=True)]
    mean = axes.plot(recalls, np.mean(curves, 0), "k", lw=2.5)
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="recall", ylabel="precision")
    axes.grid(alpha=0.3)
    entries = [*lines * named, *mean], [*labels * named, f"mean {np.mean(scores):.1%}"]
    for text in figure.legend(*entries, loc="outside right upper").get_texts():
        text.set_parse_math(False)
    _save(figure, path)


def plot_confusion(path: str, counts: NDArray[np.int64], names: list[str]) -> None:
    """Classes that are neither present nor detected are left out."""
    shown = np.flatnonzero(np.append((counts.sum(0) + counts.sum(1))[:-1], 1))
    counts, labels = counts[np.ix_(shown, shown)], [_short([*names, "(nothing)"][n]) for n in shown]
    inches = min(30, 5 + len(shown) / 7)
    figure = Figure(figsize=(inches, inches), dpi=110, layout="constrained")
    axes, shares = figure.subplots(), counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(shown)), labels, rotation=90, parse_math=False)
    axes.set_yticks(range(len(shown)), labels, parse_math=False)
    axes.set(xlabel="detected", ylabel="true")
    if len(shown) <= _MOST_CELLS_WITH_NUMBERS:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)
    _save(figure, path)


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."


def _save(figure: Figure, path: str) -> None:
    figure.savefig(png := BytesIO(), format="png")
    with write_atomically(path) as file:
        file.write(png.getvalue())
