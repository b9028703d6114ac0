"""`dusknet new`: create a project in a folder of labelled images, or bring it up to date."""

import os
import re
from dataclasses import dataclass, replace
from operator import methodcaller
from pathlib import Path
from zlib import crc32

import numpy as np

from dusknet.data.datasets import NO_BOXES
from dusknet.errors import DusknetError
from dusknet.formats.labels import format_labels
from dusknet.formats.reading import UNDECODED, read_bytes, read_text, split_lines
from dusknet.formats.weights import serialize_weights
from dusknet.formats.writing import (
    Writer,
    keep_copy,
    make_folder,
    report_write_errors,
    write_together,
)
from dusknet.log import silence_log
from dusknet.project import adapt_cfg, layout
from dusknet.project.class_names import KnownNames, read_class_names
from dusknet.project.dataset import Dataset, Task, find_names, find_project, read_folder
from dusknet.project.export_labels import DECIMALS, LabelExporter
from dusknet.project.fine_tune import count_checked_classes
from dusknet.project.manifest import Manifest, ProjectPaths
from dusknet.project.split import hold_out
from dusknet.project.template import AdaptedTemplate, Template, adapt_template, load_template


@dataclass(frozen=True, kw_only=True)
class CreateOptions:
    template: Path
    """A cfg or a model file."""
    is_template_chosen: bool = True
    """If not, a project that exists already keeps its network, whichever that is."""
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
    name = re.sub(r"[^\w-]+", "_", options.name or folder.resolve().name)
    paths, contents = ProjectPaths.of(folder, name), layout.scan_folder(folder)
    project = find_project(contents, name)
    manifest = project if project and project.paths == paths else Manifest(paths)
    if manifest is not project and (taken := next(filter(os.path.lexists, paths), None)):
        raise DusknetError("exists already; give the project another -name", taken)
    is_update = paths.cfg.exists()
    template = _load_network(manifest, options, is_update)
    task: Task = "detector" if template.net.heads else "classifier"

    known = KnownNames()
    if options.names:
        by_file = {options.names: read_class_names(options.names)}
        known = KnownNames(by_file=by_file, is_complete=True)
    known = find_names(contents, project, known)
    dataset = read_folder(contents, task, known, project, options.seed)
    dataset = hold_out(dataset, folder, options.seed)
    if not options.names:
        _check_names_edit(manifest, dataset.names, known)
    for image in dataset.train + dataset.valid:
        _check_listable(image, manifest.shorten(image))
    adapted = _adapt_network(template, dataset, manifest, options.seed, is_update)
    iterations = adapt_cfg.build_checked(adapted.cfg, template.net).settings.max_batches

    make_folder(folder)
    exporter = LabelExporter(dataset, manifest)
    texts = _make_lists(dataset, manifest, exporter)
    texts |= {paths.cfg: str(adapted.cfg), paths.names: "".join(f"{n}\n" for n in dataset.names)}
    texts[paths.data] = _make_data_file(dataset, paths, paths.difficult_list in texts)
    _record_names(manifest, dataset.names, known)
    texts[paths.manifest] = manifest.serialize()
    writers: dict[Path, Writer] = {}
    if adapted.weights:
        writers[paths.start_weights] = methodcaller(
            "writelines", serialize_weights(adapted.weights)
        )
    for path, text in texts.items():
        writers[path] = methodcaller("write", text.encode(errors="surrogateescape"))
    write_together(writers)

    notes = [
        f"{len(dataset.names)} classes, {len(dataset.train)} images to train on for {iterations} "
        f"iterations, and {len(dataset.valid)} to score"
    ]
    if exporter.written:
        notes.append(f"Wrote {len(exporter.written)} label files, such as {exporter.written[0]}")
    written = [*filter(Path.exists, (paths.data, paths.cfg, paths.start_weights))]
    return CreatedProject(task, written, notes + adapted.notes)


def _check_listable(image: Path, line: str) -> None:
    if UNDECODED.search(line):
        cause = "cannot be listed, because its name is not UTF-8; rename it"
        raise DusknetError(cause, UNDECODED.sub("?", str(image)))
    if split_lines(line) != [line]:
        cause = "cannot be listed, because its name has a line break or starts with a space"
        raise DusknetError(f"{cause}; rename it", repr(str(image)))


def _check_names_edit(manifest: Manifest, names: list[str], known: KnownNames) -> None:
    """Raise if writing `names` would undo an edit of the project's names file."""
    path, (edited, renames) = manifest.paths.names, manifest.read_names()
    if edited in (manifest.names, names):
        return
    if names[: len(edited)] != edited:
        other = next(iter(known.by_file), "the labels")
        raise DusknetError(f"was edited, and now differs from {other}; make the two agree", path)
    if removed := [n for n in names[len(edited) :] if n in manifest.names and n not in renames]:
        cause = f"no longer has the class {removed[0]!r}, which the data set still has"
        raise DusknetError(f"{cause}; put it back, or add -names {path} to leave it out", path)


def _load_network(manifest: Manifest, options: CreateOptions, is_update: bool) -> Template:
    """Load the template or, for an update, the project's own network."""
    paths, checksum = manifest.paths, crc32(read_bytes(options.template))
    if options.weights:
        checksum = crc32(read_bytes(options.weights), checksum)
    if not is_update:
        if paths.start_weights.exists():
            raise DusknetError("belongs to a cfg that is gone; delete it too", paths.start_weights)
        manifest.template_checksum = checksum
        return load_template(options.template, options.weights or None)
    if (options.is_template_chosen or options.weights) and checksum != manifest.template_checksum:
        cause = "was made from another network; delete it, or give the project another -name"
        raise DusknetError(cause, paths.cfg)
    with silence_log():  # The names file may have been edited, so the manifest's names count.
        own = load_template(
            paths.cfg, paths.start_weights if paths.start_weights.exists() else None
        )
    _, renames = manifest.read_names()
    return replace(own, names=[renames.get(name, name) for name in manifest.names])


def _adapt_network(
    template: Template, dataset: Dataset, manifest: Manifest, seed: int, is_update: bool
) -> AdaptedTemplate:
    """Fit the network to the data. An update keeps the anchors, and every edit of the cfg."""
    net, names = template.net, dataset.names
    is_edited = is_update and crc32(read_bytes(manifest.paths.cfg)) != manifest.cfg_checksum
    if not is_update:
        truth = np.concatenate([dataset.labels.get(image, NO_BOXES) for image in dataset.train])
        adapted = adapt_template(template, names, truth, seed)
    elif template.is_trained and template.names != names:
        adapted = adapt_template(template, names, NO_BOXES, seed)
    else:
        adapted = AdaptedTemplate(adapt_cfg.open_cfg(net), None, [])
        if count_checked_classes(net) != len(names):
            adapt_cfg.set_classes(adapted.cfg, net, len(names))
    if is_update and len(names) != len(manifest.names):
        adapted.notes.append("The number of classes has changed, so earlier checkpoints do not fit")
    if not is_edited:
        fine_tuning = template.is_trained and not is_update
        images = len(dataset.train)
        adapt_cfg.set_schedule(adapted.cfg, net, images, len(names), fine_tuning=fine_tuning)
        manifest.cfg_checksum = crc32(str(adapted.cfg).encode(errors="surrogateescape"))
    return adapted


def _make_lists(dataset: Dataset, manifest: Manifest, exporter: LabelExporter) -> dict[Path, str]:
    """Write the label files that the lists need, record the split, and return the lists' texts."""
    paths, before = manifest.paths, manifest.read_lists()
    known = dataset.labels or dataset.classes
    edited = {n for n in before | manifest.splits if before.get(n) != manifest.splits.get(n)}
    sides = {"train": (paths.train, dataset.train), "val": (paths.valid, dataset.valid)}
    texts, splits = {}, {image: manifest.splits[image] for image in edited & manifest.splits.keys()}
    for split, (path, images) in sides.items():
        splits |= {image: split for image in images if image not in edited}
        listed = [*map(exporter.export, images)] if dataset.labels else [*images]
        # The user may have listed images from other folders.
        listed += sorted(n for n in edited if before.get(n) == split and n not in known)
        texts[path] = "".join(f"{manifest.shorten(image)}\n" for image in listed)
    manifest.splits = splits
    has_difficult = any(len(dataset.difficult.get(image, ())) for image in dataset.valid)
    if has_difficult or paths.difficult_list.exists():
        lines = texts[paths.valid].count("\n")
        texts[paths.difficult_list] = _write_difficult(dataset, paths.difficult_folder, lines)
    return texts


def _write_difficult(dataset: Dataset, folder: Path, lines: int) -> str:
    """Write a label file of difficult boxes for each line of the validation list, and list them."""
    make_folder(folder)
    boxes = [dataset.difficult.get(image, NO_BOXES) for image in dataset.valid]
    boxes += [NO_BOXES] * (lines - len(boxes))
    names = [f"{line}.txt" if len(each) else "none.txt" for line, each in enumerate(boxes, 1)]
    for name, each in dict(zip(names, boxes, strict=True)).items():
        with report_write_errors(folder / name):
            (folder / name).write_text(format_labels(each, DECIMALS))
    return "".join(f"{folder.name}/{name}\n" for name in names)


def _make_data_file(dataset: Dataset, paths: ProjectPaths, has_difficult: bool) -> str:
    """Return the text of the .data file. One that exists keeps its other lines."""
    keys = {"classes": len(dataset.names), "train": paths.train.name, "valid": paths.valid.name}
    keys["names"] = paths.names.name
    if dataset.task == "classifier":
        keys["labels"] = paths.names.name
    keys["backup"] = "backup"
    if paths.data.exists():
        text = re.sub(
            r"(?m)^(\s*classes\s*=\s*)\d+", rf"\g<1>{keys['classes']}", read_text(paths.data)
        )
    else:
        text = "".join(f"{key} = {value}\n" for key, value in keys.items())
    if has_difficult and not paths.difficult_list.exists():
        text = f"{text.rstrip()}\ndifficult = {paths.difficult_list.name}\n"
    return text


def _record_names(manifest: Manifest, names: list[str], known: KnownNames) -> None:
    """Note the classes in the manifest. Back up an edited names file that -names replaces."""
    edited, _ = manifest.read_names()
    if edited != manifest.names and edited != names[: len(edited)]:
        with report_write_errors(path := manifest.paths.names):
            keep_copy(path, path.with_suffix(".names.bak"))
    manifest.names, manifest.renames = names, dict(known.renames)
    manifest.names_are_chosen = known.is_complete
