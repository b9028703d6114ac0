"""Running a model over photos, videos and live sources, with tracking and counting."""

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby, islice
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from dusknet.api.detections import (
    Classification,
    Classifications,
    Detections,
    ImageFile,
    LineCounts,
    Origin,
    Result,
)
from dusknet.api.inputs import (
    Classes,
    Encoded,
    ImageLike,
    copy_if_borrowed,
    find_class_ids,
    open_image,
)
from dusknet.errors import DusknetError
from dusknet.formats.boxes import Boxes
from dusknet.formats.images import Pixels
from dusknet.formats.sources import Source, find_sources
from dusknet.formats.video import VideoReader
from dusknet.inference.classifier import take_top_k
from dusknet.inference.counting import LineCounter
from dusknet.inference.stream import Predictor, read_images, stream_images
from dusknet.log import log

if TYPE_CHECKING:
    from dusknet.api.model import Model
    from dusknet.inference.tracking import Tracker

Sources = ImageLike | int | Iterable[ImageLike | int]
_Tracking = tuple["Tracker", LineCounter | None]
_PHOTOS_A_SECOND = 30  # For tracking, photos count as the frames of a video at this rate.
_DETECTOR_OPTIONS = "nms", "agnostic_nms", "letter_box", "tile", "track", "line"


@dataclass(frozen=True)
class StreamOptions:
    """See `Model.stream`."""

    thresh: float | None = None
    nms: float | None = None
    classes: Classes | None = None
    agnostic_nms: bool = False
    letter_box: bool = False
    tile: bool | int = False
    track: bool = False
    line: Sequence[float] | None = None
    top: int = 5
    step: int = 1

    def __post_init__(self) -> None:
        for name, value in ("top", self.top), ("step", self.step):
            if value < 1:
                raise DusknetError(f"{name} must be at least 1, not {value}")

    @property
    def tracks(self) -> bool:
        return self.track or self.line is not None


class Frame(NamedTuple):
    """A photo, or one frame of a video."""

    pixels: Pixels
    number: int
    source: Source | None = None
    """This is None for an image that was given in memory."""
    time: float | None = None
    video: VideoReader | None = None

    @property
    def folder(self) -> str | None:
        return self.source and self.source.name.rpartition(os.sep)[0]


class Stream:
    """One run of a model over some sources. It passes over those that cannot be read."""

    def __init__(self, model: "Model", options: StreamOptions) -> None:
        make_task = _Detection if model.engine.net.heads else _Classification
        self._task, self._step = make_task(model, options), options.step
        self._overlap = model.device.type == "cuda"
        self.skipped: list[str] = []
        """The names of the sources that could not be read, or not to their end."""
        self._photos, self._is_alone = 0, False

    def read_results(self, given: Sources) -> Generator[Result, None, None]:
        """Yield the results. Those of photo files keep no pixels."""
        for _, result in self._run(_group_sources(given), keep_pixels=False):
            yield result

    def read_frames(self, sources: list[Source]) -> Generator[tuple[Frame, Result], None, None]:
        """Yield each photo or frame with its result. The caller may draw on the frame's pixels."""
        return self._run([sources], keep_pixels=True)

    def _run(
        self, lists: Iterable[Sequence[Source | ImageLike]], keep_pixels: bool
    ) -> Generator[tuple[Frame, Result], None, None]:
        task, any_read = self._task, False
        self._is_alone = isinstance(lists, list) and len(lists[0]) == 1
        for frames, live in self._open_all(lists):
            images = ((frame, frame.pixels) for frame in frames)
            outputs = stream_images(
                task.predictor, images, task.options, live=live, overlap=self._overlap
            )
            with closing(frames), closing(outputs):
                for frame, output in outputs:
                    any_read = True
                    yield frame, task.make_result(frame, _make_origin(frame, keep_pixels), output)
        if self.skipped and not any_read:
            raise DusknetError(f"none of the {len(self.skipped)} sources could be read")

    def _open_all(
        self, lists: Iterable[Sequence[Source | ImageLike]]
    ) -> Iterator[tuple[Generator[Frame, None, None], bool]]:
        """Yield the frames of each run of sources that can share batches, and if they are live."""
        for items in lists:
            for is_remote, group in groupby(items, _is_remote):
                sources: list[Any] = list(group)
                if not is_remote:
                    is_one_photo = len(sources) == 1 and _get_kind(sources[0]) != "video"
                    yield self._read_local(sources), is_one_photo
                    continue
                for source in sources:
                    if video := self._open_video(source):
                        yield self._read_video(source, video), video.live

    def _read_local(self, items: list[Any]) -> Generator[Frame, None, None]:
        for kind, group in groupby(items, _get_kind):
            if kind == "photo":
                yield from self._read_photos(list(group))
                continue
            for item in group:
                if kind == "memory":
                    self._photos += 1
                    yield Frame(copy_if_borrowed(item, open_image(item)), self._photos)
                elif kind == "error":
                    self._skip(item, item.error)
                elif video := self._open_video(item):
                    yield from self._read_video(item, video)

    def _read_photos(self, sources: list[Source]) -> Iterator[Frame]:
        paths = [source.name for source in sources]
        with closing(read_images(paths, self._task.predictor.batch_size)) as images:
            for source, pixels in zip(sources, images, strict=True):
                self._photos += 1
                if isinstance(pixels, DusknetError):
                    self._skip(source, pixels)
                else:
                    yield Frame(pixels, self._photos, source)

    def _open_video(self, source: Source) -> VideoReader | None:
        try:
            return VideoReader(source.location)
        except DusknetError as error:
            self._skip(source, error)
            return None

    def _read_video(self, source: Source, video: VideoReader) -> Generator[Frame, None, None]:
        frame = None
        try:
            with video:
                for frame in islice(video, 0, None, self._step):
                    yield Frame(frame.pixels, frame.number, source, frame.time, video)
        except DusknetError as error:
            self._is_alone &= frame is None  # The frames so far are worth keeping.
            self._skip(source, error)

    def _skip(self, source: Source, error: DusknetError) -> None:
        if self._is_alone:
            raise error
        log.warning(f"{error}; skipped")
        self.skipped.append(source.name)


class _Detection:
    """Turns a detector's boxes into `Detections`, with a new tracker for each video or folder."""

    def __init__(self, model: "Model", given: StreamOptions) -> None:
        self.predictor: Predictor[Any, Any] = model.make_predictor(given.tile)
        self.options: Any = model.make_options(
            given.thresh, given.nms, given.classes, given.agnostic_nms, given.letter_box
        )
        self._names, self._line, self._thresh = model.names, given.line, self.options.thresh
        self._tracks = given.tracks
        self._by_folder: dict[str | None, _Tracking] = {}
        self._by_video: dict[VideoReader, _Tracking] = {}  # This holds only the current video.
        if self._tracks:
            tracker, _ = self._start_tracking(_PHOTOS_A_SECOND)
            self.options = replace(self.options, thresh=tracker.low_thresh)

    def make_result(self, frame: Frame, origin: Origin, boxes: Boxes) -> Result:
        if not self._tracks:
            return Detections(origin, boxes, self._names)
        tracker, counter = self._find_tracking(frame)
        boxes, track_ids = tracker.update(boxes, frame.number)
        counts = None
        if counter:
            counter.update(boxes, track_ids)
            counts = LineCounts(counter.line, {k: v.copy() for k, v in counter.counts.items()})
        return Detections(origin, boxes, self._names, track_ids, counts)

    def _find_tracking(self, frame: Frame) -> _Tracking:
        """A folder keeps its tracker, because videos and subfolders may come between its photos."""
        if frame.video:
            if frame.video not in self._by_video:
                self._by_video = {frame.video: self._start_tracking(frame.video.fps)}
            return self._by_video[frame.video]
        if frame.folder not in self._by_folder:
            self._by_folder[frame.folder] = self._start_tracking(_PHOTOS_A_SECOND)
        return self._by_folder[frame.folder]

    def _start_tracking(self, fps: float) -> _Tracking:
        from dusknet.inference.tracking import Tracker  # SciPy is slow to import.

        return Tracker(fps, self._thresh), None if self._line is None else LineCounter(self._line)


class _Classification:
    """Turns a classifier's probabilities into `Classifications`."""

    def __init__(self, model: "Model", given: StreamOptions) -> None:
        self.predictor: Predictor[Any, Any] = model.classifier
        self.options: Any = model.classifier.default_views
        for name in _DETECTOR_OPTIONS:
            if (value := getattr(given, name)) is not None and value is not False:
                raise DusknetError(f"{name} needs a detector, and this model is a classifier")
        self._names, self._top, self._thresh = model.names, given.top, given.thresh
        chosen = None if given.classes is None else find_class_ids(given.classes, model.names)
        self._class_ids = None if chosen is None else sorted(chosen)

    def make_result(self, _: Frame, origin: Origin, probabilities: Tensor) -> Result:
        if (ids := self._class_ids) is None:
            best = take_top_k(probabilities, self._top)
        else:
            best = [(ids[i], p) for i, p in take_top_k(probabilities[ids], self._top)]
        likely = ((i, p) for i, p in best if self._thresh is None or p > self._thresh)
        return Classifications(origin, [Classification(self._names[i], i, p) for i, p in likely])


def _group_sources(given: Sources) -> Iterable[list[Source | ImageLike]]:
    """Return lists of sources to read ahead in. An iterator is never advanced early."""
    is_one_image = isinstance(given, np.ndarray) and given.ndim < 4
    is_one = isinstance(given, str | PathLike | Encoded) or hasattr(given, "read")
    if is_one or is_one_image or not isinstance(given, Iterable):
        return [_expand([given])]
    return (_expand([item]) for item in given) if isinstance(given, Iterator) else [_expand(given)]


def _expand(items: Iterable[Any]) -> list[Source | ImageLike]:
    expanded: list[Source | ImageLike] = []
    for is_named, group in groupby(items, lambda x: isinstance(x, str | PathLike | int)):
        alike = list(group)
        expanded += find_sources(alike) if is_named else alike
    return expanded


def _get_kind(item: Source | ImageLike) -> str:
    if not isinstance(item, Source):
        return "memory"
    return "error" if item.error else "video" if item.is_video else "photo"


def _is_remote(item: Source | ImageLike) -> bool:
    """Whether a source is a camera or a URL, and so may be live."""
    return isinstance(item, Source) and item.is_video and not item.is_file


def _make_origin(frame: Frame, keep_pixels: bool) -> Origin:
    pixels, number, source, time, video = frame
    file = None if keep_pixels or video or not source else ImageFile.find(source.name)
    size = pixels.shape[1], pixels.shape[0]
    return Origin(file or pixels, size, source and source.name, number, time)
