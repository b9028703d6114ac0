"""Time `dusknet new` on a large set of images with ten random boxes each, as COCO or as VOC."""

import io
import json
import resource
import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from time import perf_counter

from PIL import Image

_WIDTH, _HEIGHT, _BOXES, _CLASSES = 640, 480, 10, 80


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("form", choices=["coco", "voc"])
    parser.add_argument("--images", type=int, default=100_000)


def measure(form: str, images: int) -> None:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_images(folder / "images", images)
        (write_coco if form == "coco" else write_voc)(folder / "annotations", images)
        start = perf_counter()
        subprocess.run([sys.executable, "-m", "dusknet", "new", folder], check=True)
        seconds, peak = perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{images} images: {seconds:.1f} s, peak resident memory {peak.ru_maxrss // 1024} MiB")


def write_images(folder: Path, images: int) -> None:
    """Write one picture many times. A comment makes each file differ from the others."""
    folder.mkdir()
    Image.new("RGB", (_WIDTH, _HEIGHT)).save(file := io.BytesIO(), "JPEG", comment=b"#" * 12)
    for number in range(images):
        (folder / f"{number}.jpg").write_bytes(file.getvalue().replace(b"#" * 12, b"%12d" % number))


def write_coco(folder: Path, images: int) -> None:
    """Write the boxes one at a time, because the measured process inherits this one's peak."""
    folder.mkdir()
    listed = [
        {"id": n, "file_name": f"{n}.jpg", "width": _WIDTH, "height": _HEIGHT}
        for n in range(images)
    ]
    categories = [{"id": n + 1, "name": f"kind{n}"} for n in range(_CLASSES)]
    with (folder / "instances.json").open("w") as file:
        file.write(json.dumps({"images": listed, "categories": categories})[:-1])
        for image in range(images):
            for number, (class_id, x, y, w, h) in enumerate(_draw_boxes(image), image * _BOXES):
                box = {"id": number, "image_id": image, "category_id": class_id + 1}
                rest = {"bbox": [x, y, w, h], "area": w * h, "iscrowd": 0, "segmentation": []}
                file.write((", " if number else ', "annotations": [') + json.dumps(box | rest))
        file.write("]}")


def write_voc(folder: Path, images: int) -> None:
    folder.mkdir()
    size = f"<size><width>{_WIDTH}</width><height>{_HEIGHT}</height><depth>3</depth></size>"
    for image in range(images):
        objects = "".join(
            f"<object><name>kind{class_id}</name><pose>Unspecified</pose><truncated>0</truncated>"
            f"<difficult>0</difficult><bndbox><xmin>{x:.0f}</xmin><ymin>{y:.0f}</ymin>"
            f"<xmax>{x + w:.0f}</xmax><ymax>{y + h:.0f}</ymax></bndbox></object>\n"
            for class_id, x, y, w, h in _draw_boxes(image)
        )
        text = f"<annotation><filename>{image}.jpg</filename>{size}\n{objects}</annotation>\n"
        (folder / f"{image}.xml").write_text(text)


def _draw_boxes(image: int) -> Iterator[tuple[int, float, float, float, float]]:
    rng = Random(image)
    for _ in range(_BOXES):
        w, h = rng.uniform(8, 300), rng.uniform(8, 300)
        x, y = rng.uniform(0, _WIDTH - w), rng.uniform(0, _HEIGHT - h)
        yield rng.randrange(_CLASSES), round(x, 2), round(y, 2), round(w, 2), round(h, 2)
