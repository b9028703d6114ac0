import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from support.projects import cfg_text, edit

import dusknet
from dusknet import Network
from dusknet.formats.labels import read_labels
from dusknet.log import WarningCounter

NAMES = ["red", "green"]


def labels(path):
    return read_labels(Path(path), None, WarningCounter())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def unlabelled(project):
    """Remove the label files, and return each image's class id and corners."""
    boxes = []
    for number in range(6):
        ((x, y, w, h, class_id),) = labels(path := Path(f"images/{number}.txt")).tolist()
        boxes.append(
            (int(class_id), 80 * (x - w / 2), 60 * (y - h / 2), 80 * (x + w / 2), 60 * (y + h / 2))
        )
        path.rename(f"{number}.original")
    return boxes


@pytest.mark.parametrize("preset", ["tiny", "tiny_xnor", "net.cfg"])
def test_darknet_labels(project, run, preset):
    shutil.copy("obj.names", "images/classes.txt")
    before = contents("images")
    result = run(f"new images -from {preset}")
    assert (result.code, result.err) == (0, "") and before.items() <= contents("images").items()
    train, valid = (Path(f"images/images_{s}.txt").read_text().split() for s in ("train", "valid"))
    assert sorted(train + valid) == [f"{n}.png" for n in range(6)]
    assert {int(name[0]) % 2 for name in valid} == {int(name[0]) % 2 for name in train} == {0, 1}
    net = Network.from_cfg("images/images.cfg")
    head, s = net.layers[-1], net.settings
    assert (head.options.classes, s.max_batches) == (2, 2000)
    assert head.list_own_anchors()[0] == pytest.approx([0.35 * s.width, 0.4 * s.height], rel=1e-3)
    assert run(result.out.splitlines()[-2].removeprefix("  dusknet")).code == 0
    before = contents("images")
    assert run("new images").code == 0 and contents("images") == before
    assert "another -name" in run("new images -from nano").err


def test_coco(unlabelled, run):
    boxes = [
        {"image_id": n, "category_id": 7 + 2 * class_id, "bbox": [x, y, right - x, bottom - y]}
        for n, (class_id, x, y, right, bottom) in enumerate(unlabelled)
    ]
    document = {
        "images": [
            {"id": n, "file_name": f"C:\\old\\{n}.png", "width": 80, "height": 60} for n in range(6)
        ],
        "annotations": [*boxes, boxes[0] | {"iscrowd": 1, "id": 99}],
        "categories": [
            {"id": 0, "name": "all"},
            {"id": 9, "name": "green", "supercategory": "all"},
            {"id": 7, "name": "red"},
        ],
    }
    Path("images/all.json").write_text(json.dumps(document), "utf-8-sig")
    assert "all.json: the box 'red' in 0.png is a crowd" in run("new images").err
    assert Path("images/images.names").read_text().split() == NAMES
    for n in range(6):
        assert labels(f"images/{n}.txt") == pytest.approx(labels(f"{n}.original"), abs=1e-5)


def test_voc(unlabelled, run):
    Path("images/Annotations").mkdir()
    for n, (class_id, *corners) in enumerate(unlabelled):
        box = "".join(
            f"<{k}>{v}</{k}>"
            for k, v in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
        )
        one = f"<object><name>{NAMES[class_id]}</name><bndbox>{box}</bndbox></object>"
        Path(f"images/Annotations/{n}.xml").write_text(f"<annotation>{one}</annotation>")
    for folder in "ImageSets/Main", "SegmentationClass":
        Path("images", folder).mkdir(parents=True)
    Path("images/ImageSets/Main/val.txt").write_text("2\n4\n")
    shutil.copy("images/0.png", "images/SegmentationClass")
    Path("images/data.yaml").write_text("names:\n  1: green\n  0: red\n")
    assert "warning" not in run("new images").err
    assert Path("images/images_valid.txt").read_text().split() == ["2.png", "4.png"]
    Path("swapped.names").write_text("green\nred")
    assert run("new images -name b -names swapped.names").code == 0
    assert labels("images/b_converted/0.txt")[0, 4] == 1
    for n in range(6):
        assert labels(f"images/{n}.txt") == pytest.approx(labels(f"{n}.original"), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{\n"images": [', "a.json:2: is not valid JSON"),
        ("a.json", '{"images": [{}], "annotations": [], "categories": []}', "lacks 'file_name'"),
        ("0.xml", "<annotation>\n<object>", "0.xml:2: is not valid XML"),
        ("notes.json", "[]", "holds no boxes"),
    ],
)
def test_bad_annotations_write_nothing(unlabelled, run, name, text, cause):
    Path("images", name).write_text(text)
    before = contents("images")
    assert cause in run("new images").err and contents("images") == before


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_on_an_unturned_photo_turn_with_it(project, run, orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", (80, 60)).save("images/0.png", exif=exif)
    photo = Image.open("images/0.png")
    photo.paste("red", (10, 20, 30, 50))
    Path("images/0.txt").unlink()
    box = "<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>30</xmax><ymax>50</ymax></bndbox>"
    size = "<size><width>80</width><height>60</height></size>"
    Path("images/0.png.xml").write_text(
        f"<annotation>{size}<object><name>red</name>{box}</object></annotation>"
    )
    assert run("new images -names obj.names").err == ""
    ((x, y, w, h, _),) = labels("images/0.txt") * [60, 80, 60, 80, 1]
    want = ImageOps.exif_transpose(photo).getbbox()
    assert (x - w / 2, y - h / 2, x + w / 2, y + h / 2) == pytest.approx(want, abs=1e-3)


def test_no_anchor_is_left_out_of_the_masks(project, run):
    edit(
        project / "net.cfg",
        "anchors=10,10, 24,16\nnum=2",
        "anchors=22,13, 40,9, 9,30\nnum=3\nmask=1,2",
    )
    assert (
        "100% of its boxes fit an anchor best that is in no mask"
        in run("check obj.data net.cfg").out
    )
    run("new images -from net.cfg")
    assert Network.from_cfg("images/images.cfg").layers[-1].mask.tolist() == [0, 1]


def test_folders_that_name_the_splits(project, run):
    for number, split in enumerate(["train", "train", "train", "val2017", "val2017", "test"]):
        for folder, suffix in ("images", "png"), ("labels", "txt"):
            Path("set", folder, split).mkdir(parents=True, exist_ok=True)
            shutil.copy(f"images/{number}.{suffix}", f"set/{folder}/{split}")
    assert "classes are numbered" in run("new set").err
    assert Path("set/set_valid.txt").read_text().split() == [
        f"images/val2017/{n}.png" for n in (3, 4)
    ]
    assert len(Path("set/set_train.txt").read_text().split()) == 3


def test_a_region_network_that_was_left_set_for_testing(project, run):
    net = "[net] width=64 height=32 channels=3 batch=1 policy=steps steps=5 scales=.1 burn_in=1000"
    text = cfg_text(net, "[conv] filters=25 stride=8", "[region] classes=20 num=1 anchors=1,1")
    Path("old.cfg").write_text(f"# Mine\n{text}")
    assert run("new images -from old.cfg").code == 0
    made = Network.from_cfg("images/images.cfg")
    assert np.allclose(made.layers[-1].list_own_anchors(), [[0.35 * 8, 0.4 * 4]])
    assert (made.settings.batch, made.settings.steps, made.settings.burn_in) == (
        64,
        (1600, 1800),
        200,
    )
    assert Path("images/images.cfg").read_text().startswith("# Mine\n")


def test_folders_of_classes(classifier_project, run):
    assert run("new classification -from classifier -name p").code == 0
    assert run("check classification/p.data classification/p.cfg").code == 0
    model = dusknet.load("classification/p.cfg", names="classification/p.names")
    assert {each.name for each in model.classify("classification/red/0.png")} == {
        "red",
        "green",
        "blue",
    }
