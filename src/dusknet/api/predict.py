"""`Model.predict`, which runs a model over its sources and writes what it finds."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, TypeVar

from PIL import Image

from dusknet.api.detections import Classifications, Crossings, Detections, Result
from dusknet.api.progress import PredictProgress
from dusknet.api.stream import Frame, Stream, StreamOptions
from dusknet.data.prefetch import BackgroundWorker, count_cores
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.lists import is_image_name
from dusknet.formats.overwrite import DistinctPaths
from dusknet.formats.predictions import (
    CsvRecords,
    JsonRecords,
    LabelledSet,
    Record,
    RecordFile,
    keep_backup,
    write_picture,
)
from dusknet.formats.sources import Source, find_sources, is_free_for_output, mark_as_output
from dusknet.formats.video import VideoReader, VideoWriter, is_video
from dusknet.formats.writing import make_folder
from dusknet.log import log, replace_controls
from dusknet.training.signals import DeferredSignals

if TYPE_CHECKING:
    from dusknet.api.model import Model

Item = TypeVar("Item")
_MAX_PICTURE_THREADS = 8
_LABELS_WAITING = 4
_LONGEST_PAUSE_SECONDS = 1


@dataclass(frozen=True)
class Outputs:
    """See `Model.predict`."""

    out: StrPath | None = None
    json: StrPath | None = None
    csv: StrPath | None = None
    labels: StrPath | None = None
    show: tuple[str, int] | None = None

    def __post_init__(self) -> None:
        paths = [os.path.realpath(each) for each in self.list_paths()]
        if len(set(paths)) < len(paths):
            raise DusknetError("out, json, csv and labels must each name a path of their own")
        kind = Path(self.out or "").suffix.lower().removeprefix(".")
        if kind in ("json", "csv"):  # In Darknet, -out names the JSON file.
            cause = f"out is for pictures and videos; give this path to {kind} instead"
            raise DusknetError(cause, self.out)

    def list_paths(self) -> list[StrPath]:
        return [each for each in (self.out, self.json, self.csv, self.labels) if each]


@dataclass
class PredictReport:
    frames: int = 0
    """The number of photos and video frames."""
    skipped: list[str] = field(default_factory=list)
    """The sources that could not be read, or not to their end."""
    crossings: dict[str, Crossings] = field(default_factory=dict)
    """With a line, its crossings in each video or folder, by class and direction."""


def predict(
    model: "Model",
    given: StrPath | int | Iterable[StrPath | int],
    options: StreamOptions,
    outputs: Outputs,
    quiet: bool,
) -> PredictReport:
    stream = Stream(model, options)
    folders = [Path(each) for each in (outputs.out, outputs.labels) if each]
    sources = find_sources(_list_named(given), folders)
    report = PredictReport(skipped=stream.skipped)
    prints_lines = not (quiet or outputs.json or outputs.csv)
    with _StopBetweenFrames() as signals, ExitStack() as stack:
        if not quiet:  # A camera's run ends only by Ctrl-C, and its counts are wanted too.
            stack.callback(_print_crossings, report.crossings)
        writers = _Writers(stack, model, sources, options, outputs)
        progress = stack.enter_context(PredictProgress(sources, quiet))
        frames = stack.enter_context(closing(stream.read_frames(sources)))
        for frame, result in signals.iterate(frames):
            writers.add(frame, result)
            report.frames += 1
            if isinstance(result, Detections) and result.crossings is not None:
                name = frame.video.name if frame.video else frame.folder or "."
                report.crossings[name] = result.crossings
            if prints_lines and not frame.video:
                print(replace_controls(f"{result.source}: {_summarize(result)}"))
            progress.advance(frame)
    if signals.received:
        signals.exit(quietly=False)
    if not quiet:
        progress.print_summary(outputs.list_paths())
    return report


def _list_named(given: StrPath | int | Iterable[StrPath | int]) -> list[StrPath | int]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    named: list[Any] = [*given] if is_many else [given]  # type: ignore[misc]
    if not all(isinstance(each, str | os.PathLike | int) for each in named):
        raise DusknetError("predict takes paths, URLs and cameras; stream takes images in memory")
    return named


class _StopBetweenFrames(DeferredSignals):
    """Lets a signal interrupt the wait for a frame, but never the writing of one."""

    _is_waiting = False

    def iterate(self, items: Iterator[Item]) -> Iterator[Item]:
        while True:
            try:
                self._is_waiting = True
                if self.received:
                    self.exit(quietly=False)
                item = next(items, None)
            finally:
                self._is_waiting = False
            if item is None:
                return
            yield item

    def _handle(self, number: int, frame: object) -> None:
        super()._handle(number, frame)
        if self._is_waiting and len(self.received) == 1:
            self.exit(quietly=False)


class _Writers:
    """Hands each result to the outputs that were asked for. `stack` completes them."""

    def __init__(
        self,
        stack: ExitStack,
        model: "Model",
        sources: list[Source],
        options: StreamOptions,
        outputs: Outputs,
    ) -> None:
        has_boxes, has_tracks = bool(model.engine.net.heads), options.tracks
        self._pictures = self._labels = self._view = None
        if outputs.out:
            self._pictures = stack.enter_context(_Pictures(outputs.out, sources, options.step))
        if outputs.labels:
            labelled = LabelledSet(Path(outputs.labels), model.names, has_boxes)
            self._labels = stack.enter_context(_Labels(labelled))
        self._files: list[RecordFile] = []
        if outputs.json:
            self._files.append(stack.enter_context(JsonRecords(outputs.json)))
        if outputs.csv:
            self._files.append(stack.enter_context(CsvRecords(outputs.csv, has_boxes, has_tracks)))
        if outputs.show:
            self._view = stack.enter_context(_View(*outputs.show, paced=not outputs.list_paths()))

    def add(self, frame: Frame, result: Result) -> None:
        record = result.to_dict() if self._files or self._view else {}
        for file in self._files:
            file.add(record)
        if self._labels:
            self._labels.add(frame, result)
        if self._pictures or self._view:
            result.draw_on(frame.pixels)
        if self._pictures:
            self._pictures.add(frame)
        if self._view:
            self._view.add(frame, record)


class _Pictures(ExitStack):
    """Writes an annotated copy of each photo and video to a folder, or of one source to a file."""

    def __init__(self, out: StrPath, sources: list[Source], step: int) -> None:
        super().__init__()
        self._out, self._step, self._paths = Path(out), step, DistinctPaths()
        self._is_file = not self._out.is_dir() and (is_image_name(self._out.name) or is_video(out))
        self._check_paths(sources)
        self._is_ours = not self._is_file and is_free_for_output(self._out)
        self._folders: set[Path] = set()
        self._video: VideoReader | None = None
        self._video_file = self.enter_context(ExitStack())
        threads = min(count_cores(), _MAX_PICTURE_THREADS)
        self._worker = self.enter_context(BackgroundWorker(2 * threads, threads))

    def add(self, frame: Frame) -> None:
        assert frame.source
        if frame.video is None:
            path = self._choose_path(frame.source, ".jpg")
            self._worker.submit(lambda: write_picture(path, Image.fromarray(frame.pixels)))
            return
        if frame.video is not self._video:
            self._video_file.close()
            self._video, path = frame.video, self._choose_path(frame.source, ".mp4")
            if path.is_file() and not (self._is_ours or self._is_file):
                keep_backup(path)
            fps = frame.video.fps / self._step if self._step > 1 else None
            writer = VideoWriter(path, fps, source=frame.video)
            self._writer = self._video_file.enter_context(writer)
        self._writer.write(frame.pixels, frame.time, copy=False)

    def _choose_path(self, source: Source, suffix: str) -> Path:
        name = source.relative or _name_recording(source)
        name = name if name.endswith(suffix) else name + suffix
        path = self._out if self._is_file else self._paths.take(self._out / name)
        if path.parent not in self._folders:
            make_folder(path.parent)
            if self._is_ours and not self._folders:
                mark_as_output(self._out)
            self._folders.add(path.parent)
        return path

    def _check_paths(self, sources: list[Source]) -> None:
        """Refuse a path where the results could replace the sources, or be read as sources."""
        files = [each for each in sources if each.is_file]
        if self._is_file:
            if len(sources) > 1:
                raise DusknetError(
                    "holds one source's result; for several, name a folder", self._out
                )
            if sources and not sources[0].error and sources[0].is_video != is_video(self._out):
                kind = "a video, such as .mp4" if sources[0].is_video else "a picture, such as .jpg"
                raise DusknetError(f"must be a folder, or {kind}", self._out)
            if any(os.path.realpath(each.name) == os.path.realpath(self._out) for each in files):
                cause = "is an input too, and would be lost; name another output"
                raise DusknetError(cause, self._out)
            return
        read = {*map(os.path.realpath, {os.path.dirname(each.name) for each in files})}  # noqa: PTH120
        for inner in {os.path.dirname(each.relative) for each in files}:  # noqa: PTH120
            if os.path.realpath(self._out / inner) in read:
                cause = "holds some of the sources; name another folder for the pictures"
                raise DusknetError(cause, self._out / inner)


class _Labels(ExitStack):
    """Adds each photo and frame to a `LabelledSet`, on another thread."""

    def __init__(self, labelled: LabelledSet) -> None:
        super().__init__()
        self._set, self._stem = labelled, ""
        self._video: VideoReader | None = None
        self.callback(self._report_kept)
        self._worker = self.enter_context(BackgroundWorker(_LABELS_WAITING))

    def add(self, frame: Frame, result: Result) -> None:
        assert frame.source
        if frame.video is None or frame.video is not self._video:
            name = frame.source.relative or _name_recording(frame.source)
            self._video, self._stem = frame.video, self._set.choose_stem(name)
        if (label := result.to_label()) is None:
            return
        if frame.video:  # Copy the pixels, because the boxes may be drawn on them next.
            stem = f"{self._stem}_{frame.number:08}"
            self._worker.submit(self._set.add, stem, frame.pixels.copy(), label)
        else:
            self._worker.submit(self._set.add, self._stem, Path(frame.source.name), label)

    def _report_kept(self) -> None:
        if self._set.kept:
            log.info(
                f"{self._set.kept} of the images were labelled already, and are left as they are"
            )


class _View(ExitStack):
    """Serves the frames to browsers. If `paced`, a video file plays at its own speed."""

    def __init__(self, host: str, port: int, paced: bool) -> None:
        from dusknet.viz.live import LiveView

        super().__init__()
        self._view, self._paced = self.enter_context(LiveView(host, port)), paced
        self._video: VideoReader | None = None
        print(f"Watch at {self._view.url}", file=sys.stderr, flush=True)

    def add(self, frame: Frame, record: Record) -> None:
        if self._paced and frame.video and not frame.video.live and frame.time is not None:
            if frame.video is not self._video:
                self._video, self._start = frame.video, monotonic() - frame.time
            sleep(min(max(0, self._start + frame.time - monotonic()), _LONGEST_PAUSE_SECONDS))
        self._view.publish(frame.pixels, record)


def _name_recording(source: Source) -> str:
    """Name a camera's or stream's output by the time, because no later run can make it again."""
    kind = f"camera{source.location}" if isinstance(source.location, int) else "stream"
    return f"{kind}_{datetime.now():%Y%m%d_%H%M%S}"


def _summarize(result: Result) -> str:
    if isinstance(result, Classifications):
        return "".join(f"{best.name} {best.confidence:.0%}" for best in result[:1]) or "nothing"
    assert isinstance(result, Detections)
    counts = Counter(each.name for each in result).most_common()
    return ", ".join(f"{count} {name}" for name, count in counts) or "nothing"


def _print_crossings(crossings: dict[str, Crossings]) -> None:
    for source, by_class in crossings.items():
        for name, counts in by_class.items():
            totals = ", ".join(f"{count} {direction}" for direction, count in counts.items())
            print(replace_controls(f"{source}: {name}: {totals}"))
        if not by_class:
            print(replace_controls(f"{source}: nothing crossed the line"))
