"""A run's loss and score. `python -m` turns the JSON on standard input into a PNG on its output."""

import json
import sys
from io import BytesIO
from typing import NamedTuple

_LOSS_COLOUR, _SCORE_COLOUR = "tab:blue", "tab:red"


class ChartData(NamedTuple):
    title: str
    iterations: int
    highest_loss: float
    losses: list[tuple[int, float]]
    score_name: str | None
    scores: list[tuple[int, float]]


def draw_chart(curves: ChartData) -> bytes:
    from matplotlib.figure import Figure

    losses, scores = dict(curves.losses), dict(curves.scores)
    figure = Figure(figsize=(9, 6), dpi=110)
    axes = figure.subplots()
    axes.plot(list(losses), list(losses.values()), color=_LOSS_COLOUR, linewidth=1)
    # The first losses dwarf the rest, so the axis is cut; but never below the latest.
    latest = next(reversed(losses.values()), 0)
    top = max(min(curves.highest_loss, max(losses.values(), default=1)), 1.5 * latest)
    axes.set(xlim=(0, curves.iterations), ylim=(0, top or 1), xlabel="iteration")
    axes.set_ylabel("average loss", color=_LOSS_COLOUR)
    axes.grid(alpha=0.3)
    title = f"{curves.title}: loss {latest:.3f}"
    if curves.score_name and scores:
        twin = axes.twinx()
        percents = [100 * score for score in scores.values()]
        twin.plot(list(scores), percents, ".-", color=_SCORE_COLOUR, clip_on=False)
        twin.set_ylim(0, 100)
        twin.set_ylabel(f"{curves.score_name} (%)", color=_SCORE_COLOUR)
        title += f", {curves.score_name} {percents[-1]:.1f} % (best {max(percents):.1f} %)"
    axes.set_title(title, parse_math=False)
    png = BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()


if __name__ == "__main__":
    sys.stdout.buffer.write(draw_chart(ChartData(*json.load(sys.stdin))))
