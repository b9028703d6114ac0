"""What a folder's layout tells: which files are data, which images are background, and classes."""

import filecmp
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dusknet.data.datasets import ClassFinder
from dusknet.errors import DusknetError, add_location
from dusknet.formats.images import has_signature
from dusknet.formats.lists import is_image_name, list_files, parse_split_name
from dusknet.log import WarningCounter, log
from dusknet.project import manifest
from dusknet.project.manifest import Manifest
from dusknet.project.run_folder import find_run_folder

_PREDICTIONS = r"pred(s|ict|icted|ictions?)?"
# This pattern is searched for in a folder's path below the data set's own.
_DERIVED_FOLDER = re.compile(
    rf"(?i)(^|/)(([^/]*[_ -])?{_PREDICTIONS}\d*([_ -][^/]*)?"
    r"|_?(thumbs|thumbnails?|previews?|visuali[sz]ations?|wandb)"
    r"|Segmentation(Class|Object)\w*|runs/(detect|segment|classify|pose|obb|train|val))(?=/|$)"
)
_DERIVED_IMAGE = re.compile(
    rf"(?i)(?<![a-z])({_PREDICTIONS}|thumb(nail)?|preview|annotated|chart|results?)(?![a-z])"
    r"|^(check_|(train|val)_batch\d|confusion|labels(_correlogram)?$)|_curve$"
)
_OTHER_COCO_TASKS = "person_keypoints_", "captions_", "panoptic_", "stuff_"
_SEPARATOR = re.compile(r"[\s._@(-]+")
_PARENTS_SEARCHED = 3
_COPIES_COMPARED = 4  # Uncompressed images all have one size, and comparing them all takes long.


@dataclass(frozen=True)
class FolderContents:
    folder: Path
    images: list[Path]
    files: list[Path]
    """The user's other files."""
    manifests: list[Manifest]
    """Those of the projects that `new` has made in the folder, or below or above it."""


def scan_folder(folder: Path) -> FolderContents:
    """List a folder, without thumbnails, predictions and dusknet's own outputs."""
    found = list_files(folder)
    manifests = _read_manifests(folder, found)
    own = {path for each in manifests for path in each.paths}
    own |= {converted.path for each in manifests for converted in each.labels.values()}
    for run in filter(None, map(find_run_folder, found)):
        own.update(run.list_files() if run.path == folder else [run.path])

    @cache
    def is_own(path: Path) -> bool:
        return path != folder and (path in own or is_own(path.parent))

    kept = [path for path in found if path not in own and not is_own(path.parent)]
    kept = _drop_derived_folders(folder, kept)
    images = _drop_own_pictures([path for path in kept if is_image_name(path.name)])
    if not images:
        raise DusknetError("holds no images", folder)
    files = [path for path in kept if not is_image_name(path.name)]
    if any(path.name.startswith("instances_") for path in files):
        files = [path for path in files if not path.name.startswith(_OTHER_COCO_TASKS)]
    return FolderContents(folder, images, files, manifests)


def find_backgrounds(
    unlabelled: list[Path], labelled: Mapping[Path, bool], listed: Collection[Path]
) -> list[Path]:
    """Return the images without a label file that show no object, and tell of the others.

    `labelled` tells for each labelled image whether its source would list a background image too.
    Those in `listed` are named by the user's own lists.
    """
    counts = Counter(image.parent for image in labelled)
    complete = {image.parent for image, lists_backgrounds in labelled.items() if lists_backgrounds}
    nearby = [each for each in unlabelled if each.parent in counts and each.parent not in complete]
    originals = set(nearby) - _find_copies(nearby, labelled)
    others = Counter(image.parent for image in originals)
    # Where most images have no labels, the labelling is probably unfinished.
    backgrounds = {each for each in originals if others[each.parent] <= counts[each.parent]}
    backgrounds.update(each for each in unlabelled if each in listed)
    left_out = [image for image in unlabelled if image not in backgrounds]
    with WarningCounter() as warnings:
        for image in sorted(backgrounds):
            cause = "has no labels, so it counts as background"
            warnings.warn("images without labels", add_location(cause, image))
    if left_out:
        cause = f"Left out {len(left_out)} images that have no labels, such as {left_out[0]}"
        log.info(f"{cause}. An empty label file makes an image a background")
    return [image for image in unlabelled if image in backgrounds]


def list_class_images(contents: FolderContents) -> list[Path]:
    """List a classifier's images, without the charts and predictions beside its folders."""
    return [
        image
        for image in contents.images
        if image.parent != contents.folder or not _DERIVED_IMAGE.search(image.stem)
    ]


def find_folder_classes(
    folder: Path, images: list[Path], earlier: Sequence[str], default_names: Sequence[str]
) -> list[str]:
    """Return the names of the images' folders, after any `earlier` ones, or `default_names`."""
    parents = {image.parent for image in images} - {folder}
    # A folder called `train` is a class if it lies beside `bus`, and otherwise a split.
    homes = {each.parent for each in parents if not parse_split_name(each.name)}
    names = sorted({each.name for each in parents if each.parent in homes})
    if set(earlier) & set(names):
        names = list(dict.fromkeys([*earlier, *names]))
    if len(names) < 2:
        names = list(default_names)
    if len(names) < 2:
        raise DusknetError("needs a folder for each of two classes or more", folder)
    return names


def check_paths_name_classes(folder: Path, images: list[Path], names: list[str]) -> None:
    finder = ClassFinder(names)
    if all(finder.find(image.relative_to(folder).as_posix())[0] is None for image in images):
        raise DusknetError("has no image whose path names one class", folder)


def _read_manifests(folder: Path, files: list[Path]) -> list[Manifest]:
    """Look above the folder too, since photos/valid may hold files that `new photos` wrote."""
    above = Path(os.path.abspath(folder)).parents[:_PARENTS_SEARCHED]  # noqa: PTH100
    paths = [path for path in files if path.name.endswith(manifest.SUFFIX)]
    paths += [path for parent in above for path in parent.glob(f"?*{manifest.SUFFIX}")]
    return [Manifest.read(path, folder) for path in paths if path.is_file()]


def _drop_derived_folders(folder: Path, files: list[Path]) -> list[Path]:
    """Leave out folders of predictions, previews and masks, unless they hold all the images."""
    parents = {path.parent for path in files}
    found = {each: _DERIVED_FOLDER.search(each.relative_to(folder).as_posix()) for each in parents}
    kept = [path for path in files if not found[path.parent]]
    if not any(is_image_name(path.name) for path in kept):
        return files
    for top in sorted({match.string[: match.end()] for match in found.values() if match}):
        log.info(add_location("is left out, since it holds no original photos", folder / top))
    return kept


def _drop_own_pictures(images: list[Path]) -> list[Path]:
    """Leave out saved predictions. Only a folder whose first image is one is searched for more."""
    firsts = {image.parent: image for image in reversed(images)}
    suspects = {parent for parent, image in firsts.items() if has_signature(image)}
    return [image for image in images if not (image.parent in suspects and has_signature(image))]


def _find_copies(unlabelled: list[Path], labelled: Collection[Path]) -> set[Path]:
    """Return the images that show a labelled one again, by their names or bytes, and charts."""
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
        if _is_derived(image.stem, stems)
        or image.with_suffix("") in namesakes
        or has_same_bytes(image)
        or has_signature(image)
    }


def _is_derived(stem: str, labelled_stems: Collection[str]) -> bool:
    """Whether a name is that of a chart, or of a copy such as dog_small or dog.png.jpg."""
    shorter = _list_shorter_stems(stem.casefold())
    return bool(_DERIVED_IMAGE.search(stem)) or any(each in labelled_stems for each in shorter)


def _list_shorter_stems(stem: str) -> Iterator[str]:
    """Yield what is left if words are cut off an end. dog_2 is another photo, not a copy."""
    for separator in _SEPARATOR.finditer(stem):
        start, end = stem[: separator.start()], stem[separator.end() :]
        if not end.isdecimal():
            yield from (start, end)
