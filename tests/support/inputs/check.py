"""Checking a command's outcome against the right results of a case in folder_cases.py.

A made project is read through its .data file, wherever that puts the lists, pictures and labels.
"""

from __future__ import annotations

import os
import re
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from support.commands import Result

IMAGES_SEEN = 32
PIXELS = 1.0

Box = Sequence[Any]
"""A class name, then left, top, right and bottom in pixels."""


class Wrong(Exception):
    """How a run differs from a right result."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Wrong(otherwise)


def contents(folder: Path) -> dict[Path, bytes]:
    paths = (Path(home, name) for home, _, names in os.walk(folder) for name in names)
    return {path: path.read_bytes() for path in paths if path.is_file()}


def lines_of(path: Path) -> list[str]:
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return [line.strip() for line in lines if line.strip()]


class Run:
    """One command, and what it left in the working directory."""

    def __init__(self, command: Sequence[str], dusknet: Callable[..., Result]) -> None:
        folder = self.folder = Path.cwd()
        self.dusknet, self.before = dusknet, contents(folder)
        done = dusknet(*command)
        self.code, self.messages, self.output = done.code, done.err, done.out + done.err
        self.after = contents(folder)
        self.written = self.after.keys() - self.before.keys()

    def check(self, right: dict[str, Any]) -> None:
        last_words = self.output.strip().rpartition("\n")[2]
        for path, data in self.before.items():
            require(self.after.get(path) == data, f"changes {self.short(path)}")
        if right["exit"] == "ok":
            require(self.code == 0, f"refuses: {last_words}")
        elif right["exit"] == "error":
            require(self.code > 0, "does not refuse")
            for path in self.written:
                require(path.suffix not in (".data", ".weights"), f"leaves {self.short(path)}")
        if "project" in right:
            MadeProject(self).check(right["project"])
        if "map" in right:
            self.check_map(right["map"])
        if "weights" in right:
            self.check_weights(right["weights"])
        if "unlike" in right:
            self.check_unlike(right["unlike"])
        for key, text in ("mentions", self.messages), ("says", self.output):
            for pattern in right.get(key, ()):
                require(re.search(pattern, text, re.IGNORECASE), f"does not mention {pattern}")

    def check_map(self, right: float) -> None:
        printed = re.findall(r"\(mAP@0\.50\) = ([\d.]+\d)", self.output)
        require(printed, "prints no mAP")
        require(abs(float(printed[-1]) - right) < 1e-4, f"scores {printed[-1]}, not {right}")

    def check_weights(self, name: str) -> None:
        data = self.after.get(self.folder / name, b"")
        require(data[12:20] == struct.pack("<Q", IMAGES_SEEN), f"writes no finished {name}")
        require(np.isfinite(np.frombuffer(data, "<f4", offset=20)).all(), f"{name} is not finite")

    def check_unlike(self, command: Sequence[str]) -> None:
        picture = self.folder / "predictions.jpg"
        require(picture in self.written, f"writes no {picture.name}")
        require(self.dusknet(*command).code == 0, "refuses the second command")
        require(picture.read_bytes() != self.after[picture], "draws different names alike")

    def short(self, path: Path) -> str:
        return os.path.relpath(path, self.folder)


class MadeProject:
    """What the one new .data file leads to."""

    def __init__(self, run: Run) -> None:
        found = [path for path in run.written if path.suffix == ".data"]
        require(len(found) == 1, f"writes {len(found)} .data files")
        self.run, self.data = run, found[0]
        pairs = (line.partition("=") for line in lines_of(self.data))
        self.keys = {key.strip(): value.strip() for key, _, value in pairs}
        self.names = lines_of(self.file("names"))
        self.train, self.valid = (
            [self.find(line, listing) for line in lines_of(listing)]
            for listing in (self.file("train"), self.file("valid"))
        )

    def check(self, right: dict[str, Any]) -> None:
        arrange = list if right["ordered"] else sorted
        require(arrange(self.names) == arrange(right["names"]), f"has the names {self.names}")

        known = {self.run.before[self.run.folder / name]: name for name in right["boxes"]}
        listed = {
            image: known.get(image.read_bytes(), self.run.short(image))
            for image in self.train + self.valid
        }
        counts = Counter(listed[image] for image in self.train + self.valid)
        wanted = Counter(known.values())
        require(not counts - wanted, f"lists {some(counts - wanted)} too")
        require(not wanted - counts, f"leaves out {some(wanted - counts)}")
        require(self.train and self.valid, "has an empty list")
        scored = sorted(listed[image] for image in self.valid)
        require(scored == sorted(right["valid"] or scored), f"scores {', '.join(scored)}")

        for image, name in listed.items():
            boxes, theirs = right["boxes"][name], list(self.boxes(image))
            require(len(theirs) == len(boxes), f"{name} has {len(theirs)} boxes, not {len(boxes)}")
            for box in boxes:
                require(any(alike(box, each) for each in theirs), f"{name} lacks the box {box}")
        classes = Counter(box[0] for boxes in right["boxes"].values() for box in boxes)
        read, due = self.boxes_read(), [classes[name] for name in self.names]
        require(read == due, f"reads {read} boxes of each class, not {due}")

    def file(self, key: str) -> Path:
        require(key in self.keys, f"{self.data.name} has no {key}")
        return self.find(self.keys[key], self.data)

    def find(self, written: str, beside: Path) -> Path:
        for home in self.run.folder, beside.parent:
            if (home / written).is_file():
                return home / written
        raise Wrong(f"{beside.name} names {written}, which does not exist")

    def label_lines(self, image: Path) -> list[str]:
        """Of the text files named after the picture: a new one, one with boxes, the nearest."""

        def rank(path: Path) -> tuple[bool, bool, bool, int]:
            near = len(set(path.parts) & set(image.parts))
            return path.stem == image.name, path in self.run.written, bool(lines_of(path)), near

        names = f"{image.stem}.txt", f"{image.name}.txt"
        best = max((path for path in self.run.after if path.name in names), key=rank, default=None)
        return lines_of(best) if best else []

    def boxes(self, image: Path) -> Iterator[Box]:
        """A line is a centre and a size, or an outline. Any other line holds no box."""
        with Image.open(image) as stored:
            size = ImageOps.exif_transpose(stored).size
        for line in self.label_lines(image):
            with suppress(ValueError, IndexError):
                kind, *numbers = map(float, line.split())
                points = np.reshape(numbers, (-1, 2)) * size
                if len(points) == 2:
                    points = points[0] + np.outer([-0.5, 0.5], points[1])
                yield self.names[int(kind)], *points.min(0), *points.max(0)

    def boxes_read(self) -> list[int]:
        """How many of each class dusknet itself finds for the pictures of both lists."""
        listing, data = self.data.with_name("both.list"), self.data.with_name("both.data")
        listing.write_text("\n".join(map(str, self.train + self.valid)), encoding="utf-8")
        keys = self.keys | {"train": str(listing)}
        data.write_text("\n".join(f"{key} = {keys[key]}" for key in keys), encoding="utf-8")
        flags = "-num_of_clusters", "1", "-width", "416", "-height", "416"
        output = self.run.dusknet("detector calc_anchors", data, *flags).out
        counts = "".join(re.findall(r"counters_per_class = ([\d, ]+)", output)[:1])
        return [int(count) for count in re.findall(r"\d+", counts)]


def alike(one: Box, other: Box) -> bool:
    return one[0] == other[0] and np.allclose(one[1:], other[1:], rtol=0, atol=PIXELS)


def some(names: Counter[str]) -> str:
    return min(names, default="") + f" and {len(names) - 1} more" * (len(names) > 1)
