"""Data sets: images with their boxes, or images whose class is named in their path."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import takewhile
from operator import and_
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from dusknet.errors import DusknetError, add_location
from dusknet.formats.datafile import DataFile
from dusknet.formats.labels import Truth, find_label_path, read_labels
from dusknet.formats.lists import Entry, read_entries, read_image_entries, read_image_list
from dusknet.log import WarningCounter, log

Match = tuple[int | None, str | None]
NO_BOXES: Truth = np.empty((0, 5), np.float32)
_WORD = re.compile(r"[^\W\d_]+|\d+")
_AT_WORD_EDGE = r"(?<![^\W\d_]){0}|{0}(?![^\W\d_])"  # The label starts or ends a word.
_SEPARATORS = re.compile(r"[\s_-]+")
_PLURALS = "", "s", "es"


@dataclass(frozen=True)
class LabelledImages:
    images: list[Path]
    labels: list[Truth]

    def __len__(self) -> int:
        return len(self.images)


@dataclass(frozen=True)
class ClassifiedImages:
    images: list[Path]
    classes: NDArray[np.int64]


def read_labelled_images(
    listing: Path, classes: int | None, keep_going: bool = False
) -> LabelledImages:
    """Read an image list and all its label files, so that problems show before training."""
    images, labels = read_image_list(listing), []
    with WarningCounter() as warnings:
        for image in images:
            try:
                labels.append(read_image_labels(image, classes, warnings))
            except DusknetError as error:
                if not keep_going:
                    raise
                log.error(str(error))
                labels.append(NO_BOXES)
    if not any(map(len, labels)):
        cause = "none of its images has a label file with a box"
        raise DusknetError(f"{cause}, such as {find_label_path(images[0])}", listing)
    return LabelledImages(images, labels)


def read_image_labels(image: Path, classes: int | None, warnings: WarningCounter) -> Truth:
    path = find_label_path(image)
    if path.exists():
        return read_labels(path, classes, warnings)
    cause = f"has no label file {path}, so it counts as background"
    warnings.warn("images without a label file", add_location(cause, image))
    return NO_BOXES


def read_difficult(data: DataFile, images: list[Path], classes: int) -> list[Truth]:
    """Read the boxes of the `difficult` list, whose lines correspond to those of `valid`."""
    listing = data.find_file("difficult")
    entries, valid = read_entries(listing), read_entries(data.find_file("valid", "train"))
    if len(entries) != len(valid):
        cause = f"has {len(entries)} lines, but must match the {len(valid)} of `valid`"
        raise DusknetError(cause, listing)
    # Pair the two lists by line, as `images` omits missing images and may not line up.
    paired = {each.image: entry.image for each, entry in zip(valid, entries, strict=True)}
    boxes = []
    with WarningCounter() as warnings:
        for path in (paired[image] for image in images):
            # If the path as written has no label file, take it as relative to the list's
            # folder. Look for the label file and not the image, which need not exist.
            image = path if find_label_path(path).exists() else listing.parent / path
            boxes.append(read_image_labels(image, classes, warnings))
    return boxes


def read_classified_images(listing: Path, labels: list[str]) -> ClassifiedImages:
    return classify_entries(read_image_entries(listing), labels, listing)


def classify_entries(entries: list[Entry], labels: list[str], listing: Path) -> ClassifiedImages:
    """Find each image's class. Skip, with a warning, any path that names no class or several."""
    matches = _find_classes([_parse_path(entry.written) for entry in entries], labels)
    images, classes, problems = [], [], []
    for (line, written, image), (class_id, problem) in zip(entries, matches, strict=True):
        if problem:
            problems.append((line, f"{written} {problem}", class_id is None))
        if class_id is not None:
            images.append(image)
            classes.append(class_id)
    if not images:
        line, cause, _ = problems[0]
        raise DusknetError(f"{cause}, and no other line names one class", listing, line)
    with WarningCounter() as warnings:
        for line, cause, skipped in problems:
            topic = "images without one class" if skipped else "classes found inside a word"
            message = f"{cause}; skipped" if skipped else cause
            warnings.warn(topic, add_location(message, listing, line))
    return ClassifiedImages(images, np.array(classes))


class ClassFinder:
    """Finds the class that an image's path names.

    Take the class from the innermost folder whose name is a label, not counting the first
    `shared_folders` folders. Failing that, look for labels inside the file and folder names.
    Whole words win over parts of words, and names nearer the end of the path win over earlier ones.
    """

    def __init__(self, labels: list[str], shared_folders: int = 0) -> None:
        self._labels, self._shared_folders = labels, shared_folders
        self._by_name: dict[str, set[int]] = defaultdict(set)
        self._by_words: dict[tuple[str, ...], set[int]] = defaultdict(set)
        for class_id, label in enumerate(labels):
            self._by_name[normalize_name(label)].add(class_id)
            self._by_words[tuple(_WORD.findall(label.casefold()))].add(class_id)
        self._most_words = max(map(len, self._by_words))
        self._match_words_cached = lru_cache(4096)(self._match_words)

    def find(self, written: str) -> Match:
        """Return (class id, warning or None). The id is None unless exactly one class matches."""
        path = _parse_path(written)
        for folder in reversed(path.parts[self._shared_folders : -1]):
            if len(named := self._match_folder(folder)) == 1:
                return min(named), None
        names, text = [path.name, *reversed(path.parts[:-1])], str(path)
        by_name = [self._match_words(path.stem), *map(self._match_words_cached, names[1:])]
        whole = [self._keep_longest(matches, text) for matches in by_name]
        candidates = _narrow(set(), iter(whole))
        own_folder = self._keep_longest(self._match_words_cached(path.parent.name), text)
        if len(own_folder) == 1 and not candidates & own_folder:
            return None, self._describe_ambiguity(candidates | own_folder)
        partly = (self._keep_longest(self._match_word_edges(name), text) for name in names[:2])
        matches = _narrow(candidates, partly)
        if len(matches) != 1:
            return None, self._describe_ambiguity(matches) if matches else "names no class"
        (class_id,) = matches
        problem = None if candidates else f"has {self._labels[class_id]} only inside a word"
        return class_id, problem

    def _match_folder(self, name: str) -> set[int]:
        """Return the classes whose label is `name`, ignoring case, separators and plurals."""
        for suffix in _PLURALS:
            if matches := self._by_name.get(normalize_name(name).removesuffix(suffix)):
                exact = name.removesuffix(suffix)
                return {each for each in matches if self._labels[each] == exact} or matches
        return set()

    def _match_words(self, name: str) -> set[int]:
        """Return the classes whose labels are whole words of `name`, preferring the exact case."""
        words, matches = _WORD.findall(name.casefold()), set()
        for end, last in enumerate(words):
            for start in range(max(0, end + 1 - self._most_words), end + 1):
                for suffix in _PLURALS:
                    phrase = (*words[start:end], last.removesuffix(suffix))
                    alike = self._by_words.get(phrase, set())
                    matches |= {each for each in alike if self._labels[each] in name} or alike
        return matches

    def _match_word_edges(self, name: str) -> set[int]:
        return {
            class_id
            for class_id, label in enumerate(self._labels)
            if label in name and re.search(_AT_WORD_EDGE.format(re.escape(label)), name)
        }

    def _keep_longest(self, class_ids: set[int], text: str) -> set[int]:
        """Return the classes whose label is in `text`, dropping `mask` if `no_mask` matches too."""
        spelled = {each: _unify_separators(self._labels[each]) for each in class_ids}
        held = {n: label for n, label in spelled.items() if label in _unify_separators(text)}
        return {
            class_id
            for class_id, label in held.items()
            if not any(label in other and label != other for other in held.values())
        }

    def _describe_ambiguity(self, class_ids: set[int]) -> str:
        return f"names several classes: {', '.join(self._labels[n] for n in sorted(class_ids))}"


def _find_classes(paths: list[PurePosixPath], labels: list[str]) -> list[Match]:
    """Find each path's class, ignoring folders that are in every path, such as "train"."""
    folders = {path.parent for path in paths}
    shared = reduce(and_, (Counter(folder.parts) for folder in folders))
    own = {folder: PurePosixPath(*_remove_once(folder.parts, shared)) for folder in folders}
    find = ClassFinder(labels).find
    matches = [find(str(own[path.parent] / path.name)) for path in paths]
    named = [class_id for class_id, _ in matches if class_id is not None]
    if len(set(named)) > 1 and len(named) > len(paths) / 2:
        return matches
    # The images may all be of one class, so try again without ignoring the folder that holds them.
    outer = zip(*(folder.parts[:-1] for folder in folders), strict=False)
    find = ClassFinder(labels, len([*takewhile(lambda names: len(set(names)) == 1, outer)])).find
    return [find(str(path)) for path in paths]


def _remove_once(names: tuple[str, ...], unwanted: Counter[str]) -> list[str]:
    kept = list(names)
    for name in unwanted.elements():
        kept.remove(name)
    return kept


def _narrow(matches: set[int], evidence: Iterator[set[int]]) -> set[int]:
    """Intersect `matches` with each `evidence` set that overlaps it, until one class is left."""
    while len(matches) != 1 and (more := next(evidence, None)) is not None:
        matches = matches & more or matches or more
    return matches


def _parse_path(written: str) -> PurePosixPath:
    return PurePosixPath(written.replace("\\", "/"))


def _unify_separators(text: str) -> str:
    """Spell `No-Mask` and `no mask` as `no_mask`."""
    return _SEPARATORS.sub("_", text.casefold())


def normalize_name(name: str) -> str:
    """Spell `No-Mask` and `no_mask` as `nomask`."""
    return _SEPARATORS.sub("", name.casefold())
