"""Write folders of labelled pictures, and tiny projects, as public bug reports describe them.

Each case fills a folder and returns its right results, which ``check.py`` checks. A
case is one instance of a habit, and what it asks holds for the habit's other forms too. An ordinary
file must give the result of a clean one. Only what is truly ambiguous may be answered with a
message instead, and a warning never excuses a wrong result. The encoding of a text that does not
state it is never guessed: an error names the file and says to save it as UTF-8.

A case's command holds the arguments of ``dusknet``, to be run inside the case's folder. The
case holds if any one of its results does. No result allows a traceback or a change to a file
that was there, and each allows more warnings than it asks for. A result has some of these keys:

    exit      "ok" for 0; "error" for more, with no .data or .weights file written; or "any"
    mentions  regular expressions that must each match the warnings and errors, in either case
    says      the same, for all that is printed
    map       the mAP that is printed
    weights   a file that is written, finite, with a header that counts 32 images seen
    unlike    a second command, whose predictions.jpg must differ from the first one's
    project   what the new .data file leads to:
        names    the class names, in this order if ``ordered`` is true
        boxes    for each picture to be listed, [name, left, top, right, bottom] to within a pixel
        valid    the pictures to score, the rest being trained on; or null for any split

A listed picture is known by its content, so a project may hold copies of the pictures or links.
"""

from __future__ import annotations

import io
import json
import math
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image
from support.inputs import clean_project as base
from support.inputs.clean_project import CLASSES, encode, jpeg
from support.inputs.labelled_folder import (
    BOXES,
    HEIGHT,
    SCENES,
    WIDTH,
    Box,
    Boxes,
    Folder,
    changed,
    coco,
    lines,
    outline_line,
    picture,
    renamed,
    rotated_object,
    yolo_line,
)

CLEAN_MAP = 0.744444
FROM_ONE = r"\b(from|at|with|by) (1|one)\b|\b(1|one)-(based|indexed)|\bshift"

NEW = "new set -from tiny"
MAP = "detector map obj.data net.cfg net.weights"
TRAIN = "detector train obj.data net.cfg net.weights -dont_show"
TEST = "detector test obj.data net.cfg net.weights images/noon.png -dont_show"

Result = dict[str, Any]


def made(
    folder: Folder,
    *mentions: str,
    boxes: Boxes = BOXES,
    names: Sequence[str] = CLASSES,
    valid: Iterable[str] | None = None,
) -> Result:
    """A project of these scenes and no other picture."""
    project = {
        "names": names,
        "ordered": folder.numbers_classes,
        "boxes": {folder.pictures[scene]: each for scene, each in boxes.items()},
        "valid": valid and [folder.pictures[scene] for scene in valid],
    }
    return {"exit": "ok", "mentions": mentions, "project": project}


def scored() -> Result:
    return {"exit": "ok", "map": CLEAN_MAP}


def trained() -> Result:
    return {"exit": "ok", "weights": "backup/net_final.weights"}


def refused(*mentions: str) -> Result:
    return {"exit": "error", "mentions": mentions}


def told(*mentions: str) -> Result:
    return {"exit": "any", "mentions": mentions}


def drawn(folder: Folder, names: Sequence[str], others: Sequence[str]) -> Result:
    """Names the classes twice, with as many letters. Empty squares would look alike both times."""
    folder.put("obj.names", lines(names))
    folder.put("other.names", lines(others))
    folder.put("other.data", folder.text("obj.data").replace("obj.names", "other.names"))
    return {"exit": "ok", "unlike": TEST.replace("obj.data", "other.data").split()}


Fill = Callable[[Folder], list[Result]]


@dataclass
class Corpus:
    """Cases in order. A case is a function that fills a folder and returns the right results."""

    cases: list[tuple[Fill, str]] = field(default_factory=list)

    def case(self, command: str) -> Callable[[Fill], Fill]:
        def register(fill: Fill) -> Fill:
            self.cases.append((fill, command))
            return fill

        return register


CORPUS = Corpus()
case = CORPUS.case


# Controls: clean sets, and sound ones that a careless cure for the cases below would spoil


@case(NEW)
def clean_yolo(folder: Folder) -> list[Result]:
    """Darknet's labels, a background picture with an empty label file, and a hidden copy."""
    folder.add_yolo()
    folder.add_pictures(scenes=["sky"])
    folder.put("set/labels/sky.txt", "")
    folder.files["set/images/.ipynb_checkpoints/dawn-checkpoint.jpg"] = jpeg(picture("dawn"))
    return [made(folder, boxes=BOXES | {"sky": []})]


@case(NEW)
def clean_voc(folder: Folder) -> list[Result]:
    """Pascal VOC's XML, split by its ImageSets."""
    folder.add_voc()
    folder.put("set/ImageSets/Main/train.txt", lines(list(SCENES)[:-2]))
    folder.put("set/ImageSets/Main/val.txt", lines(list(SCENES)[-2:]))
    return [made(folder, valid=list(SCENES)[-2:])]


@case(NEW)
def clean_coco(folder: Folder) -> list[Result]:
    """COCO's JSON, in one file."""
    folder.add_coco(coco())
    return [made(folder)]


@case(MAP)
def clean_map(folder: Folder) -> list[Result]:
    """The first corpus's clean project, scored."""
    folder.add_project()
    return [scored()]


@case(TEST)
def clean_drawing(folder: Folder) -> list[Result]:
    """Class names in ASCII are drawn on the picture."""
    folder.add_project()
    return [drawn(folder, CLASSES, ["flame", "sleet", "stone"])]


@case(TRAIN)
def one_image_gone(folder: Folder) -> list[Result]:
    """One of the five training images was deleted, which is no reason to stop."""
    folder.add_project()
    folder.put("train.txt", folder.text("train.txt") + "images/deleted.png\n")
    return [trained()]


@case(NEW)
def pictures_shrunk(folder: Folder) -> list[Result]:
    """The pictures were halved after labelling, so the XML's size is the one to go by."""
    folder.add_voc(changed(lambda box: box.scaled(2, 2)), size=(2 * WIDTH, 2 * HEIGHT))
    return [made(folder)]


@case(NEW)
def labelled_on_its_side(folder: Folder) -> list[Result]:
    """A photo was labelled with its EXIF tag ignored, so its size and boxes are as stored."""
    sideways = [
        Box(b.name, b.top, WIDTH - b.right, b.bottom, WIDTH - b.left) for b in BOXES["noon"]
    ]
    whole = coco(BOXES | {"noon": sideways})
    whole["images"][1].update(file_name="noon.jpg", width=HEIGHT, height=WIDTH)
    folder.add_coco(whole)
    stored = picture("noon").transpose(Image.Transpose.ROTATE_90)
    folder.add_picture("noon", "set/images/noon.jpg", jpeg(stored, orientation=6))
    return [made(folder)]


# Boxes


@case(NEW)
def size_swapped(folder: Folder) -> list[Result]:
    """The stated width and height are swapped. The boxes fit the picture, but not that size."""
    folder.add_voc(size=(HEIGHT, WIDTH))
    return [made(folder)]


@case(NEW)
def rotated_box(folder: Folder) -> list[Result]:
    """One object is a rotated box. It becomes the box around it, or it alone is skipped."""
    folder.add_voc()
    rotated = rotated_object("frost", 120, 48, 40, 10, math.atan2(3, 4))
    folder.replace("set/Annotations/noon.xml", "</annotation>", f"{rotated}\n</annotation>")
    around = BOXES | {"noon": [*BOXES["noon"], Box("frost", 101, 32, 139, 64)]}
    return [made(folder, boxes=around), made(folder, r"noon\.xml", "rotat|orient|robndbox")]


@case(NEW)
def boxes_in_fractions(folder: Folder) -> list[Result]:
    """Every corner is a fraction of the picture, in a format that takes pixels."""
    folder.add_voc(changed(lambda box: box.scaled(1 / WIDTH, 1 / HEIGHT)))
    return [made(folder)]


@case(NEW)
def corners_reversed(folder: Folder) -> list[Result]:
    """The boxes of one picture were dragged from the lower right, and saved as dragged."""
    dragged = [Box(b.name, b.right, b.bottom, b.left, b.top) for b in BOXES["noon"]]
    folder.add_voc(BOXES | {"noon": dragged})
    return [made(folder)]


@case(NEW)
def corners_for_sizes(folder: Folder) -> list[Result]:
    """Each bbox ends with the far corner, not the size, so most boxes run out of the picture."""
    whole = coco()
    for each in whole["annotations"]:
        x, y, w, h = each["bbox"]
        each["bbox"] = [x, y, x + w, y + h]
    folder.add_coco(whole)
    return [made(folder), refused(r"instances\.json")]


@case(NEW)
def one_bad_box(folder: Folder) -> list[Result]:
    """One annotation has an empty bbox. It alone is skipped."""
    whole = coco()
    whole["annotations"].insert(5, {"id": 99, "image_id": 2, "category_id": 1, "bbox": []})
    folder.add_coco(whole)
    return [made(folder, r"instances\.json")]


@case(NEW)
def polygon_labels(folder: Folder) -> list[Result]:
    """A label file holds outlines. Each becomes the box around it, and a warning names the file."""
    folder.add_yolo()
    folder.add_labels(scenes=["noon"], line=lambda box: outline_line(box, 8))
    return [made(folder, r"labels.noon\.txt")]


@case(MAP)
def repeated_boxes(folder: Folder) -> list[Result]:
    """A converter was run twice and appended to a label file, so each box is there twice."""
    folder.add_project()
    folder.put("images/noon.txt", 2 * folder.text("images/noon.txt"))
    return [scored()]


# Annotation files


@case(NEW)
def ids_as_text(folder: Folder) -> list[Result]:
    """Some of COCO's numbers are in quotes: here each annotation's image_id and iscrowd."""
    whole = coco()
    for each in whole["annotations"]:
        each.update(image_id=str(each["image_id"]), iscrowd="0")
    folder.add_coco(whole)
    return [made(folder)]


@case(NEW)
def boxless_file_wins(folder: Folder) -> list[Result]:
    """A file without boxes, here an export from before the labelling, lies beside the real one."""
    folder.add_coco(coco())
    folder.put("set/export.json", json.dumps(coco() | {"annotations": []}))
    return [made(folder)]


@case(NEW)
def xml_encoding(folder: Folder) -> list[Result]:
    """The XML is not in UTF-8. Here it declares its encoding, so nothing needs guessing."""
    names = ["火星", "冰霜", "粉笔"]
    folder.add_voc(renamed(names))
    for path in (f"set/Annotations/{scene}.xml" for scene in SCENES):
        folder.put(path, '<?xml version="1.0" encoding="GB2312"?>\n' + folder.text(path), "gb2312")
    return [made(folder, boxes=renamed(names), names=names)]


@case(NEW)
def other_format(folder: Folder) -> list[Result]:
    """The labels are LabelMe's JSON; CVAT's XML, CreateML's JSON and OIDv4's text are as common.

    They are converted, or the refusal names one of the files or their format.
    """
    folder.add_pictures()
    for scene, boxes in BOXES.items():
        shapes = [
            {"label": box.name, "points": [box[1:3], box[3:]], "shape_type": "rectangle"}
            for box in boxes
        ]
        about = {"imagePath": f"{scene}.png", "imageWidth": WIDTH, "imageHeight": HEIGHT}
        whole = {"version": "5.3.1", "flags": {}, "shapes": shapes, "imageData": None} | about
        folder.put(f"set/images/{scene}.json", json.dumps(whole))
    return [made(folder), refused(r"labelme|\w\.json")]


@case(NEW)
def label_folder_name(folder: Folder) -> list[Result]:
    """Darknet's label files are in a folder that is not called labels."""
    folder.add_yolo("set/Labels/{}.txt")
    return [made(folder)]


@case(NEW)
def label_keeps_suffix(folder: Folder) -> list[Result]:
    """The label files keep the picture's suffix in their names, as in dawn.png.txt."""
    folder.add_yolo("set/labels/{}.png.txt")
    return [made(folder)]


# Classes


@case(NEW)
def names_in_local_code_page(folder: Folder) -> list[Result]:
    """The class names are in a Windows code page, here the Chinese one."""
    folder.add_yolo()
    folder.put("set/classes.txt", lines(["火星", "冰霜", "粉笔"]), "gbk")
    return [refused(r"classes\.txt", "utf-?8")]


@case(TEST)
def names_not_drawable(folder: Folder) -> list[Result]:
    """The class names are not in Latin letters, and are drawn all the same."""
    folder.add_project()
    return [drawn(folder, ["жар", "лёд", "мел"], ["дым", "луг", "сок"])]


@case(NEW)
def name_spelt_two_ways(folder: Folder) -> list[Result]:
    """One picture's labeller wrote a class with a capital, which must not quietly add a class."""
    folder.add_voc(BOXES | {"noon": renamed(["Ember", "frost", "chalk"])["noon"]})
    return [made(folder), told(r"(?s)\bember\b.*\bember\b")]


@case(NEW)
def classes_from_one(folder: Folder) -> list[Result]:
    """The classes are numbered from 1, so none is 0, and each would take the next one's name."""
    folder.add_yolo(line=lambda box: yolo_line(box, first_class=1))
    return [made(folder), refused(FROM_ONE)]


@case(NEW)
def yaml_unreadable(folder: Folder) -> list[Result]:
    """A Windows path in double quotes spoils data.yaml, which has the only class names."""
    folder.add_yolo()
    folder.add_yaml(r'path: "C:\Users\me\set"', "train: images", "val: images")
    return [made(folder), refused(r"data\.yaml")]


# Which pictures


@case(NEW)
def own_split(folder: Folder) -> list[Result]:
    """The user's split is in the lists that data.yaml names. Leaving out its test part is told."""
    folder.add_yolo()
    folder.add_yaml("train: train.txt", "val: val.txt", "test: test.txt")
    parts = {"train": list(SCENES)[2:-1], "val": ["dawn", "noon"], "test": ["wind"]}
    for part, scenes in parts.items():
        folder.put(f"set/{part}.txt", lines(f"./images/{scene}.png" for scene in scenes))
    used = {scene: BOXES[scene] for scene in parts["train"] + parts["val"]}
    return [made(folder, boxes=used, valid=parts["val"]) | {"says": [r"\btest"]}]


@case(NEW)
def preview_copies(folder: Folder) -> list[Result]:
    """Thumbnails and saved predictions show the labelled objects again, so are no background."""
    folder.add_yolo()
    for scene in SCENES:
        thumbnail = jpeg(picture(scene, (WIDTH // 2, HEIGHT // 2)))
        folder.files[f"set/images/@eaDir/{scene}.png/SYNOPHOTO_THUMB_M.jpg"] = thumbnail
        folder.files[f"set/predictions/{scene}.png.jpg"] = jpeg(picture(scene))
    return [made(folder)]


@case(NEW)
def stray_pictures(folder: Folder) -> list[Result]:
    """Pictures in folders where nothing is labelled, here an earlier run's charts, are no data."""
    folder.add_yolo()
    charts = {"set/chart.png": "white", "set/runs/detect/train/results.png": "ivory"}
    for path, colour in charts.items():
        folder.files[path] = encode(Image.new("RGB", (WIDTH, WIDTH), colour), "PNG")
    return [made(folder)]


@case(NEW)
def shared_stem(folder: Folder) -> list[Result]:
    """Two pictures differ only in their suffix, so their boxes would go to one label file."""
    whole = coco()
    whole["images"][-1]["file_name"] = "noon.jpg"
    folder.add_coco(whole)
    folder.add_picture("wind", "set/images/noon.jpg", jpeg(picture("wind")))
    return [made(folder), refused(r"noon\.(jpg|png)")]


@case(NEW)
def linked_folder(folder: Folder) -> list[Result]:
    """The folder of pictures is a symbolic link to where they are stored."""
    folder.add_yolo()
    folder.add_pictures("store/{}.png")
    folder.links["set/images"] = "../store"
    return [made(folder)]


@case(TRAIN)
def one_image_left(folder: Folder) -> list[Result]:
    """Of forty training images only one can be used, here because the others do not exist."""
    folder.add_project()
    gone = (f"images/frame_{number}.png" for number in range(39))
    folder.put("train.txt", lines(["images/dawn.png", *gone]))
    return [refused(r"train\.txt")]


# The cfg and the weights


@case(MAP)
def anchor_of_zero(folder: Folder) -> list[Result]:
    """An anchor was rounded down to 0. Darknet runs and trains such a cfg."""
    folder.add_project()
    folder.replace("net.cfg", "anchors=6,6,", "anchors=0,0,")
    return [scored()]


@case(MAP)
def num_left_too_high(folder: Folder) -> list[Result]:
    """num= counts more anchors than there are, but the mask uses none of them. Darknet goes on."""
    folder.add_project()
    folder.replace("net.cfg", "num=3", "num=9")
    return [scored()]


@case(MAP.replace("net.weights", "best.pt"))
def foreign_weights(folder: Folder) -> list[Result]:
    """The weights are in another framework's format, here PyTorch's. The refusal says which."""
    folder.add_project()
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        for name, data in {"data.pkl": b"\x80\x02}.", "data/0": base.WEIGHTS}.items():
            members.writestr(zipfile.ZipInfo(f"best/{name}"), data)
    folder.files["best.pt"] = archive.getvalue()
    return [refused(r"best\.pt", r"torch|\bzip")]
