"""`detector map`, `valid` and `recall`."""

from typing import Unpack

from dusknet.cli.project import ModelFlags, open_project
from dusknet.console.lines import format_map, format_recall
from dusknet.metrics.average_precision import MapOptions
from dusknet.metrics.coco import CocoAccumulator
from dusknet.metrics.confusion import Confusion
from dusknet.tasks.detector.finding import DetectOptions
from dusknet.tasks.detector.scoring import ValidationSet, write_submission

_CURVES, _CONFUSION = "precision_recall.png", "confusion.png"


def mean_average_precision(
    data: str,
    cfg: str,
    weights: str | None = None,
    *,
    thresh: float = MapOptions.thresh,
    iou_thresh: float = MapOptions.iou_thresh,
    points: int = MapOptions.points,
    coco: bool = False,
    plots: bool = False,
    **model: Unpack[ModelFlags],
) -> None:
    project = open_project(data, cfg, weights, **model)
    validation = ValidationSet(project.data, project.names)
    options = MapOptions(thresh, iou_thresh, points)
    names = project.names
    by_coco = CocoAccumulator(len(names)) if coco else None
    confusion = Confusion(len(names), options) if plots else None
    listeners = (each.add for each in (by_coco, confusion) if each)
    report = validation.mean_average_precision(project.detector, options, *listeners)
    print(*format_map(report), sep="\n")
    if by_coco:
        print(f"\n{by_coco.summary()}")
    if confusion:
        from dusknet.drawing.plots import plot_confusion, plot_precision_recall

        plot_precision_recall(_CURVES, report.curves, names, report.average_precisions)
        plot_confusion(_CONFUSION, confusion.counts, names)
        print(f"\nWrote {_CURVES} and {_CONFUSION}")


def valid(
    data: str,
    cfg: str,
    weights: str | None = None,
    *,
    out: str | None = None,
    letter_box: bool = False,
    **model: Unpack[ModelFlags],
) -> None:
    project = open_project(data, cfg, weights, **model)
    search = DetectOptions(project.dialect.valid_thresh, project.dialect.valid_nms, letter_box)
    first, *others = write_submission(project.detector, project.data, project.names, search, out)
    print(f"Wrote {first}" + (f" and {len(others)} more" if others else ""))


def recall(data: str, cfg: str, weights: str | None = None, **model: Unpack[ModelFlags]) -> None:
    project = open_project(data, cfg, weights, **model)
    for so_far in ValidationSet(project.data, project.names).accumulate_recall(project.detector):
        print(format_recall(so_far))
