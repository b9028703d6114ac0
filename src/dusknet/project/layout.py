"""Scanning a data set's folder for its files, its background images and its class folders."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dusknet.data.datasets import ClassFinder
from dusknet.errors import DusknetError, add_location
from dusknet.formats.lists import is_image_name, list_files, parse_split_name
from dusknet.log import WarningCounter, log
from dusknet.project import derived, manifest
from dusknet.project.manifest import Manifest
from dusknet.project.run_folder import find_run_folder

_OTHER_COCO_TASKS = "person_keypoints_", "captions_", "panoptic_", "stuff_"
_PARENTS_SEARCHED = 3


@dataclass(frozen=True)
class FolderContents:
    folder: Path
    images: list[Path]
    files: list[Path]
    """The user's other files."""
    manifests: list[Manifest]
    """The manifests of the projects that `new` has made in, below or above the folder."""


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
    kept = derived.drop_derived_folders(folder, kept)
    images = derived.drop_own_pictures([path for path in kept if is_image_name(path.name)])
    if not images:
        raise DusknetError("holds no images", folder)
    files = [path for path in kept if not is_image_name(path.name)]
    if any(path.name.startswith("instances_") for path in files):
        files = [path for path in files if not path.name.startswith(_OTHER_COCO_TASKS)]
    if any(path.parent.name == "Label" for path in files):
        # OIDv4 keeps the tables of all of Open Images, from which it made its text files.
        files = [path for path in files if not path.name.endswith("-annotations-bbox.csv")]
    return FolderContents(folder, images, files, manifests)


def find_backgrounds(
    unlabelled: list[Path], labelled: Mapping[Path, bool], listed: Collection[Path]
) -> list[Path]:
    """Return the unlabelled images that count as background, and report the others.

    `labelled` maps each labelled image to whether its format lists background images too, as COCO
    does. `listed` holds the images that the user's lists name, which always count.
    """
    counts = Counter(image.parent for image in labelled)
    complete = {image.parent for image, lists_backgrounds in labelled.items() if lists_backgrounds}
    nearby = [each for each in unlabelled if each.parent in counts and each.parent not in complete]
    originals = set(nearby) - derived.find_copies(nearby, labelled)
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
        if image.parent != contents.folder or not derived.has_derived_name(image)
    ]


def find_folder_classes(
    folder: Path, images: list[Path], earlier: Sequence[str], default_names: Sequence[str]
) -> list[str]:
    """Return the names of the images' folders, after any `earlier` ones, or `default_names`."""
    parents = {image.parent for image in images} - {folder}
    # A folder called `train` is a class if it lies beside `bus`, and otherwise a split.
    holders_of_classes = {each.parent for each in parents if not parse_split_name(each.name)}
    classes = {each for each in parents if each.parent in holders_of_classes}
    if len({each.name for each in classes}) < 2:  # They may be cat/train and dog/train.
        classes = {each.parent for each in parents if parse_split_name(each.name)} - {folder}
    # Unlabelled test images are often kept in a folder such as test/unknown.
    tested = {
        n for n in classes if parse_split_name(*n.relative_to(folder).parts[-2::-1]) == "test"
    }
    names = sorted({each.name for each in classes - tested or classes})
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
