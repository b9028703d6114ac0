"""Finding and reading the images to calibrate on."""

from collections.abc import Collection, Generator
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.data_yaml import YAML_SUFFIXES, DataYaml
from dusknet.formats.datafile import DataFile
from dusknet.formats.images import Pixels
from dusknet.formats.lists import read_image_entries
from dusknet.formats.sources import find_photos
from dusknet.inference.stream import read_images
from dusknet.log import WarningCounter, log, silence_log
from dusknet.project.dataset import read_dataset, read_yaml_entries
from dusknet.project.import_labels.match import ImageIndex
from dusknet.project.layout import scan_folder
from dusknet.project.split import take_fingerprints
from dusknet.project.user_split import find_user_split

_MIN_IMAGES, _MAX_IMAGES = 10, 200
_MIN_CONTRAST = 2  # An image is blank if no colour has this standard deviation, out of 255.
_THUMBNAIL_SIDE = 128


def find_images(data: StrPath, held_out: Collection[str] = ()) -> list[Path]:
    """Return the images that `data` names, whether or not they have labels.

    Validation and test images are left out if there are others, so that they still give a fair
    score. `held_out` has the fingerprints of those that `train` chose for validation.
    """
    images = _list_images(data)
    if excluded := set(held_out):
        pairs = zip(images, take_fingerprints(images), strict=True)
        return [image for image, fingerprint in pairs if fingerprint not in excluded] or images
    return images


def read_usable_images(paths: list[Path], data: StrPath) -> Generator[Pixels, None, None]:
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
        count = f"{len(digests)}, besides {blank} blank" if blank else len(digests)
        cause = (
            f"has too few distinct images to calibrate on ({count}). Give at least "
            f"{_MIN_IMAGES}, and if possible {_MAX_IMAGES}, like those that the model will see"
        )
        raise DusknetError(cause, data)
    log.info(f"Calibrated on {len(digests)} images")


def _list_images(data: StrPath) -> list[Path]:
    path = Path(data)
    if path.is_dir():
        return _list_folder(path)
    if path.suffix.lower() == ".data":
        file = DataFile(path)
        entries = read_image_entries(file.find_file("train" if file.options.train else "valid"))
        return [entry.image for entry in entries]
    if path.suffix.lower() in YAML_SUFFIXES:
        document = DataYaml(path)
        split = "train" if document.find_split("train") else "val"
        return [entry.image for entry in read_yaml_entries(document, split)]
    return find_photos(data)


def _list_folder(folder: Path) -> list[Path]:
    contents = scan_folder(folder)
    with silence_log():  # Faults in the labels do not matter here.
        splits = find_user_split(contents, ImageIndex(contents.images), {}).splits
        excluded = {image for image, split in splits.items() if split in ("val", "test")}
        with suppress(DusknetError):  # Label files and a project's lists can define splits too.
            dataset = read_dataset(folder)
            excluded.update(dataset.valid, dataset.test)
    return [image for image in contents.images if image not in excluded] or contents.images
