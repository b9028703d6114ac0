"""Reading a list of images for inference."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from dusknet.data.workers import in_groups, map_ahead
from dusknet.errors import DusknetError
from dusknet.formats.images import Pixels, read_image
from dusknet.notices import Tally
from dusknet.settings import Settings

_CPU_PIXELS, _GPU_PIXELS, _MOST_IMAGES = 4 * 416**2, 32 * 416**2, 64


def batch_size(settings: Settings, device: torch.device) -> int:
    budget = _CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS
    return min(_MOST_IMAGES, max(1, budget // (settings.width * settings.height)))


def readable_batches(paths: Sequence[Path], batch: int) -> Iterator[dict[int, Pixels]]:
    """The images by their index, decoded ahead. An unreadable file is warned of."""
    tally = Tally(of_this_process=True)
    with tally, closing(map_ahead(_try_reading, paths, 2 * batch)) as results:
        readable = 0
        for chunk in in_groups(enumerate(results), batch):
            images = {i: image for i, image in chunk if isinstance(image, np.ndarray)}
            for error in (error for i, error in chunk if i not in images):
                tally.warn("unreadable images", f"{error}; skipped")
            if images:
                yield images
                readable += len(images)
    if paths and not readable:
        raise DusknetError(f"none of the {len(paths)} images can be read")


def _try_reading(path: Path) -> Pixels | DusknetError:
    try:
        return read_image(path)
    except DusknetError as error:
        return error
