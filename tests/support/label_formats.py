"""Writers of each label format. They take a folder, a list of photos, and the class names."""

import csv
import json
import math
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image


class Photo(NamedTuple):
    name: str
    size: tuple[int, int]
    boxes: list[tuple]
    """Each box's class name, left, top, right and bottom, in pixels."""

    @property
    def stem(self):
        return Path(self.name).stem


def put(path, text, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding)


def write_images(folder, photos):
    """Write a plain image for each photo. Its name decides its colour, so that all differ."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for photo in photos:
        colour = np.random.default_rng([*photo.name.encode()]).integers(256, size=3)
        Image.new("RGB", photo.size, tuple(colour.tolist())).save(Path(folder, photo.name))


def list_boxes(dataset, image, size):
    """Return an image's boxes in the form that `Photo` has."""
    rows = (dataset.labels[image] * [*size, *size, 1]).tolist()
    return [
        (dataset.names[int(n)], x - w / 2, y - h / 2, x + w / 2, y + h / 2)
        for x, y, w, h, n in rows
    ]


def assert_same_boxes(dataset, photos):
    images = {image.name: image for image in dataset.train + dataset.valid}
    assert sorted(images) == sorted(photo.name for photo in photos)
    for photo in photos:
        found = list_boxes(dataset, images[photo.name], photo.size)
        assert [box[0] for box in found] == [box[0] for box in photo.boxes], photo.name
        corners = ([box[1:] for box in boxes] for boxes in (found, photo.boxes))
        np.testing.assert_allclose(*corners, atol=1, err_msg=photo.name)


def write_darknet(folder, photos, names, shape="box"):
    put(folder / "classes.txt", "\n".join(names))
    for photo in photos:
        lines = []
        for name, left, top, right, bottom in photo.boxes:
            x, y, w, h = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
            diamond = [(left, y), (x, top), (right, y), (x, bottom)]
            pairs = {"box": [(x, y), (w, h)], "rotated": diamond, "outline": [*diamond, (x, y)]}
            numbers = (np.array(pairs[shape]) / photo.size).ravel()
            lines.append(f"{names.index(name)} " + " ".join(f"{n:.6f}" for n in numbers))
        put(folder / f"labels/{photo.stem}.txt", "\n".join(lines))


def write_oid(folder, photos, names):
    for photo in photos:
        lines = (" ".join(map(str, box)) for box in photo.boxes)
        put(folder / f"images/Label/{photo.stem}.txt", "\n".join(lines))


def write_coco(folder, photos, names, file="instances.json"):
    boxes = [
        {"image_id": n, "category_id": names.index(name) + 1, "bbox": [x, y, right - x, bottom - y]}
        for n, photo in enumerate(photos)
        for name, x, y, right, bottom in photo.boxes
    ]
    document = {
        "images": [
            {"id": n, "file_name": photo.name, "width": photo.size[0], "height": photo.size[1]}
            for n, photo in enumerate(photos)
        ],
        "annotations": [box | {"id": n, "iscrowd": 0} for n, box in enumerate(boxes)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(names, 1)],
    }
    put(folder / file, json.dumps(document))


def _tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def write_voc(folder, photos, names, rotated=False, encoding="utf-8"):
    for photo in photos:
        size = _tags(width=photo.size[0], height=photo.size[1])
        parts = [_tags(filename=escape(photo.name), size=size)]
        for name, left, top, right, bottom in photo.boxes:
            shape = _tags(bndbox=_tags(xmin=left, ymin=top, xmax=right, ymax=bottom))
            if rotated:  # A quarter turn swaps the width and the height.
                centre = _tags(cx=(left + right) / 2, cy=(top + bottom) / 2, angle=math.pi / 2)
                shape = _tags(robndbox=centre + _tags(w=bottom - top, h=right - left))
            parts.append(_tags(object=_tags(name=escape(name)) + shape))
        text = f'<?xml version="1.0" encoding="{encoding}"?>\n' + _tags(annotation="\n".join(parts))
        put(folder / f"Annotations/{photo.stem}.xml", text, encoding)


def write_cvat(folder, photos, names):
    labels = "".join(_tags(label=_tags(name=escape(name))) for name in names)
    parts = [_tags(version=1.1, meta=_tags(task=_tags(labels=labels)))]
    for name, (width, height), boxes in photos:
        parts.append(f'<image name={quoteattr(name)} width="{width}" height="{height}">')
        for label, *corners in boxes:
            place = 'xtl="{}" ytl="{}" xbr="{}" ybr="{}"'.format(*corners)
            parts.append(f"<box label={quoteattr(label)} {place}/>")
        parts.append("</image>")
    put(folder / "annotations.xml", _tags(annotations="\n".join(parts)))


def write_labelme(folder, photos, names):
    for photo in photos:
        shapes = [
            {"label": box[0], "points": [box[1:3], box[3:]], "shape_type": "rectangle"}
            for box in photo.boxes
        ]
        size = {"imageWidth": photo.size[0], "imageHeight": photo.size[1]}
        document = {"shapes": shapes, "imagePath": photo.name} | size
        put(folder / f"images/{photo.stem}.json", json.dumps(document))


def write_createml(folder, photos, names):
    def describe(name, left, top, right, bottom):
        centre = {"x": (left + right) / 2, "y": (top + bottom) / 2}
        size = {"width": right - left, "height": bottom - top}
        return {"label": name, "coordinates": centre | size}

    images = [{"image": p.name, "annotations": [describe(*box) for box in p.boxes]} for p in photos]
    put(folder / "images/_annotations.createml.json", json.dumps(images))


def write_label_studio(folder, photos, names):
    tasks = []
    for name, (width, height), boxes in photos:
        results = []
        for number, (label, left, top, right, bottom) in enumerate(boxes):
            value = {"x": 100 * left / width, "width": 100 * (right - left) / width}
            value |= {"y": 100 * top / height, "height": 100 * (bottom - top) / height}
            value |= {"rotation": 0, "rectanglelabels": [label]}
            size = {"original_width": width, "original_height": height}
            results.append({"id": f"r{number}", "type": "rectanglelabels", "value": value} | size)
        data = {"image": f"/data/upload/1/0a1b2c3d-{quote(name)}"}
        tasks.append({"data": data, "annotations": [{"result": results}]})
    put(folder / "project-1.json", json.dumps(tasks))


def write_csv(folder, photos, names, delimiter=",", decimal=".", encoding="utf-8"):
    with (folder / "boxes.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(["filename", "class", "xmin", "ymin", "xmax", "ymax"])
        for photo in photos:
            for name, *corners in photo.boxes or [[""]]:
                writer.writerow(
                    [photo.name, name, *(str(n).replace(".", decimal) for n in corners)]
                )


WRITERS = {
    "darknet": write_darknet,
    "darknet outlines": partial(write_darknet, shape="outline"),
    "darknet rotated": partial(write_darknet, shape="rotated"),
    "oid": write_oid,
    "coco": write_coco,
    "voc": write_voc,
    "voc rotated": partial(write_voc, rotated=True),
    "voc gb18030": partial(write_voc, encoding="gb18030"),
    "cvat": write_cvat,
    "labelme": write_labelme,
    "createml": write_createml,
    "label studio": write_label_studio,
    "csv": write_csv,
    "csv from a spreadsheet": partial(write_csv, delimiter=";", decimal=",", encoding="utf-8-sig"),
}

NAMES = ["cat", "dog", "eel"]


def make_photos(count=10, first=0, names=NAMES):
    """Return photos of 200 x 120 pixels with two boxes each, which lie all over the image."""
    photos = []
    for number in range(first, first + count):
        rng, boxes = np.random.default_rng(number), []
        for index in range(2):
            width, height = rng.integers(20, 50, 2).tolist()
            x, y = rng.integers(0, (200 - width, 120 - height)).tolist()
            boxes.append((names[(number + index) % len(names)], x, y, x + width, y + height))
        photos.append(Photo(f"p{number}.png", (200, 120), boxes))
    return photos


def write_set(form, photos, folder="set", names=NAMES):
    write_images(Path(folder, "images"), photos)
    WRITERS[form](Path(folder), photos, names)


def change_boxes(photos, change):
    return [photo._replace(boxes=[change(*box) for box in photo.boxes]) for photo in photos]
