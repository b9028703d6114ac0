"""Finding and reading the images that `Model.quantize` calibrates on."""

import random
from collections.abc import Generator
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import torch
from torch import Tensor

from dusknet.data.resize import Resize, check_takes_images, get_size, to_input
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.data_yaml import YAML_SUFFIXES
from dusknet.formats.images import Pixels
from dusknet.formats.model_file import ModelFile
from dusknet.formats.sources import find_sources
from dusknet.inference.stream import read_images
from dusknet.log import WarningCounter, log, silence_log
from dusknet.model.network import Network
from dusknet.project.dataset import Task, read_dataset
from dusknet.project.quantize.convert import convert_to_int8
from dusknet.project.split import take_fingerprints

_MIN_IMAGES, _MAX_IMAGES = 10, 200
_MIN_CONTRAST = 2  # An image is blank if no colour has this standard deviation, out of 255.
_THUMBNAIL_SIDE = 128


def quantize(net: Network, contents: ModelFile, data: StrPath) -> ModelFile:
    check_takes_images(net)
    images = find_images(data, net, contents.names, contents.held_out)
    random.Random(0).shuffle(images)  # A set's first files are often all of one scene or class.
    with closing(_read_usable(images, data)) as usable:
        return convert_to_int8(net, contents, (prepare_input(each, net) for each in usable))


def find_images(data: StrPath, net: Network, names: list[str], held_out: list[str]) -> list[Path]:
    """Return the training images of a data set, or else all the photos that `data` names.

    Validation images are left out if there are others, so that they still give a fair score.
    """
    task: Task = "detector" if net.heads else "classifier"
    is_listed = Path(data).suffix.lower() in (".data", *YAML_SUFFIXES)
    for valid_only in (False, True) if is_listed else (False,):
        try:
            with silence_log():  # Faults in the labels do not matter here.
                dataset = read_dataset(data, task, names, valid_only=valid_only)
        except DusknetError:
            if valid_only:
                raise
        else:
            images = dataset.train or dataset.valid
            if left_out := set(held_out):
                pairs = zip(images, take_fingerprints(images), strict=True)
                images = [image for image, each in pairs if each not in left_out] or images
            return images
    sources = find_sources([data])
    if error := next((each.error for each in sources if each.error), None):
        raise error
    return [Path(each.name) for each in sources if not each.is_video]


def _read_usable(paths: list[Path], data: StrPath) -> Generator[Pixels, None, None]:
    """Yield up to `_MAX_IMAGES` images. Skip those that are unreadable, blank or repeated."""
    digests: set[bytes] = set()
    blank = 0
    with WarningCounter() as warnings, closing(read_images(paths, 1)) as results:
        for pixels in results:
            if isinstance(pixels, DusknetError):
                warnings.warn("unreadable images", f"{pixels}; skipped")
                continue
            step = max(1, min(pixels.shape[:2]) // _THUMBNAIL_SIDE)
            thumbnail = pixels[::step, ::step]
            if thumbnail.std((0, 1)).max() < _MIN_CONTRAST:
                blank += 1
            elif (digest := sha256(thumbnail.tobytes()).digest()) not in digests:
                digests.add(digest)
                yield pixels
            if len(digests) == _MAX_IMAGES:
                break
    if len(digests) < _MIN_IMAGES:
        others = f", and {blank} blank ones" if blank else ""
        cause = (
            f"has {len(digests)} different images to calibrate on{others}. Give at least "
            f"{_MIN_IMAGES}, and if possible {_MAX_IMAGES}, like those that the model will see"
        )
        raise DusknetError(cause, data)
    log.info(f"Calibrated on {len(digests)} images")


def prepare_input(image: Pixels, net: Network) -> Tensor:
    """Resize an image as `detect` or `classify` does by default."""
    settings = net.settings
    x = to_input(image, settings.channels, torch.device("cpu"))
    sizes = get_size(x), (settings.width, settings.height)
    letter_box = net.dialect.letter_box or (settings.letter_box and bool(net.heads))
    resize = (
        Resize.from_sizes(*sizes, letter_box) if letter_box or net.heads else Resize.cover(*sizes)
    )
    return resize.apply(x)
