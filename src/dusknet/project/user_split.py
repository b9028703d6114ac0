"""Reading the split that a data set's owner made: a data.yaml, a .data file, lists or names."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from dusknet.errors import DusknetError, add_location
from dusknet.formats.data_yaml import DataYaml, is_data_yaml
from dusknet.formats.datafile import DataFile
from dusknet.formats.lists import SPLIT_WORD, check_few_missing, is_image_name
from dusknet.formats.reading import read_lines, unquote
from dusknet.log import WarningCounter, log, silence_log, warn_once
from dusknet.project.class_names import is_names_file
from dusknet.project.import_labels.importer import Origin
from dusknet.project.import_labels.match import ImageIndex, are_splits_different
from dusknet.project.layout import FolderContents

SPLITS = "train", "test", "val"
"""An image in several splits belongs to the last of them, so that it is never trained on."""
_HELD_OUT_NAMES = "eval", "evaluation", "dev", "holdout"
"""Beside a training split these mean validation, or testing if there is a validation split too."""
_GENERIC_WORDS = re.compile(
    r"images?|imgs?|photos?|pictures?|data(set)?|set|split|obj|labels?|annotations?|instances|coco"
    r"|dev|[\W\d_]"
)


@dataclass
class UserSplit:
    splits: dict[Path, str] = field(default_factory=dict)
    """The split of each image that has one. "unlisted" marks one that the user's lists omit."""
    listed: set[Path] = field(default_factory=set)
    """The images that a list names one by one."""


def find_user_split(
    contents: FolderContents,
    index: ImageIndex,
    origins: Mapping[Path, Origin],
    class_folders: Collection[str] = (),
) -> UserSplit:
    """Take the split from a data.yaml or .data file, or else lists, or else the folders' names."""
    reader = _ListReader(index)
    used: dict[Path, tuple[str, Path]] = {}
    tested: set[Path] = set()
    has_training_list = False
    for path, places in [*_find_declared(contents), *_find_lists(contents, index)]:
        sets = {split: reader.read(places.get(split, [])) for split in SPLITS}
        assigned = assign_splits(sets)
        if set(assigned.values()) <= {"train"}:
            continue
        # Of two splits of the same images the first is used, but the test images of both stay out.
        if shared := assigned.keys() & used.keys():
            first = used[min(shared)][1]
            valid = {image for image, split in assigned.items() if split == "val"}
            if valid and valid != {image for image in used if used[image] == ("val", first)}:
                cause = f"has another validation split than {first}, which is used"
                log.warning(add_location(cause, path))
            tested.update(image for image, split in assigned.items() if split == "test")
            continue
        used |= {image: (split, path) for image, split in assigned.items()}
        has_training_list |= bool(sets["train"])

    splits = _find_splits_by_name(contents, origins, class_folders) | dict.fromkeys(tested, "test")
    if has_training_list:
        splits = {n: "test" if splits.get(n) == "test" else "unlisted" for n in contents.images}
    return UserSplit(splits | {image: split for image, (split, _) in used.items()}, reader.listed)


def assign_splits(sets: Mapping[str, set[Path]]) -> dict[Path, str]:
    """Return each image's split. A split that repeats all the training images is ignored."""
    train = sets["train"]
    real = (split for split in SPLITS if split == "train" or not (train and train <= sets[split]))
    splits = {image: split for split in real for image in sets[split]}
    if leaked := [image for image in train if splits[image] != "train"]:
        cause = f"{len(leaked)} training images are listed for validation or testing too"
        warn_once(f"{cause}, such as {min(leaked)}, so they are not trained on")
    return splits


def _find_declared(contents: FolderContents) -> Iterator[tuple[Path, dict[str, list[Path]]]]:
    """Yield each data.yaml and .data file, with the folders and lists that it gives each split."""
    for path in sorted(contents.files, key=lambda path: len(path.parts)):
        if is_data_yaml(path):
            document, places = DataYaml(path), {}
            for split in SPLITS:
                try:
                    places[split] = document.find_split(split)
                except DusknetError as error:
                    if split != "test":  # Roboflow names a test folder even if it exports none.
                        log.warning(f"{error}; skipped")
            yield path, places
        elif path.suffix.lower() == ".data":
            yield path, _find_data_lists(path)


def _find_data_lists(path: Path) -> dict[str, list[Path]]:
    try:
        with silence_log():
            options = DataFile(path).options
    except DusknetError:  # Many other programs save .data files too.
        return {}
    places = {}
    for split, written in zip(SPLITS, (options.train, options.test, options.valid), strict=True):
        # The path is relative to where Darknet was run, which may be a folder above this one.
        parts = Path((written or "").replace("\\", "/")).parts
        endings = (path.parent.joinpath(*parts[start:]) for start in range(len(parts)))
        places[split] = [*filter(os.path.isfile, endings)][:1]
    return places


def _find_lists(
    contents: FolderContents, index: ImageIndex
) -> Iterator[tuple[Path, dict[str, list[Path]]]]:
    """Yield sets of lists such as train.txt and valid.txt. The plainest names come first."""
    sets: dict[tuple[Path, str], dict[str, list[Path]]] = defaultdict(dict)
    for path in contents.files:
        if path.suffix.lower() not in (".txt", ".list") or is_names_file(path):
            continue
        if path.parent.parent.name == "ImageSets" and path.parent.name != "Main":
            continue  # These are the splits of Pascal VOC's other tasks.
        if (parsed := _find_split_word(path.stem)) and not index.find(path.stem, path):
            split, key = parsed[0], (path.parent, SPLIT_WORD.sub("", path.stem.lower()))
            while split in sets[key]:  # val.txt and valid.txt go to separate sets.
                key = path.parent, f"{key[1]}+"
            sets[key][split] = [path]
    for key in sorted(sets, key=lambda key: (len(key[0].parts), len(key[1]), key)):
        yield next(sets[key][split][0] for split in SPLITS[::-1] if split in sets[key]), sets[key]


class _ListReader:
    def __init__(self, index: ImageIndex) -> None:
        self._index = index
        self._read_cached = cache(self._read)
        self.listed: set[Path] = set()

    def read(self, places: list[Path]) -> set[Path]:
        """Return the images in some folders and lists."""
        return {image for place in places for image in self._read_cached(place)}

    def _read(self, place: Path) -> list[Path]:
        if place.is_dir():
            return list_images_below(place, self._index.images)
        try:
            lines = read_lines(place)
        except DusknetError as error:
            log.warning(f"{error}; skipped")
            return []
        images, missing = [], []
        for line in lines:
            written = unquote(line.text).replace("\\", "/")
            if not is_image_name(written) and is_image_name(first := written.partition(" ")[0]):
                written = first  # Some lists give each image's class after its path.
            found = next(iter(self._index.find(written, place)), [])
            if found and not are_splits_different(Path(written), found[0]):
                images += found
            elif not written.endswith(".txt"):
                missing.append(line)
        # A file that names no image is not a list, unless it is plainly called one, like val.txt.
        if images or SPLIT_WORD.fullmatch(place.stem.lower()):
            check_few_missing(missing, len(images), place)
            with WarningCounter() as warnings:
                for number, text in missing:
                    message = add_location(f"{text} does not exist; skipped", place, number)
                    warnings.warn("missing images", message)
        self.listed.update(images)
        return images


def list_images_below(folder: Path, images: list[Path]) -> list[Path]:
    """Return those of `images` that are in `folder`, however the paths are spelled or linked."""
    real = folder.resolve()

    @cache
    def is_inside(parent: Path) -> bool:
        return parent.resolve() == real or (parent != parent.parent and is_inside(parent.parent))

    return [image for image in images if is_inside(image.parent)]


def _find_splits_by_name(
    contents: FolderContents, origins: Mapping[Path, Origin], class_folders: Collection[str]
) -> dict[Path, str]:
    """Return each image's split by the names of its folders, or else by its label files."""
    depth = len(contents.folder.parts)
    folders = {
        image: [name for name in reversed(image.parts[depth:-1]) if name not in class_folders]
        for image in contents.images
    }
    by_folder = _match_split_names(folders)
    by_file = _match_split_names({image: origin.split_hints for image, origin in origins.items()})
    if "val" in by_folder.values():
        return by_file | by_folder
    # The images of train.json and val.json may share a folder, whatever it is called.
    tested = [image for image, split in by_folder.items() if split == "test"]
    if len(tested) == len(by_folder) and "val" in by_file.values():
        tested = [image for image in tested if image not in by_file]
    return by_folder | by_file | dict.fromkeys(tested, "test")


def _match_split_names(names: Mapping[Path, Sequence[str]]) -> dict[Path, str]:
    """Return each image's split, from the first of its `names` that stands for one."""
    distinct: set[str] = set().union(*names.values())
    parsed = {name: each for name in distinct if (each := _find_split_word(name))}
    found_splits = {split for split, _ in parsed.values()}
    if "train" in found_splits:
        held_out = "test" if "val" in found_splits else "val"
        parsed |= {name: (held_out, "") for name in distinct if name.lower() in _HELD_OUT_NAMES}
    splits_by_rest = defaultdict(set)
    for split, rest in parsed.values():
        splits_by_rest[rest].add(split)
    # pets_test is a split, as is test_pets beside train_pets, but test_tubes alone is none.
    splits = {
        name: split
        for name, (split, rest) in parsed.items()
        if not rest
        or len(splits_by_rest[rest]) > 1
        or SPLIT_WORD.fullmatch(re.split(r"[\W_]", name.lower())[-1])
    }
    found = {image: next(filter(splits.__contains__, each), None) for image, each in names.items()}
    return {image: splits[name] for image, name in found.items() if name}


def _find_split_word(name: str) -> tuple[str, str] | None:
    """Return the split that a name mentions last, and the rest of it without generic words."""
    if not (words := [*SPLIT_WORD.finditer(name := name.lower())]):
        return None
    start, end = words[-1].span()
    return words[-1][1], _GENERIC_WORDS.sub("", f"{name[:start]} {name[end:]}")
