"""chart.png: the loss and the score as training goes."""

from io import BytesIO
from time import monotonic

from dusknet.errors import DusknetError
from dusknet.formats.files import write_atomically
from dusknet.formats.state import Course
from dusknet.network import Network
from dusknet.notices import warn_once
from dusknet.training.checkpoints import base_name

_EVERY_ITERATIONS = 100
_AT_MOST_EVERY_SECONDS = 30  # drawing takes as long as dozens of GPU iterations
_LOSS_COLOUR, _SCORE_COLOUR = "tab:blue", "tab:red"


class Chart:
    def __init__(self, net: Network, score_name: str | None) -> None:
        self._settings, self._title = net.settings, base_name(net)
        self._score_name = score_name
        self._drawn = monotonic()

    def due(self, iteration: int) -> bool:
        rested = monotonic() - self._drawn > _AT_MOST_EVERY_SECONDS
        return iteration == self._settings.max_batches or (
            rested and iteration % _EVERY_ITERATIONS == 0
        )

    def save(self, course: Course) -> None:
        png = self._draw(dict(course.losses), dict(course.scores))
        self._drawn = monotonic()
        try:
            for name in ("chart.png", f"chart_{self._title}.png"):
                with write_atomically(name) as file:
                    file.write(png)
        except DusknetError as error:  # no reason to stop training
            warn_once(str(error))

    def _draw(self, losses: dict[int, float], scores: dict[int, float]) -> bytes:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 6), dpi=110)
        axes = figure.subplots()
        axes.plot(list(losses), list(losses.values()), color=_LOSS_COLOUR, linewidth=1)
        # The first losses dwarf the rest, so the axis is cut; but never below the latest.
        latest = next(reversed(losses.values()), 0)
        top = max(min(self._settings.max_chart_loss, max(losses.values(), default=1)), 1.5 * latest)
        axes.set(xlim=(0, self._settings.max_batches), ylim=(0, top or 1), xlabel="iteration")
        axes.set_ylabel("average loss", color=_LOSS_COLOUR)
        axes.grid(alpha=0.3)
        title = f"{self._title}: loss {latest:.3f}"
        if self._score_name and scores:
            twin = axes.twinx()
            percents = [100 * score for score in scores.values()]
            twin.plot(list(scores), percents, ".-", color=_SCORE_COLOUR, clip_on=False)
            twin.set_ylim(0, 100)
            twin.set_ylabel(f"{self._score_name} (%)", color=_SCORE_COLOUR)
            title += f", {self._score_name} {percents[-1]:.1f} % (best {max(percents):.1f} %)"
        axes.set_title(title, parse_math=False)
        png = BytesIO()
        figure.savefig(png, format="png")
        return png.getvalue()
