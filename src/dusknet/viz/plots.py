"""The training chart, precision-recall curves and the confusion matrix."""

import json
import sys
from collections.abc import Sequence
from io import BytesIO
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dusknet.formats.writing import write_atomically
from dusknet.viz.fonts import register_families, replace_undrawable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LOSS_COLOUR, _SCORE_COLOUR = "tab:blue", "tab:red"
_MAX_NAMED_CURVES, _MAX_CLASSES_WITH_COUNTS, _MAX_NAME_LENGTH = 20, 25, 24


class ChartData(NamedTuple):
    title: str
    iterations: int
    highest_loss: float
    losses: list[tuple[int, float]]
    score_name: str | None
    scores: list[tuple[int, float]]


def draw_chart(curves: ChartData) -> bytes:
    losses, scores = dict(curves.losses), dict(curves.scores)
    figure = _make_figure(9, 6, layout=None)
    axes = figure.subplots()
    axes.plot(list(losses), list(losses.values()), color=_LOSS_COLOUR, linewidth=1)
    # The first losses dwarf the rest, so the axis is capped, though never below the latest loss.
    latest = next(reversed(losses.values()), 0)
    top = max(min(curves.highest_loss, max(losses.values(), default=1)), 1.5 * latest)
    axes.set(xlim=(0, curves.iterations), ylim=(0, top or 1), xlabel="iteration")
    axes.set_ylabel("average loss", color=_LOSS_COLOUR)
    axes.grid(alpha=0.3)
    title = f"{curves.title}: loss {latest:.3f}"
    if curves.score_name and scores:
        score_axes = axes.twinx()
        percents = [100 * score for score in scores.values()]
        score_axes.plot(list(scores), percents, ".-", color=_SCORE_COLOUR, clip_on=False)
        score_axes.set_ylim(0, 100)
        score_axes.set_ylabel(f"{curves.score_name} (%)", color=_SCORE_COLOUR)
        title += f", {curves.score_name} {percents[-1]:.1f} % (best {max(percents):.1f} %)"
    axes.set_title(title, parse_math=False)
    return _render_png(figure)


def plot_precision_recall(
    path: str, curves: Sequence[NDArray[np.float64]], names: list[str], scores: list[float]
) -> None:
    """Plot each class's curve and their mean. A curve holds precisions at evenly spaced recalls."""
    figure = _make_figure(9, 6)
    axes, recalls = figure.subplots(), np.linspace(0, 1, len(curves[0]))
    named = len(curves) <= _MAX_NAMED_CURVES
    lines = [axes.plot(recalls, each, lw=1, color=None if named else "0.8")[0] for each in curves]
    labels = [f"{name} {score:.1%}" for name, score in zip(_shorten(names), scores, strict=True)]
    mean = axes.plot(recalls, np.mean(curves, 0), "k", lw=2.5)
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="recall", ylabel="precision")
    axes.grid(alpha=0.3)
    labels.append(f"mean {np.mean(scores):.1%}")
    entries = (lines + mean, labels) if named else (mean, labels[-1:])
    for text in figure.legend(*entries, loc="outside right upper").get_texts():
        text.set(parse_math=False, fontfamily=register_families(text.get_text()))
    with write_atomically(path) as file:
        file.write(_render_png(figure))


def plot_confusion(path: str, counts: NDArray[np.int64], names: list[str]) -> None:
    """Plot the confusion matrix, omitting classes that have no truth and no detection."""
    shown = np.flatnonzero(np.append((counts.sum(0) + counts.sum(1))[:-1], 1))
    counts = counts[np.ix_(shown, shown)]
    short = [*_shorten(names), "(nothing)"]
    labels = [short[n] for n in shown]
    inches = min(30, 5 + len(shown) / 7)
    figure = _make_figure(inches, inches)
    axes, fractions = figure.subplots(), counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    families = register_families("".join(labels))
    axes.set_xticks(range(len(shown)), labels, rotation=90, parse_math=False, fontfamily=families)
    axes.set_yticks(range(len(shown)), labels, parse_math=False, fontfamily=families)
    axes.set(xlabel="detected", ylabel="true")
    if len(shown) <= _MAX_CLASSES_WITH_COUNTS:
        for row, column in np.argwhere(counts):
            colour = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)
    with write_atomically(path) as file:
        file.write(_render_png(figure))


def _shorten(names: list[str]) -> list[str]:
    drawable = (replace_undrawable(name, class_id) for class_id, name in enumerate(names))
    return [
        n if len(n) <= _MAX_NAME_LENGTH else f"{n[: _MAX_NAME_LENGTH - 3]}..." for n in drawable
    ]


def _make_figure(width: float, height: float, layout: str | None = "constrained") -> "Figure":
    from matplotlib.figure import Figure  # matplotlib is slow to import, so import it late.

    return Figure(figsize=(width, height), dpi=110, layout=layout)  # type: ignore[arg-type]


def _render_png(figure: "Figure") -> bytes:
    figure.savefig(png := BytesIO(), format="png")
    return png.getvalue()


if __name__ == "__main__":
    sys.stdout.buffer.write(draw_chart(ChartData(*json.load(sys.stdin))))
