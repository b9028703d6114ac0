"""The callback that draws the loss and the validation score in chart.png."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic

from dusknet.errors import DusknetError
from dusknet.formats.state import RunState
from dusknet.formats.writing import write_atomically
from dusknet.log import warn_once
from dusknet.training.callbacks.base import Callback
from dusknet.training.history import IterationStats
from dusknet.training.job import TrainJob
from dusknet.training.trainer import Trainer
from dusknet.viz import plots

_INTERVAL = 100
_MIN_SECONDS_BETWEEN_CHARTS = 30


class Chart(Callback):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1, "dusknet-chart")

    def on_train_start(self, trainer: Trainer, job: TrainJob) -> None:
        self._net = trainer.net
        self._score_name = job.validation.name if job.validation else None
        self._drawn_at = monotonic()

    def on_iteration(self, stats: IterationStats) -> None:
        end = self._net.settings.max_batches
        is_due = stats.iteration % _INTERVAL == 0 and stats.iteration < end
        if is_due and monotonic() - self._drawn_at > _MIN_SECONDS_BETWEEN_CHARTS:
            self._drawn_at = monotonic()
            self._thread.submit(self._draw_in_subprocess, self._collect_data(stats.state.copy()))

    def on_train_end(self, state: RunState) -> None:
        self.close()  # Wait for any chart in progress, which could overwrite the final one.
        if state.finished:
            self._save(plots.draw_chart(self._collect_data(state)))

    def close(self) -> None:
        self._thread.shutdown()

    def _collect_data(self, state: RunState) -> plots.ChartData:
        title, settings = self._net.base_name, self._net.settings
        axes = settings.max_batches, settings.max_chart_loss
        return plots.ChartData(title, *axes, state.losses, self._score_name, state.scores)

    def _draw_in_subprocess(self, data: plots.ChartData) -> None:
        """Draw in a subprocess, as matplotlib would hold the GIL for as long as 100 steps take."""
        command = sys.executable, "-P", "-m", plots.__name__
        drawn = subprocess.run(command, input=json.dumps(data).encode(), capture_output=True)
        if drawn.returncode == 0:
            self._save(drawn.stdout)
        elif drawn.returncode > 0:  # A negative code means a signal, such as the user's Ctrl-C.
            cause = drawn.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            warn_once(f"the chart cannot be drawn until the end: {cause}")

    def _save(self, png: bytes) -> None:
        try:
            for name in ("chart.png", f"chart_{self._net.base_name}.png"):
                with write_atomically(self._folder / name) as file:
                    file.write(png)
        except DusknetError as error:  # A missing chart is no reason to stop training.
            warn_once(str(error))
