"""`dusknet new`: create a project in a folder of labelled images, changing no existing file."""

import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dusknet.data.datasets import NO_BOXES
from dusknet.errors import DusknetError
from dusknet.formats.labels import Truth, find_label_path, write_labels
from dusknet.formats.lists import list_files
from dusknet.formats.reading import UNDECODED
from dusknet.formats.weights import write_weights
from dusknet.formats.writing import make_folder, write_text
from dusknet.project import adapt_cfg, layout
from dusknet.project.import_labels import (
    find_class_names,
    import_boxes,
    read_class_names,
)
from dusknet.project.template import adapt_template, load_template

_VALID_FRACTION = 0.2


@dataclass(frozen=True, kw_only=True)
class CreateOptions:
    template: Path
    """A cfg or a model file."""
    weights: str | None = None
    """A weights file for the template cfg."""
    names: Path | None = None
    name: str | None = None
    seed: int = 0


@dataclass(frozen=True)
class CreatedProject:
    task: str
    files: list[Path]
    """The .data file, the cfg, and any weights to start from."""
    notes: list[str]


def create_project(folder: Path, options: CreateOptions) -> CreatedProject:
    if not folder.is_dir():
        raise DusknetError("is not a folder", folder)
    base = re.sub(r"[^\w-]+", "_", options.name or folder.resolve().name)
    suffixes = ".data", ".cfg", ".names", "_train.txt", "_valid.txt", ".start.weights"
    files = [folder / (base + suffix) for suffix in suffixes]
    data, cfg, names_file, train_file, valid_file, start = files
    difficult_folder = folder / f"{base}_difficult"
    difficult_file = difficult_folder.with_suffix(".txt")
    if taken := next(filter(Path.exists, [*files, difficult_folder, difficult_file]), None):
        raise DusknetError("exists already; give the project another -name", taken)
    template = load_template(options.template, options.weights or None)
    old = template.net
    images = layout.list_photos(folder)
    if len(images) < 2:
        raise DusknetError("needs at least two images, for training and for validation", folder)
    for image in images:
        if UNDECODED.search(str(image.relative_to(folder))):
            cause = "cannot be listed, because its name is not UTF-8; rename it"
            raise DusknetError(cause, UNDECODED.sub("?", str(image)))

    difficult: list[Truth] = []
    conversions, truth = {}, NO_BOXES
    names = read_class_names(options.names) if options.names else []
    if old.heads:
        present = list_files(folder)
        imported = import_boxes(folder, present, images, names or find_class_names(present))
        names, splits = imported.names, layout.find_box_splits(folder, present, imported)
        train, valid, rule = _split_images(
            splits, lambda image: len(imported.labels[image]) > 0, options.seed
        )
        truth = np.concatenate([imported.labels[image] for image in train])
        if not len(truth):
            raise DusknetError("has boxes only in its validation images", folder)
        conversions = {find_label_path(each): imported.labels[each] for each in imported.converted}
        difficult = [imported.difficult.get(image, NO_BOXES) for image in valid]
    else:
        names = layout.find_folder_classes(folder, images, names)
        splits = layout.find_class_splits(folder, images, names)
        train, valid, rule = _split_images(splits, bool, options.seed)

    adapted = adapt_template(template, names, truth, options.seed)
    iterations = adapt_cfg.set_schedule(
        adapted.cfg, old, len(train), len(names), fine_tuning=template.is_trained
    )
    net = adapt_cfg.build_checked(adapted.cfg, old)

    make_folder(folder)
    for path, boxes in conversions.items():
        write_labels(path, boxes, decimals=6)
    for path, listed in (train_file, train), (valid_file, valid):
        write_text(path, "".join(f"{each.relative_to(folder).as_posix()}\n" for each in listed))
    write_text(names_file, "".join(f"{name}\n" for name in names))
    write_text(cfg, str(adapted.cfg))
    keys = {"classes": len(names), "train": train_file.name, "valid": valid_file.name}
    keys["names"] = names_file.name
    if not net.heads:
        keys["labels"] = names_file.name
    if any(map(len, difficult)):
        _write_difficult(difficult_file, difficult_folder, difficult)
        keys["difficult"] = difficult_file.name
    keys["backup"] = "backup"
    write_text(data, "".join(f"{key} = {value}\n" for key, value in keys.items()))

    notes = [
        f"{len(names)} classes, {len(train)} images to train on for {iterations} iterations, and "
        f"{len(valid)} to score, {rule}"
    ]
    if conversions:
        notes.append(f"Wrote {len(conversions)} label files, such as {next(iter(conversions))}")
    if adapted.weights:
        write_weights(start, adapted.weights)
    task = "detector" if net.heads else "classifier"
    written = [data, cfg, start] if adapted.weights else [data, cfg]
    return CreatedProject(task, written, notes + adapted.notes)


def _split_images(
    splits: Mapping[Path, str | None], can_validate: Callable[[Path], bool], seed: int
) -> tuple[list[Path], list[Path], str]:
    """Return the training images, the validation images, and a phrase for how they were split."""
    train, val, test = layout.group_by_split(splits)
    for valid in val, test:  # Validate on `test` only if `val` has no usable image.
        if train and any(map(can_validate, valid)):
            return train, valid, "as the folder has them"
    images = train + [image for image in val + test if can_validate(image)]
    count = max(1, round(_VALID_FRACTION * len(images)))
    held_out = set(random.Random(seed).sample(images, count))
    return [each for each in images if each not in held_out], sorted(held_out), "split at random"


def _write_difficult(listing: Path, folder: Path, boxes: list[Truth]) -> None:
    """Write a label file of difficult boxes for each validation image, and list those files."""
    make_folder(folder)
    names = [f"{line}.txt" if len(each) else "none.txt" for line, each in enumerate(boxes, 1)]
    for name, each in dict(zip(names, boxes, strict=True)).items():
        write_labels(folder / name, each, decimals=6)
    write_text(listing, "".join(f"{folder.name}/{name}\n" for name in names))
