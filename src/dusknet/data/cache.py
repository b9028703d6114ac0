"""A cache of decoded training images. Images that do not fit are decoded at every use."""

from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Event, Lock
from typing import NamedTuple

import numpy as np
import psutil
import torch
import torch.nn.functional as F

from dusknet.data.datasets import NO_BOXES, LabelledImages
from dusknet.data.prefetch import DaemonPool, batched, count_cores
from dusknet.errors import DusknetError
from dusknet.formats.images import Pixels, convert_channels, read_image
from dusknet.formats.labels import Truth
from dusknet.log import WarningCounter

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
_JOB_SIZE = 8  # Images per decoding job. Fewer, larger jobs contend less for the GIL.
_TIMEOUT_SECONDS = 120
# Large images are shrunk to this multiple of the input size, leaving detail for crops that zoom in.
# `zoom` alone enlarges an image by less than this. With `stretch`, a few images are upsampled.
OVERSAMPLING = 2


class Source(NamedTuple):
    """A decoded training image. `number` is its index in the data set."""

    number: int
    pixels: Pixels
    mean_colour: tuple[float, ...]
    truth: Truth
    is_blank: bool = False
    """Whether this is a placeholder for an image that is unreadable or that another rank loads."""


def choose_cache_bytes() -> int:
    """Return half of the free memory, or half of the container's limit if that is less."""
    memory = psutil.virtual_memory().available
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(limit).read_text()))
    return memory // 2


class ImageCache:
    """Caches images until it is full. They are sampled at random, so eviction would not help."""

    def __init__(
        self,
        data: LabelledImages,
        shape: tuple[int, int, int],
        cache_bytes: int,
        letter_box: bool = False,
    ) -> None:
        """`shape` is the (channels, height, width) of the largest training input.

        With `letter_box`, an image keeps the detail needed to fit inside that input, which is less
        than it needs to cover the input.
        """
        self._data, self._shape, self._letter_box = data, shape, letter_box
        self._free_bytes = cache_bytes
        self._cached: dict[int, Source] = {}
        self._lock = Lock()
        self._warnings = WarningCounter(all_ranks=True)
        self._unreadable: set[int] = set()
        self._decoders = DaemonPool(count_cores() + 1, "dusknet-decoder")
        self._closed = Event()
        self._grey = np.full((1, 1, shape[0]), 128, np.uint8)

    def fetch(self, indices: list[int]) -> list[Source]:
        missing = list({index for index in indices if index not in self._cached})
        decoded: dict[int, Source] = {}

        def load(chunk: list[int]) -> None:
            for index in chunk:
                decoded[index] = self._cached.get(index) or self._load(index)

        try:
            for job in [self._decoders.submit(load, each) for each in batched(missing, _JOB_SIZE)]:
                job.result(_TIMEOUT_SECONDS)
        except TimeoutError:
            stuck = next(index for index in missing if index not in decoded)
            cause = f"is still not decoded after {_TIMEOUT_SECONDS} s; is its disk answering?"
            raise DusknetError(cause, self._data.images[stuck]) from None
        return [decoded.get(index) or self._cached[index] for index in indices]

    def get_all(self) -> list[Source]:
        """Return every image in order, or an empty list if some image is not cached."""
        count = len(self._data)
        return [self._cached[index] for index in range(count)] if len(self._cached) == count else []

    def make_blank(self, index: int) -> Source:
        return Source(index, self._grey, (128.0,) * 3, NO_BOXES, is_blank=True)

    def preload(self) -> Future[None]:
        """Fill the cache on one decoder thread, while the first training step is being set up.

        Decoding small images during training would take the GIL from the thread that feeds the GPU.
        """

        def fill() -> None:
            for index in range(len(self._data)):
                if self._closed.is_set() or not self._free_bytes:
                    return
                if index not in self._cached and self._load(index).pixels.nbytes > self._free_bytes:
                    return

        return self._decoders.submit(fill)

    def close(self) -> None:
        self._closed.set()
        self._decoders.shutdown()
        self._warnings.summarize()

    def _load(self, index: int) -> Source:
        path = self._data.images[index]
        try:
            pixels = convert_channels(self._shrink(read_image(path)), self._shape[0])
        except DusknetError as error:
            source = self._record_unreadable(index, error)
            # An I/O error may be transient, so do not cache the blank placeholder.
            if getattr(error.__cause__, "errno", None):
                return source
        except Exception as error:  # Each decoding library raises exception types of its own.
            failure = DusknetError(f"cannot be decoded: {error!r}", path)
            source = self._record_unreadable(index, failure)
        else:
            source = Source(index, pixels, _estimate_mean_colour(pixels), self._data.labels[index])
        with self._lock:
            if source.pixels.nbytes <= self._free_bytes and index not in self._cached:
                self._free_bytes -= source.pixels.nbytes
                self._cached[index] = source
        return source

    def _shrink(self, pixels: Pixels) -> Pixels:
        (_, height, width), (rows, columns, _) = self._shape, pixels.shape
        scale = OVERSAMPLING * (min if self._letter_box else max)(height / rows, width / columns)
        if scale >= 1:
            return pixels
        size = max(1, round(rows * scale)), max(1, round(columns * scale))
        # PyTorch resizes channels-last bytes eight times as fast as Pillow, which antialiases.
        image = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
        shrunk = F.interpolate(image, size, mode="bilinear")
        return shrunk[0].permute(1, 2, 0).contiguous().numpy()

    def _record_unreadable(self, index: int, error: DusknetError) -> Source:
        """Warn, and return a blank placeholder. Raise once most images have proved unreadable."""
        with self._lock:
            if index not in self._unreadable:
                self._unreadable.add(index)
                self._warnings.warn("unreadable images", f"{error}; other images replace it")
            if 2 * len(self._unreadable) > len(self._data):
                raise DusknetError(f"{error}, and neither can most other training images be read")
        return self.make_blank(index)


def _estimate_mean_colour(pixels: Pixels) -> tuple[float, ...]:
    """Return the mean of a sparse grid of pixels. A larger array would make NumPy drop the GIL."""
    sample = pixels[:: len(pixels) // 12 + 1, :: pixels.shape[1] // 12 + 1]
    return tuple(np.resize(sample.mean((0, 1)), 3))
