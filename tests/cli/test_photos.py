"""Photos as devices save them, through label import, the training cache and detection."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.photos import encode, encode_tiff

import dusknet
from dusknet.data.cache import ImageCache
from dusknet.data.datasets import read_labelled_images

SURE = 0.75  # Weaker detections come and go with compression.


def grey(pixels):
    return np.array(Image.fromarray(pixels).convert("L"))


def hide_right_half(pixels):
    alpha = np.zeros_like(pixels[..., 0])
    alpha[:, : alpha.shape[1] // 2] = 255
    return np.dstack([pixels, alpha])


# A rotated photo is stored on its side, with the orientation 6 to turn it upright.
SAVERS = {
    "IMG_0001.HEIC": lambda x: encode(np.rot90(x), "HEIF", 6),
    "web.avif": lambda x: encode(np.rot90(x), "AVIF", 6),
    "thermal.tif": lambda x: encode(np.rot90(grey(x)).astype(np.uint16) * 4 + 7600, "TIFF", 6),
    "band.tif": lambda x: encode(grey(x).astype(np.float32) / 255, "TIFF"),
    "render.tif": lambda x: encode_tiff(x / 255),
    "12-bit.tif": lambda x: encode_tiff(x.astype(np.uint16) * 16),
}


def test_imported_boxes_cover_their_objects_in_the_training_images(project, run):
    pixels = np.zeros((56, 80, 3), np.uint8)
    pixels[16:48, 8:32] = 255
    box = "<xmin>8</xmin><ymin>16</ymin><xmax>32</xmax><ymax>48</ymax>"
    for split, savers in ("train", SAVERS), ("val", {"a.png": lambda x: encode(x, "PNG")}):
        (folder := Path("set", split)).mkdir(parents=True)
        for name, save in savers.items():
            (folder / name).write_bytes(save(pixels))
            label = f"<annotation><object><name>cat</name><bndbox>{box}</bndbox></object>"
            (folder / name).with_suffix(".xml").write_text(f"{label}</annotation>")
    assert run("new set -from net.cfg").err == ""
    data = read_labelled_images(Path("set/set_train.txt"), 1)
    assert sorted(path.name for path in data.images) == sorted(SAVERS)
    with closing(ImageCache(data, (3, 64, 64), 0)) as cache:
        for source in cache.fetch([*range(len(data))]):
            assert np.abs(source.pixels.astype(int) - pixels).mean() < 1
            assert source.truth[0, :4] == pytest.approx([0.25, 4 / 7, 0.3, 4 / 7], abs=1e-4)


def test_a_folders_heic_photos_are_not_passed_over(project, run):
    Path("phone").mkdir()
    with Image.open("images/0.png") as photo:
        Path("phone/IMG_0001.JPG").write_bytes(encode(photo, "JPEG"))
        Path("phone/IMG_0002.HEIC").write_bytes(encode(photo, "HEIF"))
    assert run("detector test obj.data net.cfg net.weights phone -out found.json").code == 0
    assert len(json.loads(Path("found.json").read_text())) == 2


def test_a_trained_detector_finds_the_same_objects(reference_data):
    model = dusknet.load(
        *(reference_data / f"data/models/yolo-fastest-1.1.{end}" for end in ("cfg", "weights"))
    )
    with Image.open(reference_data / "data/photos/person.jpg") as photo:
        pixels = np.array(photo.convert("L").convert("RGB"))
    want = model.detect(pixels, thresh=SURE)
    assert len(want) >= 2
    for name, save in SAVERS.items():
        found = model.detect(save(pixels))
        for box, class_id in zip(want.boxes, want.class_ids, strict=True):
            assert np.abs(found.boxes[found.class_ids == class_id] - box).max(1).min() < 8, name
    shown = model.detect(encode(hide_right_half(pixels), "PNG"), thresh=SURE)
    middle = pixels.shape[1] / 2
    assert len(shown) and shown.boxes[:, 0].max() < middle < want.boxes[:, 0].max()
