"""chart.png: the loss and the score as training goes."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic

from dusknet.errors import DusknetError
from dusknet.formats.files import write_atomically
from dusknet.formats.state import RunState
from dusknet.log import warn_once
from dusknet.model.network import Network
from dusknet.viz import plots

_EVERY_ITERATIONS = 100
_AT_MOST_EVERY_SECONDS = 30


class Chart:
    """Until the end, another process draws it: that holds the GIL for a hundred GPU iterations."""

    def __init__(self, net: Network, score_name: str | None, folder: Path) -> None:
        self._folder = folder
        self._settings, self._title, self._score_name = net.settings, net.base_name, score_name
        self._drawn = monotonic()
        self._waiter = ThreadPoolExecutor(1, "dusknet-chart")

    def update(self, iteration: int, run_state: RunState) -> None:
        rested = monotonic() - self._drawn > _AT_MOST_EVERY_SECONDS
        if iteration == self._settings.max_batches:
            self._waiter.submit(self._save_own, self._curves(run_state)).result()
        elif rested and iteration % _EVERY_ITERATIONS == 0:
            self._drawn = monotonic()
            self._waiter.submit(self._save_anothers, self._curves(run_state.copy()))

    def close(self) -> None:
        self._waiter.shutdown()

    def _curves(self, run_state: RunState) -> plots.ChartData:
        axes = self._settings.max_batches, self._settings.max_chart_loss
        return plots.ChartData(
            self._title, *axes, run_state.losses, self._score_name, run_state.scores
        )

    def _save_own(self, curves: plots.ChartData) -> None:
        self._save(plots.draw_chart(curves))

    def _save_anothers(self, curves: plots.ChartData) -> None:
        command = sys.executable, "-P", "-m", plots.__name__
        drawn = subprocess.run(command, input=json.dumps(curves).encode(), capture_output=True)
        if drawn.returncode == 0:
            self._save(drawn.stdout)
        elif drawn.returncode > 0:  # and not a signal, which is meant for the run
            cause = drawn.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            warn_once(f"the chart cannot be drawn until the end: {cause}")

    def _save(self, png: bytes) -> None:
        try:
            for name in ("chart.png", f"chart_{self._title}.png"):
                with write_atomically(self._folder / name) as file:
                    file.write(png)
        except DusknetError as error:  # no reason to stop training
            warn_once(str(error))
