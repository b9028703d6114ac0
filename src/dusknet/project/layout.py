"""What a folder's layout tells about its images: their classes, and their split."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from dusknet.data.datasets import ClassFinder
from dusknet.errors import DusknetError
from dusknet.formats.lists import list_images
from dusknet.formats.reading import read_lines
from dusknet.project.import_labels import ImportedLabels, parse_split_name

Splits = dict[Path, str | None]
"""Each image's split: "train", "val" or "test", or None if the layout does not tell."""

_MASK_FOLDERS = "SegmentationClass", "SegmentationObject"


def list_photos(folder: Path) -> list[Path]:
    """List the images in a folder and its subfolders, except Pascal VOC's segmentation masks."""
    return [each for each in list_images(folder) if each.parent.name not in _MASK_FOLDERS]


def find_folder_classes(
    folder: Path, images: list[Path], names: list[str], default_names: Sequence[str] = ()
) -> list[str]:
    """Return `names`, or else the names of the images' folders, or else `default_names`."""
    parents = sorted({image.parent.name for image in images if image.parent != folder})
    names = names or ([] if all(map(parse_split_name, parents)) else parents)
    if len(names) < 2:
        names = list(default_names)
    if len(names) < 2:
        raise DusknetError("needs a folder for each of two classes or more, or else -names", folder)
    finder = ClassFinder(names)
    if all(finder.find(image.relative_to(folder).as_posix())[0] is None for image in images):
        raise DusknetError("has no image whose path names one class", folder)
    return names


def find_class_splits(folder: Path, images: list[Path], names: list[str]) -> Splits:
    splits = {}
    for image in images:
        folders = image.relative_to(folder).parent.parts
        splits[image] = parse_split_name(*(name for name in folders if name not in names))
    return splits


def find_box_splits(folder: Path, files: list[Path], imported: ImportedLabels) -> Splits:
    by_stem, splits = _read_voc_splits(files), {}
    for image in imported.labels:
        source = imported.sources.get(image)
        coco_name = [source.stem] if source and source.suffix.lower() == ".json" else []
        folders = image.relative_to(folder).parent.parts
        splits[image] = parse_split_name(*folders, *coco_name) or by_stem.get(image.stem)
    return splits


def group_by_split(splits: Mapping[Path, str | None]) -> list[list[Path]]:
    """Return the training, validation and test images. An image with no split is for training."""
    return [
        [image for image, name in splits.items() if (name or "train") == wanted]
        for wanted in ("train", "val", "test")
    ]


def _read_voc_splits(files: list[Path]) -> dict[str, str]:
    """Map each image stem in Pascal VOC's val.txt or test.txt to "val" or "test"."""
    lists = (each for each in files if each.parts[-3:-1] == ("ImageSets", "Main"))
    wanted = (each for each in lists if each.name in ("val.txt", "test.txt"))
    return {line.text: each.stem for each in wanted for line in read_lines(each)}
