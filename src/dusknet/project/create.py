"""Writing a project into a folder of labelled images, without changing any file there."""

import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from dusknet.data.datasets import NO_BOXES, ClassFinder
from dusknet.errors import DusknetError
from dusknet.formats.cfg import CfgText
from dusknet.formats.files import make_folder, write_text
from dusknet.formats.labels import Truth, find_label_path, write_labels
from dusknet.formats.lists import list_files, list_images
from dusknet.formats.text import UNDECODED, read_lines
from dusknet.log import silence_log
from dusknet.model.network import Network
from dusknet.project import adapt_cfg
from dusknet.project.import_labels import (
    Imported,
    find_class_names,
    import_boxes,
    parse_split_name,
    read_class_names,
)

_SCORED_SHARE = 0.2
_MASK_FOLDERS = "SegmentationClass", "SegmentationObject"


class Split(NamedTuple):
    train: list[Path]
    valid: list[Path]
    rule: str


def read_voc_splits(files: list[Path]) -> dict[str, str]:
    """By image stem, from Pascal VOC's ImageSets."""
    lists = (each for each in files if each.parts[-3:-1] == ("ImageSets", "Main"))
    wanted = (each for each in lists if each.name in ("val.txt", "test.txt"))
    return {line.text: each.stem for each in wanted for line in read_lines(each)}


def split_images(
    named: Mapping[Path, str | None], scorable: Callable[[Path], bool], seed: int
) -> Split:
    """As the names say, or else at random. A `test` beside a `val` is left out."""
    train, val, test = (
        [image for image, name in named.items() if (name or "train") == wanted]
        for wanted in ("train", "val", "test")
    )
    for valid in val, test:
        if train and any(map(scorable, valid)):
            return Split(train, valid, "as the folder has them")
    images = train + [image for image in val + test if scorable(image)]
    scored = set(random.Random(seed).sample(images, max(1, round(_SCORED_SHARE * len(images)))))
    return Split([each for each in images if each not in scored], sorted(scored), "split at random")


@dataclass(frozen=True, kw_only=True)
class CreateOptions:
    template: Path
    weights: str | None = None
    """Made for the template."""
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
    endings = ".data", ".cfg", ".names", "_train.txt", "_valid.txt", ".start.weights"
    data, cfg, names_file, train_file, valid_file, start = files = [
        folder / (base + e) for e in endings
    ]
    difficult_folder = folder / f"{base}_difficult"
    difficult_file = difficult_folder.with_suffix(".txt")
    if taken := next(filter(Path.exists, [*files, difficult_folder, difficult_file]), None):
        raise DusknetError("exists already; give the project another -name", taken)
    template, text = Network.from_cfg(options.template), CfgText(options.template)
    if options.weights:
        template.load_weights(options.weights, partial=True)
    images = [each for each in list_images(folder) if each.parent.name not in _MASK_FOLDERS]
    if len(images) < 2:
        raise DusknetError("needs at least two images: one to train on and one to score", folder)
    for image in images:
        if UNDECODED.search(str(image.relative_to(folder))):
            cause = "cannot be listed, because its name is not UTF-8; rename it"
            raise DusknetError(cause, UNDECODED.sub("?", str(image)))

    difficult: list[Truth] = []
    conversions, names = {}, read_class_names(options.names) if options.names else []
    if template.heads:
        present = list_files(folder)
        imported = import_boxes(folder, present, images, names or find_class_names(present))
        names, named = imported.names, _splits_named(folder, present, imported)
        train, valid, rule = split_images(
            named, lambda image: len(imported.labels[image]) > 0, options.seed
        )
        truth = np.concatenate([imported.labels[image] for image in train])
        if not len(truth):
            raise DusknetError("has boxes only in images that are kept for scoring", folder)
        adapt_cfg.fit_detector(text, template, len(names), truth, options.seed)
        conversions = {
            find_label_path(image): imported.labels[image] for image in imported.converted
        }
        difficult = [imported.difficult.get(image, NO_BOXES) for image in valid]
    else:
        names = _classes(folder, images, names)
        outer = {each: each.relative_to(folder).parent.parts for each in images}
        named = {
            each: parse_split_name(*(n for n in outer[each] if n not in names)) for each in images
        }
        train, valid, rule = split_images(named, bool, options.seed)
        adapt_cfg.fit_classifier(text, template, len(names))
    iterations = adapt_cfg.set_schedule(text, template, len(train), len(names))
    net = _built(str(text), options.template)

    make_folder(folder)
    for path, boxes in conversions.items():
        write_labels(path, boxes, decimals=6)
    for path, listed in (train_file, train), (valid_file, valid):
        write_text(path, "".join(f"{each.relative_to(folder).as_posix()}\n" for each in listed))
    write_text(names_file, "".join(f"{name}\n" for name in names))
    write_text(cfg, str(text))
    keys = {"classes": len(names), "train": train_file.name, "valid": valid_file.name}
    keys |= {"names": names_file.name, **({} if net.heads else {"labels": names_file.name})}
    if any(map(len, difficult)):
        _write_difficult(difficult_file, difficult_folder, difficult)
        keys["difficult"] = difficult_file.name
    write_text(
        data, "".join(f"{key} = {value}\n" for key, value in keys.items()) + "backup = backup\n"
    )

    notes = [
        f"{len(names)} classes, {len(train)} images to train on for {iterations} iterations, and "
        f"{len(valid)} to score, {rule}"
    ]
    if conversions:
        notes.append(f"Wrote {len(conversions)} label files, such as {next(iter(conversions))}")
    if options.weights:
        fresh = ", ".join(map(str, adapt_cfg.carry_over(template, net))) or "none"
        notes.append(f"The layers that do not fit {options.weights} start afresh: {fresh}")
        net.save_weights(start)
    task = "detector" if net.heads else "classifier"
    return CreatedProject(task, [data, cfg, *[start] * bool(options.weights)], notes)


def _write_difficult(listing: Path, folder: Path, boxes: list[Truth]) -> None:
    """Write Darknet's `difficult` list: a label file for each line of the validation list."""
    make_folder(folder)
    names = [f"{line}.txt" if len(each) else "none.txt" for line, each in enumerate(boxes, 1)]
    for name, each in dict(zip(names, boxes, strict=True)).items():
        write_labels(folder / name, each, decimals=6)
    write_text(listing, "".join(f"{folder.name}/{name}\n" for name in names))


def _splits_named(folder: Path, files: list[Path], imported: Imported) -> dict[Path, str | None]:
    by_stem, named = read_voc_splits(files), {}
    for image in imported.labels:
        source = imported.sources.get(image)
        whole_set = [source.stem] if source and source.suffix.lower() == ".json" else []
        folders = image.relative_to(folder).parent.parts
        named[image] = parse_split_name(*folders, *whole_set) or by_stem.get(image.stem)
    return named


def _classes(folder: Path, images: list[Path], names: list[str]) -> list[str]:
    """Those of the images' folders, unless they are given."""
    homes = sorted({image.parent.name for image in images if image.parent != folder})
    names = names or ([] if all(map(parse_split_name, homes)) else homes)
    if len(names) < 2:
        raise DusknetError("needs a folder for each of two classes or more, or else -names", folder)
    finder = ClassFinder(names)
    if all(finder.find(image.relative_to(folder).as_posix())[0] is None for image in images):
        raise DusknetError("has no image whose path names one class", folder)
    return names


def _built(text: str, template: Path) -> Network:
    """Proves the new cfg before anything is written."""
    with TemporaryDirectory() as scratch, silence_log():
        write_text(path := Path(scratch, "new.cfg"), text)
        try:
            net = Network.from_cfg(path)
            net.check_trainable()
        except DusknetError as error:
            cause = str(error).removeprefix(f"{path}:")
            raise DusknetError(
                f"cannot be trained on these classes; near line {cause}", template
            ) from None
    return net
