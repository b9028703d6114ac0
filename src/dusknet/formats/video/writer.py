"""Writing a video on background threads, to a temporary file that is renamed when complete."""

import math
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from PIL import Image

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.images import Pixels, from_pillow
from dusknet.formats.overwrite import check_replaceable
from dusknet.formats.video.reader import VideoReader
from dusknet.formats.writing import open_draft, publish, report_write_errors
from dusknet.log import log

if TYPE_CHECKING:
    from dusknet.formats.video.encoder import Encoder

_CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".avi": "avi"}
_DEFAULT_FPS = 25
_LONGEST_SIDE = 16384
_FRAMES_BEHIND, _CONVERTER_THREADS = 8, 4


class VideoWriter:
    """Writes H.264 to a temporary file (the draft), and renames that to `path` when closed.

    The suffix of `path` chooses the container. If an error cuts the video short and `path` exists,
    the frames so far go to NAME.partial.EXTENSION instead.
    """

    def __init__(
        self, path: StrPath, fps: float | None = None, *, source: VideoReader | None = None
    ) -> None:
        """The video gets the sound of `source`, and its frame rate unless `fps` is given."""
        self._path, self._source = Path(path), source
        if self._path.is_dir():
            raise DusknetError("cannot be written: it is a folder", path)
        check_replaceable(path)
        if self._path.suffix.lower() not in _CONTAINERS:
            raise DusknetError(f"cannot be written as a video; use {', '.join(_CONTAINERS)}", path)
        if fps is not None and not 0 < fps < math.inf:
            raise DusknetError(f"fps must be a positive number, not {fps}")
        self._container = _CONTAINERS[self._path.suffix.lower()]
        self._fps = fps or (source.fps if source else _DEFAULT_FPS)
        self._step = 1 / self._fps
        if self._container == "avi" and source and not fps:
            # AVI can only time frames on a fixed grid, which must be fine enough for all of them.
            self._fps = source.decoder.peak_fps
        self._next_time, self._closed = 0.0, False
        self._encoder: Encoder | None = None
        self._cleanup = ExitStack()
        self._converters = ThreadPoolExecutor(_CONVERTER_THREADS, "dusknet-yuv")
        self._encoding = ThreadPoolExecutor(1, "dusknet-encoder")
        self._pending: deque[Future[None]] = deque()

    def write(
        self, image: Pixels | Image.Image, time: float | None = None, *, copy: bool = True
    ) -> None:
        """Add an RGB frame, to be shown at `time` in seconds or else one frame after the last.

        The first frame sets the video's size, and frames of other sizes are letterboxed. Without
        `copy`, which saves time, the caller must not change the array afterwards.
        """
        pixels = from_pillow(image) if isinstance(image, Image.Image) else np.asarray(image)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            found = f"{pixels.dtype} of shape {pixels.shape}"
            raise DusknetError(f"a frame must be uint8 of shape (height, width, 3), not {found}")
        if self._closed:
            raise DusknetError("is closed, and takes no more frames", self._path)
        time = self._next_time if time is None else time
        if not 0 <= time < math.inf:
            raise DusknetError(f"a frame's time must be 0 seconds or more, not {time}")
        self._next_time = time + self._step
        with report_write_errors(self._path):
            encoder = self._encoder = self._encoder or self._open(pixels)
            if len(self._pending) == _FRAMES_BEHIND:
                self._pending[0].result()  # If it failed, it stays, so the draft is not published.
                self._pending.popleft()
        pixels = pixels.copy() if copy else np.ascontiguousarray(pixels)
        converted = self._converters.submit(encoder.convert, pixels)
        job = self._encoding.submit(lambda: encoder.encode(converted.result(), time))
        self._pending.append(job)

    def close(self) -> None:
        """Complete the video, as the end of a `with` block does."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _trace: object) -> None:
        if self._closed:
            return
        self._closed = True
        with report_write_errors(self._path), self._cleanup:
            self._encoding.shutdown()
            self._converters.shutdown()
            if self._encoder is None:
                return
            for job in self._pending:
                job.result()
            is_whole = error is None and self._source is not None and self._source.finished
            self._encoder.finish(all_sound=is_whole)
            with self._draft.open("r+b") as file:
                os.fsync(file.fileno())
            path = self._path
            if isinstance(error, Exception) and path.exists():
                path = path.with_suffix(f".partial{path.suffix}")
                log.warning(f"{self._path} is left as it was; the frames so far are in {path}")
            publish(self._draft, path)

    def _open(self, first: Pixels) -> "Encoder":
        from dusknet.formats.video.encoder import Encoder

        size = first.shape[1], first.shape[0]
        if max(size) > _LONGEST_SIDE:
            cause = f"cannot be written: H.264 frames are at most {_LONGEST_SIDE} pixels a side"
            raise DusknetError(cause, self._path)
        self._draft = self._cleanup.enter_context(open_draft(self._path))
        encoder = Encoder(self._draft, self._container, size, self._fps, self._source)
        self._cleanup.callback(encoder.abandon)
        return encoder
