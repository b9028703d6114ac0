"""Data sets: lists of images with their boxes, or with the classes that their paths name."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from dusknet.errors import DusknetError, add_location
from dusknet.formats.labels import Truth, find_label_path, read_labels
from dusknet.formats.lists import read_image_entries, read_image_list
from dusknet.log import WarningCounter, log

NO_BOXES: Truth = np.empty((0, 5), np.float32)
_WORD = re.compile(r"[^\W\d_]+|\d+")
_AT_AN_EDGE = r"(?<![^\W\d_]){0}|{0}(?![^\W\d_])"  # no letter before it, or none after
_SEPARATORS = re.compile(r"[\s_-]+")
_PLURALS = "", "s", "es"


@dataclass(frozen=True)
class LabelledImages:
    images: list[Path]
    labels: list[Truth]

    def __len__(self) -> int:
        return len(self.images)


def read_labelled_images(
    listing: Path, classes: int | None, past_errors: bool = False
) -> LabelledImages:
    """Read every label file now, so that all their problems show before any work starts."""
    images, labels = read_image_list(listing), []
    with WarningCounter() as tally:
        for image in images:
            try:
                labels.append(read_image_labels(image, classes, tally))
            except DusknetError as error:
                if not past_errors:
                    raise
                log.error(str(error))
                labels.append(NO_BOXES)
    if not any(map(len, labels)):
        cause = (
            f"none of its images has a label file with a box, such as {find_label_path(images[0])}"
        )
        raise DusknetError(cause, listing)
    return LabelledImages(images, labels)


def read_image_labels(image: Path, classes: int | None, tally: WarningCounter) -> Truth:
    path = find_label_path(image)
    if path.exists():
        return read_labels(path, classes, tally)
    cause = f"has no label file {path}, so it counts as background"
    tally.warn("images without a label file", add_location(cause, image))
    return NO_BOXES


@dataclass(frozen=True)
class ClassifiedImages:
    images: list[Path]
    classes: NDArray[np.int64]


def read_classified_images(listing: Path, labels: list[str]) -> ClassifiedImages:
    """An image whose path names no class, or several alike, is warned of and left out."""
    entries, images, classes, notes = read_image_entries(listing), [], [], []
    # Above the images' own folders, one that all of them share says nothing of their classes.
    outer = [_as_path(entry.written).parts[:-2] for entry in entries]
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*outer, strict=False))
    finder = ClassFinder(labels, shared_folders=len(list(shared)))
    for number, written, image in entries:
        found, doubt = finder.find(written)
        if doubt:
            notes.append((number, f"{written} {doubt}", found is None))
        if found is not None:
            images.append(image)
            classes.append(found)
    if not images:
        number, cause, _ = notes[0]
        raise DusknetError(f"{cause}, and no other line names one class", listing, number)
    with WarningCounter() as tally:
        for number, cause, skipped in notes:
            kind = "images without one class" if skipped else "classes found inside a word"
            tally.warn(kind, add_location(cause + "; skipped" * skipped, listing, number))
    return ClassifiedImages(images, np.array(classes))


class ClassFinder:
    """Finds the class that a path names.

    The innermost folder that is named after a class decides, not counting the path's first
    `shared_folders`. Without such a folder, labels are looked for inside the names: whole words
    beat parts of words, and inner names beat outer ones.
    """

    def __init__(self, labels: list[str], shared_folders: int = 0) -> None:
        self._labels, self._shared_folders = labels, shared_folders
        self._by_name: dict[str, set[int]] = defaultdict(set)
        self._by_words: dict[tuple[str, ...], set[int]] = defaultdict(set)
        for number, label in enumerate(labels):
            self._by_name[_normalize(label)].add(number)
            self._by_words[tuple(_WORD.findall(label.casefold()))].add(number)
        self._most_words = max(map(len, self._by_words))
        self._in_folder = lru_cache(4096)(self._as_words)

    def find(self, written: str) -> tuple[int | None, str | None]:
        """The class, if there is just one, and any words of doubt."""
        path = _as_path(written)
        for folder in reversed(path.parts[self._shared_folders : -1]):
            if len(named := self._match_folder(folder)) == 1:
                return min(named), None
        names, text = [path.name, *reversed(path.parts[:-1])], str(path)
        by_name = [self._as_words(path.stem), *map(self._in_folder, names[1:])]
        whole = [self._longest(found, text) for found in by_name]
        candidates = self._narrowed(set(), iter(whole))
        own_folder = self._longest(self._in_folder(path.parent.name), text)
        if len(own_folder) == 1 and not candidates & own_folder:
            return None, self._several(candidates | own_folder)
        partly = (self._longest(self._at_a_words_edge(name), text) for name in names[:2])
        found = self._narrowed(candidates, partly)
        if len(found) != 1:
            return None, self._several(found) if found else "names no class"
        (number,) = found
        return number, None if candidates else f"has {self._labels[number]} only inside a word"

    def _match_folder(self, name: str) -> set[int]:
        """Return the labels that equal the name, apart from case, separators and a plural."""
        for ending in _PLURALS:
            if found := self._by_name.get(_normalize(name).removesuffix(ending)):
                exact = name.removesuffix(ending)
                return {number for number in found if self._labels[number] == exact} or found
        return set()

    def _as_words(self, name: str) -> set[int]:
        words, found = _WORD.findall(name.casefold()), set()
        for end, last in enumerate(words):
            for start in range(max(0, end + 1 - self._most_words), end + 1):
                for ending in _PLURALS:
                    phrase = (*words[start:end], last.removesuffix(ending))
                    alike = self._by_words.get(phrase, set())
                    found |= {number for number in alike if self._labels[number] in name} or alike
        return found

    def _at_a_words_edge(self, name: str) -> set[int]:
        return {
            number
            for number, label in enumerate(self._labels)
            if label in name and re.search(_AT_AN_EDGE.format(re.escape(label)), name)
        }

    def _longest(self, numbers: set[int], text: str) -> set[int]:
        """Those whose label the text holds, unless only as a part of another's."""
        spelled = {number: _unify_separators(self._labels[number]) for number in numbers}
        held = {n: label for n, label in spelled.items() if label in _unify_separators(text)}
        return {
            number
            for number, label in held.items()
            if not any(label in other and label != other for other in held.values())
        }

    @staticmethod
    def _narrowed(found: set[int], evidence: Iterator[set[int]]) -> set[int]:
        while len(found) != 1 and (more := next(evidence, None)) is not None:
            found = found & more or found or more
        return found

    def _several(self, numbers: set[int]) -> str:
        return f"names several classes: {', '.join(self._labels[n] for n in sorted(numbers))}"


def _as_path(written: str) -> PurePosixPath:
    return PurePosixPath(written.replace("\\", "/"))


def _unify_separators(text: str) -> str:
    """Spell `No-Mask` and `no mask` as `no_mask`."""
    return _SEPARATORS.sub("_", text.casefold())


def _normalize(name: str) -> str:
    """Spell `No-Mask` and `no_mask` as `nomask`."""
    return _SEPARATORS.sub("", name.casefold())
