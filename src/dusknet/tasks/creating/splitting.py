"""Which images to train on, and which to score."""

import random
import re
from pathlib import Path

_SPLIT = re.compile(r"(?i)(train|val|test)(?:ing|id|idation)?[-_]?\d*")
_SCORED_SHARE = 0.2


def split_of(image: Path, folder: Path) -> str | None:
    """Which of train, val and test the name of one of its folders says, if any does."""
    matches = (_SPLIT.fullmatch(name) for name in image.relative_to(folder).parts[:-1])
    return next((match[1].lower() for match in matches if match), None)


def split(images: list[Path], folder: Path, seed: int) -> tuple[list[Path], list[Path]]:
    """By the folders' names, or else at random. A `test` beside a `val` is left out."""
    named = {image: split_of(image, folder) for image in images}
    train, val, test = (
        [image for image in images if (named[image] or "train") == name]
        for name in ("train", "val", "test")
    )
    if train and (val or test):
        return train, val or test
    scored = set(random.Random(seed).sample(images, max(1, round(_SCORED_SHARE * len(images)))))
    return [each for each in images if each not in scored], sorted(scored)
