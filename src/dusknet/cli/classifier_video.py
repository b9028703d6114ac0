"""A classifier on a video: `classifier demo` and `threat`."""

from contextlib import closing
from functools import partial
from typing import Unpack

from dusknet.cli.classifying import open_classifier
from dusknet.cli.project import ModelFlags
from dusknet.drawing.captions import draw_caption
from dusknet.errors import DusknetError
from dusknet.formats.video import VideoReader, VideoWriter
from dusknet.training.interrupts import DeferredSignals

_THREATS = 0.0, 0.6, 1.0  # of the three classes
_SMOOTHING = 0.2


def _watch(
    gauged: bool,
    data: str,
    cfg: str,
    weights: str | None = None,
    video: str | None = None,
    *,
    t: int | None = None,
    c: int = 0,
    out_filename: str | None = None,
    **model: Unpack[ModelFlags],
) -> None:
    project = open_classifier(data, cfg, weights, t, model)
    names, classifier, threat = project.names(), project.classifier, 0.0
    if gauged and classifier.classes != len(_THREATS):
        raise DusknetError(f"has {classifier.classes} classes, but the gauge needs three", cfg)
    with (
        DeferredSignals() as interrupts,
        closing(VideoReader(video or c)) as frames,
        VideoWriter(out_filename or "", frames.frames_a_second) as writer,
    ):
        for number, frame in frames.read_numbered():
            (probabilities,) = classifier.probabilities([frame], classifier.usual_views)
            lines = project.lines(probabilities, names)
            if gauged:
                now = float(probabilities @ probabilities.new_tensor(_THREATS))
                threat += _SMOOTHING * (now - threat)
                lines.append(f"threat: {threat:f}")
            print(f"Frame {number}:", *lines, sep="\n", flush=True)
            if out_filename:
                writer.write(draw_caption(frame, lines, threat if gauged else None))
            if interrupts.heard:
                interrupts.obey(quietly=False)


demo, threat = partial(_watch, False), partial(_watch, True)
