"""Which images to train on, and which to score."""

import random
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from dusknet.formats.text import read_lines

_SPLIT = re.compile(r"(?i)(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
_SCORED_SHARE = 0.2


class Split(NamedTuple):
    train: list[Path]
    valid: list[Path]
    rule: str


def parse_split_name(*names: str) -> str | None:
    """Which of train, val and test is a word of the first name that has one."""
    return next((match[1].lower() for name in names if (match := _SPLIT.search(name))), None)


def read_voc_splits(files: list[Path]) -> dict[str, str]:
    """By image stem, from Pascal VOC's ImageSets."""
    lists = (each for each in files if each.parts[-3:-1] == ("ImageSets", "Main"))
    wanted = (each for each in lists if each.name in ("val.txt", "test.txt"))
    return {line.text: each.stem for each in wanted for line in read_lines(each)}


def split_images(
    named: Mapping[Path, str | None], scorable: Callable[[Path], bool], seed: int
) -> Split:
    """As the names say, or else at random. A `test` beside a `val` is left out."""
    train, val, test = (
        [image for image, name in named.items() if (name or "train") == wanted]
        for wanted in ("train", "val", "test")
    )
    for valid in val, test:
        if train and any(map(scorable, valid)):
            return Split(train, valid, "as the folder has them")
    images = train + [image for image in val + test if scorable(image)]
    scored = set(random.Random(seed).sample(images, max(1, round(_SCORED_SHARE * len(images)))))
    return Split([each for each in images if each not in scored], sorted(scored), "split at random")
