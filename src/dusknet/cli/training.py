"""`detector train`."""

from pathlib import Path
from typing import Any

from dusknet.console.watchers import choose_watcher
from dusknet.metrics.average_precision import MapOptions
from dusknet.notices import log
from dusknet.tasks.detector.training import TrainOptions, train_detector


def train(data: str, cfg: str, weights: str | None = None, **flags: Any) -> None:
    if weights in ("0", "1") and not Path(weights).exists():  # old guides write `-clear 1`
        log.warning(f"spare words are ignored: {weights}")
        weights = None
    scoring = {key: flags.pop(key) for key in ("thresh", "iou_thresh", "points") if key in flags}
    options = TrainOptions(map_options=MapOptions(**scoring), **flags)
    train_detector(data, cfg, weights, options, choose_watcher())
