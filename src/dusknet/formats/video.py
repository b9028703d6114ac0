"""Reading video files and cameras, and writing video files, frame by frame in RGB."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Self, cast

import cv2

from dusknet.errors import DusknetError, add_location
from dusknet.formats.images import Pixels
from dusknet.formats.overwrite import check_replaceable, record_input
from dusknet.formats.writing import open_draft, publish, report_write_errors
from dusknet.log import log

_DEFAULT_FPS = 25
_MIN_FRAME_FRACTION = 0.95  # Many containers only estimate their frame count.
# OpenCV reports a damaged frame just like the end of the video, so stop only after this many failed
# reads in a row. A camera or URL gets fewer tries, because each one may wait for a timeout.
_FAILED_READS_AT_END, _FAILED_READS_AT_LIVE_END = 1000, 3


class VideoReader:
    def __init__(self, source: str | int) -> None:
        """Open `source`, which is a file, a URL or the number of a camera."""
        self._name = f"camera {source}" if isinstance(source, int) else source
        self.live = isinstance(source, int) or "://" in source
        if not self.live:
            if not os.path.exists(source):  # noqa: PTH110
                raise DusknetError("cannot be read: no such file or directory", self._name)
            record_input(source)
        self._capture = cv2.VideoCapture(source)
        if not self._capture.isOpened():
            raise DusknetError("cannot be opened as a video", self._name)
        self.fps = self._capture.get(cv2.CAP_PROP_FPS) or _DEFAULT_FPS

    def __iter__(self) -> Iterator[Pixels]:
        return (frame for _, frame in self.read_numbered())

    def read_numbered(self) -> Iterator[tuple[int, Pixels]]:
        """Yield each frame with its number, from 1. Damaged frames leave gaps in the numbers."""
        max_failures = _FAILED_READS_AT_LIVE_END if self.live else _FAILED_READS_AT_END
        expected = int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT))
        number = last_good = good = 0
        while number - last_good < max_failures:
            succeeded, frame = self._capture.read()
            number += 1
            if succeeded:
                last_good, good = number, good + 1
                yield number, cast(Pixels, cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
        if not good:
            raise DusknetError("has no frame that can be decoded", self._name)
        if good < last_good:
            cause = f"{last_good - good} of its frames are damaged, and were skipped"
            log.warning(add_location(cause, self._name))
        if last_good < _MIN_FRAME_FRACTION * expected:
            cause = f"ends after {last_good} of its {expected} frames"
            log.warning(add_location(cause, self._name))

    def close(self) -> None:
        self._capture.release()


class VideoWriter:
    """Writes MPEG-4 to a temporary file (the draft), and renames that to `path` on exit.

    The suffix of `path` chooses the container. If an error cuts the video short and `path` exists,
    the frames so far go to NAME.partial.EXTENSION instead.
    """

    def __init__(self, path: str, fps: float) -> None:
        check_replaceable(path)
        self._path, self._fps = Path(path), fps
        self._writer: cv2.VideoWriter | None = None
        self._frames, self._cleanup = 0, ExitStack()

    def write(self, frame: Pixels) -> None:
        self._writer = self._writer or self._open(frame.shape[1::-1])
        self._writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        self._frames += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _trace: object) -> None:
        with report_write_errors(self._path), self._cleanup:
            if self._writer is None:
                return
            self._writer.release()
            self._verify_draft()
            path = self._path
            if isinstance(error, Exception) and path.exists():
                path = path.with_suffix(f".partial{path.suffix}")
                log.warning(f"{self._path} is left as it was; the frames so far are in {path}")
            publish(self._draft, path)

    def _open(self, size: tuple[int, ...]) -> cv2.VideoWriter:
        if self._path.is_dir():
            raise DusknetError("cannot be written: it is a folder", self._path)
        with report_write_errors(self._path):
            self._draft = self._cleanup.enter_context(open_draft(self._path, self._path.suffix))
        codec = cv2.VideoWriter.fourcc(*"mp4v")
        writer = cv2.VideoWriter(str(self._draft), codec, self._fps, size)
        if not writer.isOpened():
            cause = "cannot be written as a video; use .avi or .mp4, on a disk with room"
            raise DusknetError(cause, self._path)
        return writer

    def _verify_draft(self) -> None:
        """Check that the whole video is on disk, since OpenCV does not report failed writes."""
        with self._draft.open("ab", buffering=0) as file:
            # Append a test byte. If that fails, the disk is full and the video is incomplete.
            size = file.tell()
            file.write(b"\0")
            file.truncate(size)
            os.fsync(file.fileno())
        undecoded = cv2.VideoCapture(str(self._draft), cv2.CAP_FFMPEG, [cv2.CAP_PROP_FORMAT, -1])
        stored = sum(iter(undecoded.grab, False))
        undecoded.release()
        if stored < self._frames:
            cause = f"cannot be written: only {stored} of {self._frames} frames reached the disk"
            raise DusknetError(cause, self._path)
