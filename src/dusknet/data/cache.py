"""A data set's decoded images: kept while they fit a budget, decoded anew once they don't."""

from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Event, Lock
from typing import NamedTuple

import cv2
import numpy as np
import psutil

from dusknet.data.datasets import NO_BOXES, LabelledImages
from dusknet.data.prefetch import DaemonPool, batched, count_cores
from dusknet.errors import DusknetError
from dusknet.formats.images import Pixels, convert_channels, read_image
from dusknet.formats.labels import Truth
from dusknet.log import WarningCounter

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
_CHUNK = 8  # images to a task: each task is more turns at the GIL
_PATIENCE_SECONDS = 120
DETAIL = 2  # sources keep this many times the network's resolution, for crops that zoom in


class Source(NamedTuple):
    number: int
    pixels: Pixels
    mean_colour: tuple[float, ...]
    truth: Truth
    is_blank: bool = False
    """It only holds the place of an image that is unreadable, or is another process's."""


def choose_cache_bytes() -> int:
    """Half of the memory that is free, or that a container allows."""
    memory = psutil.virtual_memory().available
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(limit).read_text()))
    return memory // 2


class ImageCache:
    """Nothing is ever evicted: under random sampling, no policy beats keeping the first."""

    def __init__(self, data: LabelledImages, shape: tuple[int, int, int], cache_bytes: int) -> None:
        """`shape` is the channels, height and width of the largest input to be trained on."""
        self._data, self._shape = data, shape
        self._room = cache_bytes
        self._kept: dict[int, Source] = {}
        self._lock = Lock()
        self._tally = WarningCounter(of_this_process=True)
        self._unreadable: set[int] = set()
        self._decoders = DaemonPool(count_cores() + 1, "dusknet-decoder")
        self._closed = Event()
        self._grey = np.full((1, 1, shape[0]), 128, np.uint8)

    def fetch(self, indices: list[int]) -> list[Source]:
        missing = list({index for index in indices if index not in self._kept})
        decoded: dict[int, Source] = {}

        def load(chunk: list[int]) -> None:
            for index in chunk:
                decoded[index] = self._kept.get(index) or self._load(index)

        try:
            for job in [self._decoders.submit(load, each) for each in batched(missing, _CHUNK)]:
                job.result(_PATIENCE_SECONDS)
        except TimeoutError:
            stuck = next(index for index in missing if index not in decoded)
            cause = f"is still not decoded after {_PATIENCE_SECONDS} s; is its disk answering?"
            raise DusknetError(cause, self._data.images[stuck]) from None
        return [decoded.get(index) or self._kept[index] for index in indices]

    def everything(self) -> list[Source]:
        """In order, once all are kept; until then, none."""
        count = len(self._data)
        return [self._kept[index] for index in range(count)] if len(self._kept) == count else []

    def blank(self, index: int) -> Source:
        return Source(index, self._grey, (128.0,) * 3, NO_BOXES, is_blank=True)

    def preload(self) -> Future[None]:
        """Fill the cache on the spare decoder, which the first step's long set-up leaves time for.

        Later, decoding small images would keep the GIL from the thread that feeds the GPU.
        """

        def fill() -> None:
            for index in range(len(self._data)):
                if self._closed.is_set() or not self._room:
                    return
                if index not in self._kept and self._load(index).pixels.nbytes > self._room:
                    return

        return self._decoders.submit(fill)

    def close(self) -> None:
        self._closed.set()
        self._decoders.shutdown()
        self._tally.summarize()

    def _load(self, index: int) -> Source:
        path = self._data.images[index]
        try:
            pixels = convert_channels(self._shrink(read_image(path)), self._shape[0])
        except DusknetError as error:
            source = self._stand_in(index, error)
            if getattr(error.__cause__, "errno", None):  # the disk may answer another time
                return source
        except Exception as error:  # a decoder's own failure, of which each library has its kinds
            source = self._stand_in(index, DusknetError(f"cannot be decoded: {error!r}", path))
        else:
            source = Source(index, pixels, _mean_colour(pixels), self._data.labels[index])
        with self._lock:
            if source.pixels.nbytes <= self._room and index not in self._kept:
                self._room -= source.pixels.nbytes
                self._kept[index] = source
        return source

    def _shrink(self, pixels: Pixels) -> Pixels:
        (_, height, width), (rows, columns, _) = self._shape, pixels.shape
        scale = DETAIL * max(height / rows, width / columns)
        if scale >= 1:
            return pixels
        return np.asarray(cv2.resize(pixels, (round(columns * scale), round(rows * scale))))

    def _stand_in(self, index: int, error: DusknetError) -> Source:
        """One bad file must not end a long run. Most of them being bad must."""
        with self._lock:
            if index not in self._unreadable:
                self._unreadable.add(index)
                self._tally.warn("unreadable images", f"{error}; other images take its place")
            if 2 * len(self._unreadable) > len(self._data):
                raise DusknetError(f"{error}, and neither can most other training images be read")
        return self.blank(index)


def _mean_colour(pixels: Pixels) -> tuple[float, ...]:
    """From a sample so small that NumPy keeps the GIL, instead of queueing for it again."""
    sample = pixels[:: len(pixels) // 12 + 1, :: pixels.shape[1] // 12 + 1]
    return tuple(np.resize(sample.mean((0, 1)), 3))
