"""The commands that examine a data set: `check` and `detector calc_anchors`. They need no torch."""

import logging
from collections import Counter
from pathlib import Path

import numpy as np

from dusknet.data.datasets import read_labelled_images
from dusknet.errors import DusknetError
from dusknet.formats.datafile import DataFile
from dusknet.formats.images import write_image
from dusknet.formats.writing import write_text
from dusknet.log import replace_controls
from dusknet.metrics.anchors import fit_anchors
from dusknet.project.check.project import BoxSizes, ProjectCheck

# A -width this small means a [region] layer's grid cells, not pixels, so anchors get decimals.
_WIDEST_GRID = 32


def check(data: str, cfg: str, weights: str | None = None, *, decode: bool = False) -> None:
    report = ProjectCheck(data, cfg, weights, decode)
    stem = f"check_{Path(cfg).name.partition('.')[0]}"
    if report.splits:
        print(*_format_class_table(report), "", sep="\n")
    if report.box_sizes:
        print(*_format_size_table(report.box_sizes), "", sep="\n")
    if sheet := report.draw_samples():
        write_image(f"{stem}.jpg", sheet)
        print(f"Wrote {stem}.jpg, with some of the labelled images")

    findings = sorted(report.findings.items, key=lambda each: each.level != logging.ERROR)
    lines = [
        f"{'error' if level == logging.ERROR else 'warning'}: {text}" for level, text in findings
    ]
    for (level, _), line in zip(findings, lines, strict=True):
        if level > logging.DEBUG:
            print(replace_controls(line))
    counts = Counter(level for level, _ in findings)
    if counts[logging.DEBUG]:
        write_text(f"{stem}.txt", "".join(f"{line}\n" for line in lines))
        print(f"Wrote {stem}.txt, with all of them")
    errors, warnings = counts[logging.ERROR], counts[logging.WARNING] + counts[logging.DEBUG]
    print(f"Errors: {errors}. Warnings: {warnings}.")
    if errors:
        raise DusknetError("this project cannot be trained as it is")


def _format_class_table(report: ProjectCheck) -> list[str]:
    splits, classes = report.splits, len(report.names)
    counts = [np.bincount(each.classes, minlength=classes) for each in splits.values()]
    rows = [
        ("", *splits),
        ("images", *(len(each.images) for each in splits.values())),
        *zip((f"{n} {name}" for n, name in enumerate(report.names)), *counts, strict=True),
    ]
    width = max(len(row[0]) for row in rows)
    return [name.ljust(width) + "".join(f"{cell:>9}" for cell in cells) for name, *cells in rows]


def _format_size_table(sizes: BoxSizes) -> list[str]:
    small, median, large = (f"{width:.0f} x {height:.0f}" for width, height in sizes.sides)
    pairs = zip(sizes.anchors, sizes.box_counts, strict=True)
    return [
        f"Boxes in the input's pixels: median {median}, and nine in ten from {small} to {large}",
        f"Mean IoU with the best anchor: {sizes.mean_iou:.1%}",
        *(f"{w:6.0f} x {h:<4.0f} is best for {count} boxes" for (w, h), count in pairs),
    ]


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
    classes, listing = data_file.options.classes, data_file.find_file("train")
    images = read_labelled_images(listing, classes)
    truth = np.concatenate(images.labels)
    if len(truth) < num_of_clusters:
        cause = f"has {len(truth)} boxes, too few for {num_of_clusters} anchors"
        raise DusknetError(cause, listing)
    print(f" num_of_clusters = {num_of_clusters}, width = {width}, height = {height}")
    print(f" read {len(truth)} boxes from {len(images)} images\n")

    sizes = truth[:, 2:4] * np.array([width, height])
    anchors, mean_iou = fit_anchors(sizes, num_of_clusters, np.random.default_rng(seed))
    counts = np.bincount(truth[:, 4].astype(np.int64), minlength=classes or 0)
    counters = f"counters_per_class = {', '.join(map(str, counts))}"
    number = "3.0f" if width > _WIDEST_GRID else ".4f"
    anchors = anchors.clip(1 if width > _WIDEST_GRID else 1e-4)  # An anchor of 0 is invalid.
    pairs = ", ".join(f"{w:{number}},{h:{number}}" for w, h in anchors)
    write_text("counters_per_class.txt", counters)
    write_text("anchors.txt", pairs)
    print(f"{counters}\n\n avg IoU = {100 * mean_iou:.2f} % \n")
    print(f"Saving anchors to the file: anchors.txt \nanchors = {pairs}")
