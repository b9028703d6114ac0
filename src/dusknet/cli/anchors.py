"""`detector calc_anchors`."""

import numpy as np

from dusknet.data.dataset import read_labelled_images
from dusknet.errors import DusknetError
from dusknet.formats.datafile import DataFile
from dusknet.formats.files import write_text
from dusknet.metrics.anchors import fit_anchors

_WIDEST_GRID = 32  # a smaller "width" is in cells, for [region], and needs decimals


def calc_anchors(
    data: str,
    *,
    num_of_clusters: int = 5,
    width: int | None = None,
    height: int | None = None,
    seed: int | None = None,
) -> None:
    if width is None or height is None:
        raise DusknetError("calc_anchors needs the network's size, as in -width 416 -height 416")
    data_file = DataFile(data)
    classes, listing = data_file.options.classes, data_file.file("train")
    images = read_labelled_images(listing, classes)
    truth = np.concatenate(images.labels)
    if len(truth) < num_of_clusters:
        raise DusknetError(
            f"has {len(truth)} boxes, too few for {num_of_clusters} anchors", listing
        )
    print(f" num_of_clusters = {num_of_clusters}, width = {width}, height = {height}")
    print(f" read {len(truth)} boxes from {len(images)} images\n")

    sizes = truth[:, 2:4] * np.array([width, height])
    anchors, mean_iou = fit_anchors(sizes, num_of_clusters, np.random.default_rng(seed))
    counts = np.bincount(truth[:, 4].astype(np.int64), minlength=classes or 0)
    counters = f"counters_per_class = {', '.join(map(str, counts))}"
    number = "3.0f" if width > _WIDEST_GRID else ".4f"
    anchors = anchors.clip(1 if width > _WIDEST_GRID else 1e-4)  # a cfg takes no anchor of 0
    pairs = ", ".join(f"{w:{number}},{h:{number}}" for w, h in anchors)
    write_text("counters_per_class.txt", counters)
    write_text("anchors.txt", pairs)
    print(f"{counters}\n\n avg IoU = {100 * mean_iou:.2f} % \n")
    print(f"Saving anchors to the file: anchors.txt \nanchors = {pairs}")
