"""The loop over a video that `detector demo` and the classifier's video commands share."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from threading import TIMEOUT_MAX, Timer
from time import perf_counter

from dusknet.data.prefetch import BackgroundWorker
from dusknet.formats.video import VideoFrame, VideoReader, VideoWriter
from dusknet.inference.stream import Options, Predictor, Result, stream_frames
from dusknet.training.signals import DeferredSignals


class _StopReading(DeferredSignals):
    """Makes a signal end the video too, because a lost camera may never send another frame."""

    def __init__(self, reader: VideoReader) -> None:
        super().__init__()
        self._reader = reader

    def _handle(self, number: int, frame: object) -> None:
        self._reader.stop()
        super()._handle(number, frame)


def process_video(
    source: str | int,
    predictor: Predictor[Options, Result],
    options: Options,
    handle: Callable[[VideoFrame, Result], None],
    out_filename: str | None,
    *,
    overlap: bool = False,
    step: int = 1,
    time_limit: float = 0,
) -> float:
    """Pass each frame and its result to `handle`, which may draw on it, and then write the frame.

    `handle` runs on another thread, in order. Return the frames a second.
    """

    def finish(frame: VideoFrame, result: Result) -> None:
        handle(frame, result)
        if writer:
            writer.write(frame.pixels, frame.time, copy=False)

    with VideoReader(source) as reader, _StopReading(reader) as signals, ExitStack() as stack:
        writer = None
        if out_filename:
            fps = reader.fps / step if step > 1 else None
            writer = stack.enter_context(VideoWriter(out_filename, fps, source=reader))
        worker = stack.enter_context(BackgroundWorker(1 if reader.live else predictor.batch_size))
        results = stream_frames(predictor, reader, options, step, overlap)
        stack.enter_context(closing(results))
        if time_limit:
            timer = Timer(min(time_limit, TIMEOUT_MAX), reader.stop)
            stack.callback(timer.cancel)
            timer.start()
        start, frames = perf_counter(), 0
        for frame, result in results:
            worker.submit(finish, frame, result)
            frames += 1
            if signals.received:
                signals.exit(quietly=False)
            if 0 < time_limit < perf_counter() - start:
                break
    if signals.received:
        signals.exit(quietly=False)
    return frames / (perf_counter() - start)
