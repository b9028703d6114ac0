"""Telling a data set's photos from pictures made of them: thumbnails, predictions and charts."""

import filecmp
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from statistics import median

from dusknet.errors import add_location
from dusknet.formats.images import has_signature, inspect_image
from dusknet.formats.lists import is_image_name
from dusknet.log import log

_PREDICTIONS = r"pred(s|ict|icted|ictions?)?"
# This pattern is searched for in a folder's path below the data set's own.
_DERIVED_FOLDER = re.compile(
    rf"(?i)(^|/)(?P<name>(?P<predictions>([^/]*[_ -])?{_PREDICTIONS}\d*([_ -][^/]*)?)"
    r"|(?P<previews>_?(thumbs|thumbnails?|previews?))|_?(visuali[sz]ations?|wandb)"
    r"|Segmentation(Class|Object)\w*|runs/(detect|segment|classify|pose|obb|train|val))(?=/|$)"
)
_DERIVED_IMAGE = re.compile(
    rf"(?i)(?<![a-z])({_PREDICTIONS}|thumb(nail)?|preview|annotated|chart|results?)(?![a-z])"
    r"|^(check_|(train|val)_batch\d|confusion|labels(_correlogram)?$)|_curve$"
)
_SEPARATOR = re.compile(r"[\s._@(-]+")
_COPIES_COMPARED = 4  # Uncompressed images all have one size, and comparing them all takes long.
_IMAGES_MEASURED = 9
_THUMBNAIL_SCALE = 0.7


def drop_derived_folders(folder: Path, files: list[Path]) -> list[Path]:
    """Leave out folders of predictions, previews and masks, unless they hold all the images."""
    parents = {path.parent for path in files}
    found = {each: _DERIVED_FOLDER.search(each.relative_to(folder).as_posix()) for each in parents}
    photos = [path for path in files if not found[path.parent] and is_image_name(path.name)]
    if not photos:
        return files
    by_name = defaultdict(list)  # images/thumbs and labels/thumbs are judged together.
    for path in files:
        if match := found[path.parent]:
            by_name[match["name"]].append((path, match))
    dropped: set[Path] = set()
    for group in by_name.values():
        inside, match = [path for path, _ in group], group[0][1]
        if not _holds_originals(inside, match, photos):
            dropped.update(inside)
            cause = "is taken for predictions or previews, and left out; rename it to use it"
            log.info(add_location(cause, folder / match.string[: match.end()]))
    return [path for path in files if path not in dropped]


def has_derived_name(image: Path) -> bool:
    """Whether an image is named like a chart, a thumbnail or a saved prediction."""
    return bool(_DERIVED_IMAGE.search(image.stem))


def drop_own_pictures(images: list[Path]) -> list[Path]:
    """Leave out pictures that dusknet drew. To save time, a folder's first image must be one."""
    firsts = {image.parent: image for image in reversed(images)}
    suspects = {parent for parent, image in firsts.items() if has_signature(image)}
    return [image for image in images if not (image.parent in suspects and has_signature(image))]


def find_copies(unlabelled: list[Path], labelled: Collection[Path]) -> set[Path]:
    """Return the charts, and the images whose name or bytes show them to copy a labelled one."""
    if not unlabelled:
        return set()
    stems = {image.stem.casefold() for image in labelled}
    namesakes = {image.with_suffix("") for image in labelled}
    by_size = defaultdict(list)
    for image in filter(Path.exists, labelled):
        by_size[image.stat().st_size].append(image)

    def has_same_bytes(image: Path) -> bool:
        alike = by_size.get(image.stat().st_size, [])[:_COPIES_COMPARED] if image.exists() else []
        return any(filecmp.cmp(image, other, shallow=False) for other in alike)

    return {
        image
        for image in unlabelled
        if has_derived_name(image)
        or not stems.isdisjoint(_list_shorter_stems(image.stem.casefold()))
        or image.with_suffix("") in namesakes
        or has_same_bytes(image)
        or has_signature(image)
    }


def _holds_originals(files: list[Path], name: re.Match[str], photos: list[Path]) -> bool:
    """Whether a folder only has the name of a derived one, as a class called `thumbs` does."""
    images = [path for path in files if is_image_name(path.name)]
    if not (images and (name["predictions"] or name["previews"])):
        return False
    # Detectors save a .txt file with each prediction, so there it shows no labelling.
    suffixes = (".xml", ".json") if name["predictions"] else (".xml", ".json", ".txt")
    labelled = {path.stem for path in files if path.suffix.lower() in suffixes}
    is_labelled = 2 * sum(image.stem in labelled for image in images) > len(images)

    # A name that several folders beside this one use, such as 1.jpg, identifies no photo.
    beside = Counter(each.stem for each in photos if each.parent.parent == images[0].parent.parent)
    stems = {each.stem.casefold() for each in photos if beside[each.stem] < 2}
    are_copies = 2 * sum(_is_named_after(image, stems) for image in images) > len(images)
    if name["predictions"]:
        return is_labelled and not are_copies
    are_small = _measure_side(images) < _THUMBNAIL_SCALE * _measure_side(photos)
    return is_labelled or not (are_copies or are_small)


def _measure_side(images: list[Path]) -> float:
    return median(max(inspect_image(image).size) for image in images[:_IMAGES_MEASURED])


def _is_named_after(image: Path, stems: Collection[str]) -> bool:
    """Whether an image has one of `stems`, alone or extended as in dog_small or dog.png.jpg."""
    stem = image.stem.casefold()
    return stem in stems or any(each in stems for each in _list_shorter_stems(stem))


def _list_shorter_stems(stem: str) -> Iterator[str]:
    """Yield what is left if words are cut off an end. dog_2 is another photo, not a copy."""
    for separator in _SEPARATOR.finditer(stem):
        start, end = stem[: separator.start()], stem[separator.end() :]
        if not end.isdecimal():
            yield from (start, end)
