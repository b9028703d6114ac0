"""Write tiny Darknet projects, each saved the way real users save them.

``CORPUS.write`` makes one folder per case and a ``cases.json`` list. Each is a whole project that
differs from the clean one in one way. Run the case's command inside a copy of its folder:

    map    dusknet detector map obj.data net.cfg net.weights
    train  dusknet detector train obj.data net.cfg net.weights -dont_show
    test   dusknet detector test obj.data net.cfg net.weights IMAGE -dont_show -ext_output

``expect`` is one of:

    same   exit code 0 and the result of the clean case for that command
    warn   exit code 0 and a warning; the clean result too when ``keeps_result`` is true
    error  a non-zero exit code, a message, no traceback and no weights written

The result of ``map`` is the mAP; of ``test``, the printed detections; of ``train``, a finite
``backup/net_final.weights`` whose header counts 32 images seen.

Each string in ``mentions`` must occur in the warning or error, in upper or lower case. Lines
count from 1, and file sizes are in bytes, without separators.

``darknet`` records AlexeyAB's Darknet built without OpenCV; ``darknet_opencv``, built with it:

    same            the clean result
    warns           exit code 0, another result or a broken model, and a hint of the cause
    silent misread  exit code 0, another result or a broken model, and no hint
    clear error     refuses and names the cause
    unclear error   refuses, but the message does not lead to the cause
    crash, hang     killed by a signal; still running after 30 seconds
"""

from __future__ import annotations

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image
from support.inputs.clean_project import (
    BOM,
    CFG,
    LISTS,
    SCENES,
    SIZE,
    WEIGHTS,
    WEIGHTS_SIZE,
    Project,
    backbone,
    boxes,
    draw,
    encode,
    floats,
    head,
    header,
    jpeg,
    labels,
    line_of,
    picture,
)

Expect = Literal["same", "warn", "error"]
Command = Literal["map", "train", "test"]

Edit = Callable[[Project], None]


@dataclass
class Corpus:
    """Cases in order. A case is a function that edits the clean project; its docstring says how."""

    cases: list[tuple[Edit, dict[str, object]]] = field(default_factory=list)

    def case(
        self,
        command: Command,
        expect: Expect,
        *mentions: str,
        darknet: str,
        opencv: str | None = None,
        keeps_result: bool = False,
        image: str = "images/noon.png",
    ) -> Callable[[Edit], Edit]:
        def register(edit: Edit) -> Edit:
            entry: dict[str, object] = {
                "name": edit.__name__,
                "what": edit.__doc__,
                "command": command,
                "expect": expect,
                "mentions": list(mentions),
            }
            if command == "test":
                entry["image"] = image
            if expect == "warn":
                entry["keeps_result"] = keeps_result
            entry.update(darknet=darknet, darknet_opencv=opencv or darknet)
            self.cases.append((edit, entry))
            return edit

        return register

    def write(self, root: Path) -> None:
        for edit, _ in self.cases:
            project = Project.clean()
            edit(project)
            project.write(root / edit.__name__)
        entries = json.dumps([entry for _, entry in self.cases], indent=2)
        (root / "cases.json").write_text(entries + "\n", encoding="utf-8")


CORPUS = Corpus()
case = CORPUS.case


# Baselines


@case("map", "same", darknet="same")
def clean(project: Project) -> None:
    """The baseline for map: mAP@0.5 is 0.744444."""


@case("train", "same", darknet="same")
def clean_train(project: Project) -> None:
    """The baseline for train: four iterations of eight images."""


@case("test", "same", darknet="same")
def clean_test(project: Project) -> None:
    """The baseline for test: four detections."""


BASELINES = tuple(CORPUS.cases)


# Lists and paths


@case("map", "same", darknet="same")
def windows_line_endings(project: Project) -> None:
    """Every text file has CRLF line endings."""
    for name in project.text_files():
        project.replace(name, "\n", "\r\n")


@case("map", "same", darknet="warns")
def list_bom(project: Project) -> None:
    """The image list starts with a UTF-8 byte order mark."""
    project.put("valid.txt", BOM + project.text("valid.txt"))


@case("map", "same", darknet="warns")
def list_utf16(project: Project) -> None:
    """The image list is UTF-16 with CRLF, as a Windows PowerShell redirect writes it."""
    project.put("valid.txt", BOM + project.text("valid.txt").replace("\n", "\r\n"), "utf-16-le")


@case("map", "same", darknet="same")
def list_blank_lines(project: Project) -> None:
    """The image list has empty lines in the middle and at the end."""
    project.put("valid.txt", project.text("valid.txt").replace("noon.png\n", "noon.png\n\n") + "\n")


@case("map", "same", darknet="warns")
def list_backslashes(project: Project) -> None:
    """The image lists use Windows path separators."""
    project.replace_in_lists("/", "\\")


@case("map", "warn", "deleted.png", keeps_result=True, darknet="same")
def list_missing_image(project: Project) -> None:
    """The list still names an image that was deleted together with its labels."""
    project.put("valid.txt", project.text("valid.txt") + "images/deleted.png\n")


@case("map", "warn", "dawn.txt", keeps_result=True, darknet="warns")
def list_includes_labels(project: Project) -> None:
    """The list is a listing of the whole folder, so it names the label files too."""
    names = sorted(name for name in project.files if name.startswith("images/"))
    project.put("valid.txt", "".join(f"{name}\n" for name in names))


@case("train", "error", "train.txt", darknet="crash")
def list_empty(project: Project) -> None:
    """The training list is empty."""
    project.put("train.txt", "")


@case("train", "error", "train.txt", "datasets", darknet="warns", opencv="crash")
def list_from_another_computer(project: Project) -> None:
    """The lists hold absolute paths from another computer, so no image exists."""
    project.replace_in_lists("images/", "Q:/datasets/tiles/")


@case("map", "same", darknet="unclear error")
def path_spaces(project: Project) -> None:
    """The lists and images are in a folder with a space in its name."""
    for scene in SCENES:
        project.move_scene(scene, f"my data/{scene}.png", f"my data/{scene}.txt")
    for name in LISTS:
        project.move(name, f"my data/{name}")
        project.replace("obj.data", name, f"my data/{name}")


@case("map", "same", darknet="same")
def path_non_ascii(project: Project) -> None:
    """The images are in a folder with Chinese and Cyrillic letters in its name."""
    for scene in SCENES:
        project.move_scene(scene, f"图片_фото/{scene}.png", f"图片_фото/{scene}.txt")


@case("map", "same", darknet="warns")
def labels_folder(project: Project) -> None:
    """The labels are in labels/ beside images/, as most annotation tools export them."""
    for scene in SCENES:
        project.move(f"images/{scene}.txt", f"labels/{scene}.txt")


# Labels


@case("map", "same", darknet="silent misread")
def label_bom(project: Project) -> None:
    """One label file starts with a UTF-8 byte order mark."""
    project.put("images/dawn.txt", BOM + labels("dawn"))


@case("map", "same", darknet="same")
def label_empty(project: Project) -> None:
    """A fifth image shows only background and has an empty label file."""
    project.files["images/sky.png"] = encode(draw([]), "PNG")
    project.put("images/sky.txt", "")
    project.put("valid.txt", project.text("valid.txt") + "images/sky.png\n")


@case("map", "same", darknet="silent misread")
def label_float_class(project: Project) -> None:
    """One label file writes its class numbers as 0.0 and 1.0."""
    project.put("images/dawn.txt", labels("dawn", "{:.1f} {:.6f} {:.6f} {:.6f} {:.6f}"))


@case("map", "warn", "dawn", darknet="warns")
def label_missing(project: Project) -> None:
    """One image has no label file."""
    del project.files["images/dawn.txt"]


@case("train", "error", "label", darknet="warns")
def labels_all_missing(project: Project) -> None:
    """No image has a label file, so there is nothing to learn."""
    for scene in SCENES:
        del project.files[f"images/{scene}.txt"]


@case("map", "warn", "noon.txt", "5", "15", keeps_result=True, darknet="crash")
def label_class_too_high(project: Project) -> None:
    """Line 5 of a label file has class 15, left from an annotation tool's own class list."""
    project.put("images/noon.txt", labels("noon") + "15 0.625 0.875 0.2 0.2\n")


@case("map", "warn", "dawn.txt", darknet="silent misread")
def label_in_pixels(project: Project) -> None:
    """One label file is in pixels, not in fractions of the image."""
    rows = [[box[0], *(round(value * SIZE) for value in box[1:])] for box in boxes("dawn")]
    project.put("images/dawn.txt", "".join(" ".join(map(str, row)) + "\n" for row in rows))


@case("map", "warn", "dawn.txt", darknet="silent misread")
def label_decimal_comma(project: Project) -> None:
    """One label file has decimal commas."""
    project.replace("images/dawn.txt", ".", ",")


@case("map", "warn", "dawn.txt", darknet="silent misread")
def label_extra_column(project: Project) -> None:
    """One label file was saved from predictions and has a confidence in a sixth column."""
    project.replace("images/dawn.txt", "\n", " 0.91\n")


# Names and .data


@case("map", "same", darknet="clear error")
def names_blank_last_line(project: Project) -> None:
    """The names file ends with an empty line."""
    project.put("obj.names", project.text("obj.names") + "\n")


@case("test", "error", "obj.names", "2", "3", darknet="crash")
def names_too_few(project: Project) -> None:
    """The names file has two names for three classes."""
    project.replace("obj.names", "chalk\n", "")


@case("train", "same", darknet="clear error")
def backup_missing(project: Project) -> None:
    """The backup folder does not exist yet."""
    project.folders.remove("backup")


# The cfg


@case("map", "same", darknet="crash")
def cfg_bom(project: Project) -> None:
    """The cfg starts with a UTF-8 byte order mark."""
    project.put("net.cfg", BOM + CFG)


@case("map", "same", darknet="warns")
def cfg_inline_comments(project: Project) -> None:
    """The cfg has comments after a number and after a word."""
    project.replace("net.cfg", "filters=24", "filters=24  # (classes + 5) * 3")
    project.replace("net.cfg", "activation=linear", "activation=linear  # leave as it is")


@case("train", "error", "net.cfg", line_of("filters=24"), "filters", "24", darknet="clear error")
def cfg_wrong_filters(project: Project) -> None:
    """The layer before [yolo] still has the 255 filters of an 80-class model."""
    project.replace("net.cfg", "filters=24", "filters=255")


@case("train", "warn", "net.cfg", line_of("learning_rate"), "learning_rte", darknet="warns")
def cfg_misspelt_key(project: Project) -> None:
    """The learning rate's key is misspelt."""
    project.replace("net.cfg", "learning_rate", "learning_rte")


@case("map", "error", "net.cfg", line_of("activation=linear"), "liner", darknet="warns")
def cfg_unknown_activation(project: Project) -> None:
    """An activation's name is misspelt."""
    project.replace("net.cfg", "activation=linear", "activation=liner")


@case("test", "error", "net.cfg", "html", darknet="crash")
def cfg_web_page(project: Project) -> None:
    """The cfg is the web page that showed it, not the raw file."""
    project.put("net.cfg", f"\n\n<!DOCTYPE html>\n<html>\n<body>\n<pre>{CFG}</pre>\n</html>\n")


@case("train", "warn", "net.cfg", "subdivisions", "16", darknet="silent misread")
def cfg_subdivisions_above_batch(project: Project) -> None:
    """To save memory, subdivisions was raised above batch, which makes each batch 16 images."""
    project.replace("net.cfg", "subdivisions=2", "subdivisions=16")


@case("train", "error", "learning_rate", darknet="warns")
def cfg_diverges(project: Project) -> None:
    """The learning rate lost the minus of 1e-4, so the loss overflows within 100 iterations."""
    project.replace("net.cfg", "learning_rate=0.0001", "learning_rate=1e4")
    project.replace("net.cfg", "max_batches=4", "max_batches=100")


# Weights


@case("test", "error", "net.weights", WEIGHTS_SIZE, darknet="silent misread")
def weights_truncated(project: Project) -> None:
    """The download stopped part of the way through the second layer."""
    project.files["net.weights"] = WEIGHTS[:1000]


@case("map", "error", "net.weights", WEIGHTS_SIZE, darknet="silent misread")
def weights_other_classes(project: Project) -> None:
    """The weights belong to the same network with 20 classes."""
    project.files["net.weights"] = header() + backbone() + head(classes=20)


@case("test", "error", "net.weights", "LFS", darknet="silent misread")
def weights_lfs_pointer(project: Project) -> None:
    """The weights file is a Git LFS pointer."""
    lines = ("version https://git-lfs.github.com/spec/v1", f"oid sha256:{'5e' * 32}", "size 23456")
    project.put("net.weights", "".join(f"{line}\n" for line in lines))


@case("test", "error", "net.weights", "nan", darknet="silent misread")
def weights_nan(project: Project) -> None:
    """The weights were saved after training had diverged."""
    project.files["net.weights"] = header() + backbone() + floats(np.full(len(head()) // 4, np.nan))


@case("map", "same", darknet="same")
def weights_old_header(project: Project) -> None:
    """The weights have the version 0.1 header, which counts images in 32 bits."""
    project.files["net.weights"] = struct.pack("<4i", 0, 1, 0, 0) + backbone() + head()


@case("train", "same", darknet="same")
def weights_backbone_only(project: Project) -> None:
    """Training starts from the first two layers alone, as the partial command saves them."""
    project.files["net.weights"] = header() + backbone()


@case("train", "warn", "max_batches", "-clear", darknet="silent misread")
def weights_already_trained(project: Project) -> None:
    """The weights' iteration count is already past max_batches, so no step would be taken."""
    project.files["net.weights"] = header(seen=640_000) + backbone() + head()


# Images


@case("map", "same", darknet="silent misread", opencv="same")
def image_exif_rotated(project: Project) -> None:
    """A phone JPEG is stored on its side with an EXIF tag, and was labelled upright."""
    stored = picture("dawn").transpose(Image.Transpose.ROTATE_90)
    project.save_as("dawn", ".jpg", jpeg(stored, orientation=6))


@case("map", "same", darknet="same")
def image_gray(project: Project) -> None:
    """The image without colour is a one-channel PNG."""
    project.save_as("night", ".png", encode(picture("night").convert("L"), "PNG"))


@case("map", "same", darknet="same")
def image_16_bit(project: Project) -> None:
    """The image without colour is a 16-bit PNG that uses the whole range."""
    deep = np.asarray(picture("night").convert("L"), np.uint16) * 257
    project.save_as("night", ".png", encode(Image.fromarray(deep), "PNG"))


@case("test", "same", darknet="same")
def image_alpha(project: Project) -> None:
    """A screenshot has an opaque alpha channel."""
    project.save_as("noon", ".png", encode(picture("noon").convert("RGBA"), "PNG"))


@case("map", "same", darknet="same")
def image_cmyk(project: Project) -> None:
    """A JPEG made for print is CMYK."""
    project.save_as("dawn", ".jpg", jpeg(picture("dawn").convert("CMYK")))


@case("map", "same", darknet="warns", opencv="same")
def image_webp_named_jpg(project: Project) -> None:
    """An image saved from the web is WebP under a .jpg name."""
    project.save_as("dawn", ".jpg", encode(picture("dawn"), "WEBP", lossless=True))


@case("map", "warn", "dawn.jpg", darknet="silent misread", opencv="warns")
def image_truncated(project: Project) -> None:
    """A JPEG lost its last third in copying."""
    whole = jpeg(picture("dawn"))
    project.save_as("dawn", ".jpg", whole[: len(whole) * 2 // 3])


@case("test", "error", "non.png", image="images/non.png", darknet="warns")
def image_name_mistyped(project: Project) -> None:
    """The image named on the command line does not exist."""
