"""`detector demo`."""

import math
from contextlib import ExitStack, closing
from itertools import islice
from time import perf_counter
from typing import Unpack

import numpy as np

from dusknet.cli.project import ModelFlags, open_project
from dusknet.console.lines import format_detections
from dusknet.data.scanning import batch_images
from dusknet.data.workers import BackgroundWorker, read_ahead
from dusknet.drawing.boxes import draw_detections
from dusknet.formats.found import Boxes
from dusknet.formats.images import Pixels, write_image
from dusknet.formats.results import JsonFrames
from dusknet.formats.video import VideoReader, VideoWriter
from dusknet.layers.class_tree import TREE_THRESHOLD
from dusknet.tasks.detector.finding import DEFAULT_NMS, DetectOptions
from dusknet.training.interrupts import DeferredSignals


def demo(
    data: str,
    cfg: str,
    weights: str | None = None,
    video: str | None = None,
    *,
    thresh: float | None = None,
    hier: float = TREE_THRESHOLD,
    ext_output: bool = False,
    letter_box: bool = False,
    c: int = 0,
    s: int = 0,
    time_limit_sec: float = 0,
    out_filename: str | None = None,
    json_file_output: str | None = None,
    prefix: str | None = None,
    dontdraw_bbox: bool = False,
    **model: Unpack[ModelFlags],
) -> None:
    """One thread decodes, this one detects, and another draws and writes."""
    project = open_project(data, cfg, weights, hier, **model)
    thresh = project.dialect.detection_thresh if thresh is None else thresh
    search, names = DetectOptions(thresh, DEFAULT_NMS, letter_box), project.names

    def save(number: int, frame: Pixels, found: Boxes) -> None:
        picture = draw_detections(
            frame, found.take(np.arange(0)) if dontdraw_bbox else found, names
        )
        if out_filename:
            writer.write(np.asarray(picture))
        if prefix:
            write_image(f"{prefix}_{number:08}.jpg", picture)

    with DeferredSignals() as interrupts, ExitStack() as stack:
        reader = stack.enter_context(closing(VideoReader(video or c)))
        writer = stack.enter_context(
            VideoWriter(out_filename or "", reader.frames_a_second / (s + 1))
        )
        records = stack.enter_context(JsonFrames(json_file_output, names))
        behind = stack.enter_context(BackgroundWorker(project.detector.batch))
        numbered = islice(reader.read_numbered(), 0, None, s + 1)
        groups = batch_images(numbered, 1 if reader.live else project.detector.batch)
        start, done = perf_counter(), 0
        for group in stack.enter_context(closing(read_ahead(groups))):
            finds = project.detector.find([frame for _, frame in group], search)
            for (number, frame), found in zip(group, finds, strict=True):
                shown = found.shown(names)
                print(
                    f"\nFrame {number}\nObjects:",
                    *format_detections(shown, names, ext_output),
                    sep="\n",
                )
                records.add(number, shown)
                if out_filename or prefix:
                    behind.do(save, number, frame, shown)
            done += len(group)
            if interrupts.heard or perf_counter() - start > (time_limit_sec or math.inf):
                break
    if interrupts.heard:
        interrupts.obey(quietly=False)
    print(f"\nAVG_FPS:{done / (perf_counter() - start):.1f}")
