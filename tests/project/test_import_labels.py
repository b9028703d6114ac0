"""`new` gives each image its own boxes, at the right position and with the right class names."""

import cProfile
import json
import os
import pstats
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from dusknet.formats.boxes import Boxes
from dusknet.formats.datafile import DataFile
from dusknet.formats.images import from_pillow, read_image
from dusknet.formats.labels import read_labels
from dusknet.log import WarningCounter
from dusknet.metrics.detection import MapOptions
from dusknet.tasks.detector import ValidationSet

BOX = 8, 16, 32, 48
NEW = "new set -from net.cfg"


def write_photo(path, **options):
    """Write a black image with BOX in white."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    photo = Image.new("RGB", (80, 56))
    photo.paste("white", BOX)
    photo.save(path, **options)


def voc_object(name="cat", box=BOX, difficult=0):
    keys = "xmin", "ymin", "xmax", "ymax"
    corners = "".join(f"<{key}>{value}</{key}>" for key, value in zip(keys, box, strict=True))
    flag = f"<difficult>{difficult}</difficult>"
    return f"<object><name>{name}</name>{flag}<bndbox>{corners}</bndbox></object>"


def write_voc(path, *objects, size=(80, 56), filename=""):
    header = f"<filename>{filename}</filename><size><width>{size[0]}</width>"
    header += f"<height>{size[1]}</height></size>"
    Path(path).write_text(f"<annotation>{header}{''.join(objects)}</annotation>")


def labels(path):
    return read_labels(Path(path), None, WarningCounter())


def white_box(pixels):
    return Image.fromarray(pixels[..., 0] > 127).getbbox()


@pytest.fixture(autouse=True)
def two_cats(project):
    for name in "train/a", "val/a":
        write_photo(f"set/{name}.png")
        write_voc(f"set/{name}.xml", voc_object())


@pytest.mark.parametrize("suffix", ["jpg", "padded.jpg", "png", "tif", "xmp.jpg", "xmp.padded.jpg"])
def test_boxes_follow_every_orientation(run, suffix):
    """A labelling tool may or may not apply the orientation. The annotated size tells which."""
    photos = []
    for orientation, tool_turns in [*product(range(1, 9), [True]), *product(range(5, 9), [False])]:
        photos.append(path := Path(f"set/train/{orientation}{tool_turns}.{suffix}"))
        if "xmp" in suffix:
            write_photo(path)
            xmp = b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="%d"/>' % orientation
            segment = b"\xff\xe1" + (len(xmp) + 2).to_bytes(2, "big") + xmp
            path.write_bytes(b"\xff\xd8" + segment + path.read_bytes()[2:])
        else:
            (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
            write_photo(path, exif=exif)
        if "padded" in suffix:
            path.write_bytes(path.read_bytes() + b"\0")
        size, box = (80, 56), BOX
        if tool_turns and ("xmp" not in suffix or orientation > 4):
            shown = ImageOps.exif_transpose(Image.open(path))
            size, box = shown.size, white_box(np.asarray(shown))
        write_voc(path.with_suffix(".xml"), voc_object(box=box), size=size)
    assert run(NEW).err == ""
    for path in photos:
        pixels = read_image(path)
        ((x, y, w, h),) = labels(path.with_suffix(".txt"))[:, :4] * np.tile(pixels.shape[1::-1], 2)
        corners = x - w / 2, y - h / 2, x + w / 2, y + h / 2
        assert corners == pytest.approx(white_box(pixels), abs=0.01), path
        assert white_box(from_pillow(Image.open(path))) == white_box(pixels)


def test_difficult_objects_are_neither_missed_nor_false(run):
    hard = voc_object(box=(40, 0, 80, 28), difficult=1)
    write_photo("set/val/b.png")
    write_voc("set/val/b.xml", voc_object(), hard)
    assert run(NEW).err == ""
    validation = ValidationSet(DataFile("set/set.data"), ["cat"])
    regular = [0.25, 4 / 7, 0.3, 4 / 7]

    class Scripted:
        batch_size = 1

        def __init__(self, *extra):
            self.script = iter([[regular], [*extra, regular]])

        def predict(self, images, options):
            boxes = next(self.script)
            scores = np.linspace(0.9, 0.8, len(boxes), dtype=np.float32)
            ids = np.arange(len(boxes))
            return [Boxes(np.float32(boxes), scores, 0 * ids, ids, (80, 56))]

    def score(*extra):
        return validation.compute_map(Scripted(*extra), MapOptions()).value

    assert score() == score([0.75, 0.25, 0.5, 0.5]) == 1
    assert score([0.75, 0.75, 0.5, 0.5]) < 1


@pytest.mark.parametrize("with_filename", [True, False])
def test_an_image_whose_name_is_anothers_stem_keeps_its_boxes(run, with_filename):
    for image, name in ("dog.png", "dog"), ("dog.png.jpg", "cat"):
        write_photo(f"set/train/{image}")
        write_voc(f"set/train/{image}.xml", voc_object(name), filename=image * with_filename)
    assert run(NEW).err == ""
    assert labels("set/train/dog.txt")[:, 4].tolist() == [1]
    assert labels("set/train/dog.png.txt")[:, 4].tolist() == [0]


def test_a_label_file_that_two_images_could_share_is_refused(run):
    write_photo("set/train/a.jpg")
    result = run(NEW)
    assert result.code == 1 and "a.xml: could label set/train/a.jpg or" in result.err
    assert not list(Path("set").rglob("*.txt"))


def test_frames_of_one_name_take_the_nearest_annotations(run):
    for number in range(4):
        write_photo(f"set/train/{number}/images/frame.png")
        document = {
            "images": [{"id": 0, "file_name": "frame.png"}],
            "annotations": [{"image_id": 0, "category_id": 0, "bbox": [0, 0, 8 + 8 * number, 9]}],
            "categories": [{"id": 0, "name": "cat"}],
        }
        Path(f"set/train/{number}/boxes.json").write_text(json.dumps(document))
    assert run(NEW).err == ""
    widths = [labels(f"set/train/{number}/images/frame.txt")[0, 2] for number in range(4)]
    assert widths == pytest.approx([0.1, 0.2, 0.3, 0.4])


def test_frames_of_one_name_take_work_in_proportion_to_their_number(run):
    """Count the function calls, which do not depend on the machine's load as a time would."""
    calls = []
    for count in 10, 100, 200:
        for number in range(count):
            write_photo(f"set/{number}/frame.png")
            write_voc(f"set/{number}/frame.xml", voc_object())
        with cProfile.Profile() as profile:
            assert run(f"{NEW} -name n{count}").code == 0
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[2] < 2.1 * calls[1]


@pytest.mark.parametrize("flag", ["", "-names set/data.yaml"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"nc: 2\nnames: [cat, dog\nval: x", "data.yaml:3: is not valid YAML"),
        (b"names:\n  1: cat\n  2: dog", "data.yaml: needs `names:` with"),
        (b"# caf\xe9\nnames: [cat, caf\xe9]", "data.yaml:2: 'names: [cat, caf?]' is not UTF-8"),
    ],
)
def test_broken_names_are_refused(run, flag, text, cause):
    Path("set/data.yaml").write_bytes(text)
    result = run(f"{NEW} {flag}")
    assert result.code == 1 and cause in result.err


def test_only_the_names_in_yaml_files_matter(run):
    Path("set/data.yaml").write_bytes(b"# caf\xe9\nnames: [dog, cat]")
    Path("set/template.yaml").write_text("{{ not: [yaml")
    assert run(NEW).err == "" and Path("set/set.names").read_text() == "dog\ncat\n"


def test_names_may_come_through_a_data_file(run):
    Path("obj.names").write_text("dog\ncat\n")
    assert run(f"{NEW} -names obj.data").err == ""
    assert Path("set/set.names").read_text() == "dog\ncat\n"


def test_an_image_that_no_list_could_name_is_refused(run):
    try:
        write_photo(os.fsdecode(b"set/train/caf\xe9.png"))
        write_voc(os.fsdecode(b"set/train/caf\xe9.xml"), voc_object())
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only Unicode names")
    result = run(NEW)
    assert result.code == 1 and "its name is not UTF-8" in result.err
