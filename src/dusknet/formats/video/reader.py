"""Reading a video on background threads: every frame of a file, or the newest of a live source."""

import os
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from queue import Empty, Full, Queue
from threading import Thread
from time import monotonic, sleep
from typing import TYPE_CHECKING, Self

from dusknet.errors import DusknetError, StrPath, add_location, describe_os_error
from dusknet.formats.images import Pixels
from dusknet.formats.overwrite import record_input
from dusknet.formats.video.sources import hide_password, is_url
from dusknet.log import log

if TYPE_CHECKING:
    from dusknet.formats.video.decoder import Decoder
    from dusknet.formats.video.pictures import Picture

_FRAMES_AHEAD, _CONVERTER_THREADS = 8, 4
_POLL_SECONDS, _CLOSE_SECONDS = 0.05, 1
_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS, _GIVE_UP_SECONDS = 0.25, 5, 300


@dataclass(frozen=True, eq=False)
class VideoFrame:
    number: int
    """Counts from 1. Damaged and dropped frames leave gaps."""
    time: float
    """Seconds from the start of the video."""
    pixels: Pixels
    """Upright RGB with square pixels. The array is the caller's to keep or draw on."""


class VideoReader:
    """Iterates once over the frames of a file, a URL or a camera.

    A camera, or a URL with no end, is `live`. It gives its newest frame and drops those that the
    caller was too slow for, and it reconnects when the connection is lost.
    """

    def __init__(self, source: StrPath | int) -> None:
        from dusknet.formats.video.decoder import Decoder

        if isinstance(source, int):
            self.name = f"camera {source}"
        else:
            source = os.fspath(source).removeprefix("file://")
            self.name = hide_password(source)
            if not is_url(source):
                _record_file(source)
        self.decoder = Decoder(source, self.name)
        self.live, self.fps = self.decoder.live, self.decoder.fps
        self.frame_count = self.decoder.frame_count
        """The number of frames that the header implies, or None if it does not say."""
        self.finished = False
        """Whether the caller has been given the last frame."""
        self._stopped = False
        self._thread = Thread(target=self._produce, name="dusknet-decoder", daemon=True)
        # The thread ends the queue with None, or with the exception that stopped it.
        self._queue: Queue[Future[VideoFrame] | Picture | Exception | None]
        self._queue = Queue(1 if self.live else _FRAMES_AHEAD)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Generator[VideoFrame, None, None]:
        from dusknet.formats.video.pictures import RgbConverter

        if self._stopped:
            return
        self._converter = RgbConverter()
        self._thread.start()
        with closing(self):
            while not self._stopped:
                try:
                    item = self._queue.get(timeout=_POLL_SECONDS)
                except Empty:
                    continue
                if item is None:
                    self.finished = True
                    return
                if isinstance(item, Exception):
                    raise item
                yield item.result() if isinstance(item, Future) else self._convert(item)

    def stop(self) -> None:
        """End the iteration, even while it waits for a frame. A signal handler may call this."""
        self._stopped = True

    def close(self) -> None:
        self.stop()
        if self._thread.ident is None:
            self.decoder.close()
        else:
            self._thread.join(_CLOSE_SECONDS)  # It may be waiting for the network.

    def _produce(self) -> None:
        try:
            if self.live:
                self._follow_live_source()
            else:
                self._read_file()
            self._put(None)
        except Exception as error:
            self._put(error)

    def _read_file(self) -> None:
        from dusknet.formats.video.pictures import read_pictures

        picture = None
        with closing(self.decoder), ThreadPoolExecutor(_CONVERTER_THREADS, "dusknet-rgb") as pool:
            for picture in read_pictures(self.decoder):
                self._put(pool.submit(self._convert, picture))
                if self._stopped:
                    return
        if picture is None:
            raise DusknetError("has no frame that can be decoded", self.name)
        for problem in self.decoder.list_problems():
            log.warning(add_location(problem, self.name))

    def _follow_live_source(self) -> None:
        """Keep the newest picture in the queue. Only those that the caller takes become RGB."""
        from dusknet.formats.video.pictures import read_pictures

        decoder: Decoder | None = self.decoder
        number, time, start = 0, 0.0, 0.0
        while decoder:
            numbers_before, time_before = number, None
            with closing(decoder):
                for picture in read_pictures(decoder):
                    start = start or monotonic()
                    now = monotonic() - start if number else 0.0
                    if time_before is None:
                        time_before = max(now, time + 1 / self.fps) if number else 0.0
                    number = numbers_before + picture.number
                    time = time_before + picture.time if decoder.has_timestamps else now
                    if decoder.is_playlist:  # A playlist delivers seconds of video at once.
                        sleep(max(0, min(time - now, 1)))
                    with suppress(Empty):
                        self._queue.get_nowait()
                    self._queue.put(picture._replace(number=number, time=time))
                    if self._stopped:
                        return
            if not number:
                raise DusknetError("has no frame that can be decoded", self.name)
            if number > numbers_before:
                lost_at = monotonic()
                cause = f"the connection was lost after frame {number}; reconnecting"
                log.warning(add_location(cause, self.name))
            decoder = self._reconnect(lost_at)

    def _reconnect(self, lost_at: float) -> "Decoder | None":
        """Open the source again, at growing intervals. Return None if the reader is stopped."""
        from dusknet.formats.video.decoder import Decoder

        while (waited := monotonic() - lost_at) < _GIVE_UP_SECONDS:
            sleep(min(max(waited / 2, _FIRST_RETRY_SECONDS), _MAX_RETRY_SECONDS))
            if self._stopped:
                return None
            with suppress(DusknetError):
                return Decoder(self.decoder.source, self.name)
        raise DusknetError(f"has sent no frame for {_GIVE_UP_SECONDS} seconds", self.name)

    def _convert(self, picture: "Picture") -> VideoFrame:
        try:
            return VideoFrame(picture.number, picture.time, self._converter.convert(picture))
        except OSError as error:
            cause = f"frame {picture.number} cannot be converted to RGB: {describe_os_error(error)}"
            raise DusknetError(cause, self.name) from error

    def _put(self, item: Future[VideoFrame] | Exception | None) -> None:
        while not self._stopped:
            with suppress(Full):
                return self._queue.put(item, timeout=_POLL_SECONDS)
        return None


def _record_file(path: str) -> None:
    try:
        record_input(path)
    except OSError as error:
        raise DusknetError(f"cannot be read: {describe_os_error(error)}", path) from error
