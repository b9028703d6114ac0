"""Video files and cameras, frame by frame in RGB."""

import os
from collections.abc import Iterator
from pathlib import Path
from secrets import token_hex
from typing import Self, cast

import cv2

from dusknet.errors import DusknetError, located
from dusknet.formats.images import Pixels
from dusknet.notices import log

_USUAL_RATE = 25
_WHOLE = 0.95  # many containers only estimate their count of frames


class VideoReader:
    def __init__(self, source: str | int) -> None:
        """`source` is a file, or the number of a camera."""
        self._name = f"camera {source}" if isinstance(source, int) else source
        self.live = isinstance(source, int) or "://" in source
        if not (self.live or os.path.exists(source)):  # noqa: PTH110
            raise DusknetError("cannot be read: no such file or directory", self._name)
        self._capture = cv2.VideoCapture(source)
        if not self._capture.isOpened():
            raise DusknetError("cannot be opened as a video", self._name)
        self.frames_a_second = self._capture.get(cv2.CAP_PROP_FPS) or _USUAL_RATE

    def __iter__(self) -> Iterator[Pixels]:
        count, promised = 0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT))
        while (frame := self._capture.read())[0]:
            count += 1
            yield cast(Pixels, cv2.cvtColor(frame[1], cv2.COLOR_BGR2RGB))
        if not count:
            raise DusknetError("has no frame that can be decoded", self._name)
        if count < _WHOLE * promised:
            log.warning(located(f"ends after {count} of its {promised} frames", self._name))

    def close(self) -> None:
        self._capture.release()


class VideoWriter:
    """MPEG-4, in the container that the name asks for. It takes that name when it is closed."""

    def __init__(self, path: str, frames_a_second: float) -> None:
        self._path, self._rate = Path(path), frames_a_second
        self._draft = self._path.parent / f".{token_hex(8)}{self._path.suffix}"
        self._writer: cv2.VideoWriter | None = None

    def write(self, frame: Pixels) -> None:
        if self._writer is None:
            if self._path.is_dir():
                raise DusknetError("cannot be written: it is a folder", self._path)
            codec, size = cv2.VideoWriter.fourcc(*"mp4v"), frame.shape[1::-1]
            self._writer = cv2.VideoWriter(str(self._draft), codec, self._rate, size)
        if not self._writer.isOpened():
            cause = "cannot be written as a video; use an existing folder, and .avi or .mp4"
            raise DusknetError(cause, self._path)
        self._writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer is not None and self._writer.isOpened():
            self._writer.release()
            self._draft.replace(self._path)
