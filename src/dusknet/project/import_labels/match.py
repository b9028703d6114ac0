"""Finding the image that an annotation, or a line of a list, refers to."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from string import digits
from typing import TypeVar
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from dusknet.errors import DusknetError, add_location
from dusknet.formats.annotations.base import Annotation
from dusknet.formats.labels import find_label_path
from dusknet.formats.lists import SPLIT_WORD, is_image_name, parse_split_name
from dusknet.formats.reading import REPLACEMENT, replace_undecoded
from dusknet.log import WarningCounter

_IMAGE_FOLDER = re.compile(r"(?i)(jpeg)?(image|img|photo|picture)s?")
_OUTPUT_FOLDER = re.compile(
    r"(?i)(?<![a-z])(out|output|result|vis|annotated|drawn|overlay|mask|small|resized)s?(?![a-z])"
)
_NO_CORNERS = np.empty((0, 4))
_Item = TypeVar("_Item")
_Key = TypeVar("_Key")


@dataclass(slots=True, eq=False)
class Match:
    """An annotation and its image. The later steps of the import fill in the other fields."""

    annotation: Annotation
    image: Path
    is_doubtful: bool = False
    """Whether the annotation may belong to another image. Any other annotation comes first."""
    corners: NDArray[np.float64] = field(default_factory=lambda: _NO_CORNERS)
    """Each box's left, top, right and bottom, in fractions of the upright image."""
    pixel: float = 0.001
    """The size of a pixel in those fractions."""
    names: list[str | None] = field(default_factory=list)
    """The class of each box, or None if its number has no name."""
    is_numbered: bool = False
    """Whether the annotation's class numbers can be used as they are."""
    is_reinterpreted: bool = False
    """Whether the boxes were read in another unit, layout or size than the file states."""
    is_usable: bool = True


def group_by(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


class ImageIndex:
    """A set of images that can be filtered by any property of their paths, such as the stem.

    The images are grouped once for each property, so a lookup stays fast if many share a name.
    """

    def __init__(self, images: list[Path]) -> None:
        self.images = images
        self._groups: dict[Hashable, dict[object, ImageIndex]] = {}

    def find(self, written: str, source: Path) -> list[list[Path]]:
        """Return groups of images that `source` may mean by `written`, best first.

        The images in a group are tied. `written` may have no suffix, or another machine's folders.
        """
        *folders, name = written.replace("\\", "/").split("/")
        groups = [self._select(_fold_stem, _fold(name))]
        if is_image_name(name):
            # dog.png means dog.png, or failing that dog.png.jpg, or failing that dog.jpg.
            by_stem = self._select(_fold_stem, _fold(name.rpartition(".")[0]))
            is_exact = by_stem and any(_fold(each.name) == _fold(name) for each in by_stem.images)
            groups.insert(0 if is_exact else 1, by_stem)
        return [group._narrow([*folders, name], source) for group in groups if group]

    def _narrow(self, written: list[str], source: Path) -> list[Path]:
        """Among images with one stem, keep those whose paths best match `written` and `source`.

        The tests run from the strongest to the weakest. One that no image passes is skipped.
        """
        if len(self.images) == 1:
            return self.images
        if source.suffix == ".txt" and (own := self._select(find_label_path, source)):
            return own.images
        group = self._select(_get_stem, written[-1]) or self
        # Compare the written path from its end, and then the label file's path from its start.
        from_the_end = [(-1 - n, part) for n, part in enumerate(reversed(written))]
        if not is_image_name(written[-1]):
            del from_the_end[0]
        for parts in from_the_end, list(enumerate(source.parts[:-1])):
            for position, part in parts:
                if not (alike := group._select(_get_part, part, position)):
                    break
                group = alike
        group = group._select(_get_parent, source.parent) or group
        # A folder of labels often mirrors the folders of the images, or names one of them.
        for depth, part in enumerate(reversed(source.parts[:-1]), 2):
            group = group._select(_get_part, part, -depth) or group
        group = group._select(_get_part, source.stem, -2) or group
        split = parse_split_name(source.stem, *source.parent.parts[::-1])
        group = group._select(_get_split, split) or group
        group = group._select(_is_in_output_folder, False) or group
        return (group._select(_is_in_image_folder, True) or group).images

    def _select(self, key: Callable[..., object], value: object, *args: int) -> "ImageIndex | None":
        """Return the images for which `key(image, *args)` is `value`, or None if there are none."""
        if (key, args) not in self._groups:
            groups = group_by(self.images, lambda image: key(image, *args))
            self._groups[key, args] = {each: ImageIndex(group) for each, group in groups.items()}
        return self._groups[key, args].get(value)


def match_images(
    annotations: list[Annotation], index: ImageIndex, warnings: WarningCounter
) -> list[Match]:
    """Pair the annotations with their images. One whose image is missing is skipped."""
    choices = []
    for annotation in annotations:
        source, (first, *others) = annotation.source, annotation.image_names
        groups, is_doubtful = index.find(first, source), False
        if annotation.format.is_sidecar and groups and len(groups[0]) > 1:
            # The name inside the file may be stale, but it can tell dog.png from dog.jpg.
            groups[0] = [each for each in groups[0] if each.name in others] or groups[0]
        for name in others:
            if not groups:
                groups, is_doubtful = index.find(name, source), annotation.format.is_sidecar
        if groups:
            choices.append((annotation, groups, is_doubtful))
        elif annotation.boxes:
            if not annotation.format.is_sidecar and REPLACEMENT in replace_undecoded(first):
                cause = f"the name {replace_undecoded(first)!r} is not UTF-8 text"
                raise DusknetError(f"{cause}; save the file as UTF-8", source)
            cause = f"no image matches {first or 'an empty name'}, so its boxes are skipped"
            warnings.warn("annotations without an image", add_location(cause, source))

    matches, taken = [], set()
    # Match unambiguous annotations first, since dog.png.xml could label dog.png.jpg or dog.png.
    for annotation, groups, is_doubtful in sorted(choices, key=lambda choice: len(choice[1])):
        free = (group for group in groups if (group[0], annotation.format) not in taken)
        image, *tied = next(free, groups[0])
        if other := next((each for each in tied if not filecmp.cmp(image, each, False)), None):
            cause = f"could label {image} or {other}; rename or remove one of them"
            raise DusknetError(cause, annotation.source)
        taken.add((image, annotation.format))
        matches += [Match(annotation, each, is_doubtful) for each in (image, *tied)]
    _doubt_distant_matches(matches)
    return matches


def are_splits_different(first: Path, second: Path) -> bool:
    """Whether the folders of two paths name different splits."""
    if first.parent == second.parent:
        return False
    # Folders further up, such as yolo_training, only tell where the set was kept.
    near = ([n for n in path.parts[-3:-1] if _is_split_folder(n)] for path in (first, second))
    one, other = (parse_split_name(*names[::-1]) for names in near)
    return bool(one and other and one != other)


def _doubt_distant_matches(matches: list[Match]) -> None:
    """Doubt a match if the image is in another split than the label file.

    Also doubt one in another folder, if the other label files there lie beside their images.
    """
    pairs = [(match, match.annotation.source) for match in matches]
    among_images = {source.parent for match, source in pairs if source.parent == match.image.parent}
    for match, source in pairs:
        if source.parent != match.image.parent:
            is_distant = source.parent in among_images or are_splits_different(source, match.image)
            match.is_doubtful |= is_distant


def _fold(name: str) -> str:
    """Ignore what Windows and macOS ignore in a file name: its case and the form of its accents."""
    return normalize("NFC", name).casefold()


def _fold_stem(image: Path) -> str:
    return _fold(image.stem)


def _get_stem(image: Path) -> str:
    return image.stem


def _get_parent(image: Path) -> Path:
    return image.parent


def _get_part(image: Path, position: int) -> str | None:
    parts = image.parts
    return parts[position] if -len(parts) <= position < len(parts) else None


def _get_split(path: Path) -> str | None:
    return parse_split_name(*path.parts[-2::-1])


def _is_split_folder(name: str) -> bool:
    return bool(SPLIT_WORD.fullmatch(name.lower().rstrip(digits)))


def _is_in_output_folder(image: Path) -> bool:
    return bool(_OUTPUT_FOLDER.search(image.parent.name))


def _is_in_image_folder(image: Path) -> bool:
    return bool(_IMAGE_FOLDER.fullmatch(image.parent.name))
