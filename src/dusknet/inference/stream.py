"""Reading a list of images for inference."""

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import torch
from PIL import Image

from dusknet.data.prefetch import map_ahead
from dusknet.errors import DusknetError
from dusknet.formats.images import Pixels, parse_image_size, read_image
from dusknet.log import WarningCounter
from dusknet.model.settings import Settings

_CPU_PIXELS, _GPU_PIXELS, _MOST_IMAGES = 4 * 416**2, 32 * 416**2, 64
_BATCH_BYTES, _READ_AHEAD_BYTES = 128 << 20, 256 << 20  # of decoded pixels
_HEADER_BYTES, _TRAILER_BYTES = 256 << 10, 16

Key = TypeVar("Key")


def choose_batch_size(settings: Settings, device: torch.device) -> int:
    budget = _CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS
    return min(_MOST_IMAGES, max(1, budget // (settings.width * settings.height)))


def batch_images(
    images: Iterable[tuple[Key, Pixels]], size: int
) -> Iterator[list[tuple[Key, Pixels]]]:
    """Batches of `size` images, or of fewer where those would take too much memory.

    A batch that is cut short has a power of two of images, since each size is compiled separately.
    """
    batch: list[tuple[Key, Pixels]] = []
    held = 0
    for image in images:
        batch.append(image)
        held += image[1].nbytes
        while len(batch) == size or held > _BATCH_BYTES:
            count = size if len(batch) == size else 1 << (len(batch).bit_length() - 1)
            yield batch[:count]
            del batch[:count]
            held = sum(pixels.nbytes for _, pixels in batch)
    if batch:
        yield batch


def read_batches(paths: Sequence[Path], batch: int) -> Iterator[dict[int, Pixels]]:
    """The images by their index, decoded ahead. An unreadable file is warned of."""
    with closing(_read_images(paths, 2 * batch)) as images:
        yield from map(dict, batch_images(images, batch))


def _read_images(
    paths: Sequence[Path], most_ahead: int
) -> Generator[tuple[int, Pixels], None, None]:
    def cost(path: Path) -> int:
        return max(_decoded_bytes(path), _READ_AHEAD_BYTES // most_ahead)

    results, any_readable = map_ahead(_try_reading, paths, _READ_AHEAD_BYTES, cost), False
    with WarningCounter(of_this_process=True) as tally, closing(results):
        for index, result in enumerate(results):
            if isinstance(result, DusknetError):
                tally.warn("unreadable images", f"{result}; skipped")
            else:
                any_readable = True
                yield index, result
    if paths and not any_readable:
        raise DusknetError(f"none of the {len(paths)} images can be read")


def _decoded_bytes(path: Path) -> int:
    """From the header alone. It is 0 for a bad file, which reading it will report."""
    try:
        with path.open("rb", buffering=0) as file:
            header = file.read(_HEADER_BYTES)
            file.seek(-_TRAILER_BYTES, os.SEEK_END)
            width, height = parse_image_size(header, file.read()) or Image.open(file).size
    except Exception:  # each of Pillow's formats raises its own kinds
        return 0
    return 3 * width * height


def _try_reading(path: Path) -> Pixels | DusknetError:
    try:
        return read_image(path)
    except DusknetError as error:
        return error
