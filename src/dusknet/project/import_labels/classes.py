"""Settling the classes: the names behind class numbers, names spelled two ways, and their order."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from unicodedata import normalize

from dusknet import limits
from dusknet.errors import DusknetError, add_location
from dusknet.formats.reading import REPLACEMENT, replace_undecoded
from dusknet.log import WarningCounter, log
from dusknet.project.class_names import KnownNames, clean_name, make_placeholder_names
from dusknet.project.import_labels.match import Match, group_by

_WORD_SEPARATORS = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=\w)|(?<=\w\w)\.$")
_MAX_COMPARED_NAMES = 200


def name_boxes(
    matches: list[Match], known: KnownNames, folder: Path, warnings: WarningCounter
) -> list[str]:
    """Set the `names` of each match. Return the classes that Darknet's numbers stand for."""
    first = next(iter(known.by_file.values()), [])
    numbered: list[Match] = []
    with_boxes = [match for match in matches if match.annotation.boxes]
    for group in group_by(with_boxes, _get_numbering).values():
        annotation = group[0].annotation
        labels = {box.label for match in group for box in match.annotation.boxes}
        names: dict[str | int, str] = {
            each: _clean(each, known, group) for each in labels if isinstance(each, str)
        }
        if annotation.categories:
            table = {n: _clean(name, known, group) for n, name in annotation.categories.items()}
            _name_numbers(group, table, annotation.source, known.is_complete, warnings, names)
        elif not names or (first and all(n.isdecimal() and n not in first for n in names.values())):
            numbered += group
        else:
            for match in group:
                match.names = [names.get(box.label) for box in match.annotation.boxes]

    if known.by_file:
        for path, group in group_by(numbered, lambda match: _find_nearest(match, known)).items():
            table = dict(enumerate(known.by_file[path]))
            is_shifted = _name_numbers(group, table, path, known.is_complete, warnings)
            for match in group:
                match.is_numbered = known.by_file[path] == first and not is_shifted
    elif numbered:
        first = _assume_names(matches, numbered, known, folder)
        numbered = [match for match in numbered if match.is_usable]
        is_shifted = _name_numbers(numbered, dict(enumerate(first)), folder, True, warnings)
        for match in numbered:
            match.is_numbered = not is_shifted
    return first


def settle_classes(
    matches: list[Match], first: list[str], known: KnownNames, warnings: WarningCounter
) -> tuple[list[str], dict[str, int]]:
    """Return the class names, and the class id for each spelling of them.

    `first` holds the names that `name_boxes` returned.
    """
    counts = Counter(name for match in matches for name in match.names if name is not None)
    sources = {name: match.annotation.source for match in matches[::-1] for name in match.names}
    declared = [name for names in known.by_file.values() for name in names]
    declared += _list_declared(matches, known)
    commonest = {fold_name(name): name for name in reversed([n for n, _ in counts.most_common()])}
    earlier = [name for name in known.earlier if fold_name(name) in commonest]
    if earlier and not first:  # A class that has lost its boxes stays, so that no number shifts.
        earlier = list(known.earlier)
    # The classes that numbers stand for come first, then earlier, declared and merely used ones.
    names = list(first)
    ids = {name: class_id for class_id, name in reversed([*enumerate(names)])}
    by_fold = {fold_name(name): class_id for name, class_id in ids.items()}
    used = sorted(commonest.values(), key=_sort_naturally)
    for name in dict.fromkeys([*earlier, *declared, *used, *counts]):
        if (fold := fold_name(name)) not in by_fold and not known.is_complete:
            by_fold[fold] = len(names)
            names.append(name if name in earlier and name in counts else commonest.get(fold, name))
        if name not in ids and fold in by_fold:
            ids[name] = by_fold[fold]
            if name in counts and names[ids[name]] != name:
                cause = f"the class {name!r} is taken to be {names[ids[name]]!r}"
                warnings.warn("classes spelled two ways", add_location(cause, sources[name]))
    for name in names[len(first) :]:
        if name in counts and name not in earlier:
            _warn_of_new_class(name, counts, known, sources[name], warnings)
    return names, ids


@lru_cache(4096)
def fold_name(name: str) -> str:
    """Give `No Mask` and `no_mask` one spelling. Single letters, such as k and K, stay apart."""
    name = normalize("NFKC", name)
    return _WORD_SEPARATORS.sub("", name.casefold()) if len(name) > 1 else name


def _get_numbering(match: Match) -> object:
    """Return a key that annotations share if a class number means the same in all of them."""
    annotation = match.annotation
    return annotation.source if annotation.categories else annotation.format


def _clean(name: str, known: KnownNames, group: list[Match]) -> str:
    if REPLACEMENT in (shown := replace_undecoded(name)):
        with_name = (m for m in group if any(box.label == name for box in m.annotation.boxes))
        cause = f"the class {shown.replace(REPLACEMENT, '?')!r} is not UTF-8 text"
        source = next(with_name, group[0]).annotation.source
        raise DusknetError(f"{cause}; save the file as UTF-8", source)
    name = clean_name(name)
    return known.renames.get(name, name)


def _list_declared(matches: Iterable[Match], known: KnownNames) -> list[str]:
    by_source = {match.annotation.source: match for match in matches if match.annotation.categories}
    return [
        _clean(name, known, [match])
        for _, match in sorted(by_source.items())
        for name in match.annotation.categories.values()
    ]


def _find_nearest(match: Match, known: KnownNames) -> Path:
    if len(known.by_file) == 1:
        return next(iter(known.by_file))
    folders = set(match.annotation.source.parents)
    return max(known.by_file, key=lambda path: len(folders.intersection(path.parents)))


def _assume_names(
    matches: list[Match], numbered: list[Match], known: KnownNames, folder: Path
) -> list[str]:
    """Return names for class numbers that no file of names explains."""
    if declared := _list_declared(matches, known):
        return list(dict.fromkeys(declared))
    if named := {match.image: match for match in matches if match.names}:
        for match in numbered:
            match.is_usable, match.is_doubtful = False, True
            if match.image not in named:
                other = next(iter(named.values())).annotation.source
                cause = f"has class numbers, but {other} has names; list them in a classes.txt"
                raise DusknetError(cause, match.annotation.source)
        return []
    if known.assumed:
        log.warning(add_location("holds no file of names, so the model's are assumed", folder))
        return list(known.assumed)
    highest = max(int(box.label) for match in numbered for box in match.annotation.boxes)
    if highest >= limits.CLASSES:
        cause = f"has the class {highest}, but the numbers must be below {limits.CLASSES}"
        raise DusknetError(cause, numbered[0].annotation.source)
    cause = "holds no file of names, such as classes.txt, so the classes are numbered"
    log.warning(add_location(cause, folder))
    return make_placeholder_names(max(highest + 1, len(known.earlier), 1))


def _name_numbers(
    group: list[Match],
    table: Mapping[int, str],
    path: Path,
    may_lack_names: bool,
    warnings: WarningCounter,
    names: Mapping[str | int, str] | None = None,
) -> bool:
    """Name the boxes by the table that `path` holds. Return whether the numbers were shifted."""
    names = names or {}
    numbers = {
        match: [int(box.label) for box in match.annotation.boxes if box.label not in names]
        for match in group
    }
    counts = Counter(number for each in numbers.values() for number in each)
    offset = _find_offset(counts, table, path) if counts else 0
    unknown = [match for match in group if any(n - offset not in table for n in numbers[match])]
    if unknown and not may_lack_names:
        _check_few_unknown(
            {match: numbers[match] for match in unknown}, counts, table, offset, path
        )
    lookup: dict[object, str] = {number + offset: name for number, name in table.items()}
    lookup.update(names.items() or [(str(number), name) for number, name in lookup.items()])
    for match in group:
        match.names = [lookup.get(box.label) for box in match.annotation.boxes]
    for match in unknown:
        for box, name in zip(match.annotation.boxes, match.names, strict=True):
            if name is None:
                cause = f"the class {box.label} in {match.image.name} has no name in {path}"
                message = add_location(f"{cause}; box skipped", match.annotation.source, box.line)
                warnings.warn("boxes of unknown classes", message)
    return offset != 0


def _find_offset(counts: Counter[int], table: Mapping[int, str], path: Path) -> int:
    """Return 1 or -1 if the boxes' class numbers start that much above `table`'s, or else 0."""
    low, high = min(table), max(table)
    for offset, unnamed, unused in (1, high + 1, low), (-1, low - 1, high):
        if not counts[unnamed] or counts[unused]:
            continue
        before, after = (
            sum(counts[n] for n in counts if n - by not in table) for by in (0, offset)
        )
        if after >= before:
            continue
        evidence = f"no box has the class {unused}, and {unnamed} has no name"
        if counts[unnamed] == 1 < counts.total():
            choice = f"the classes are counted from {low + offset}, or that one box is wrong"
            raise DusknetError(f"{evidence}: either {choice}; correct the labels", path)
        log.warning(add_location(f"{evidence}, so they are counted from {low + offset}", path))
        return offset
    return 0


def _check_few_unknown(
    numbers: Mapping[Match, list[int]],
    counts: Counter[int],
    table: Mapping[int, str],
    offset: int,
    path: Path,
) -> None:
    """Raise if a class without a name is in several images, or such classes have most boxes.

    In one image it is probably a typing mistake, and only those boxes are skipped.
    """
    is_most = 2 * sum(counts[n] for n in counts if n - offset not in table) > counts.total()
    first_images: dict[int, Match] = {}
    for match, each in numbers.items():
        for number in (n for n in each if n - offset not in table):
            if first_images.setdefault(number, match) is not match or is_most:
                cause = f"has no name for the class {number}, which {counts[number]} boxes have"
                example = f"such as one in {match.annotation.source}"
                remedy = "add the name, or renumber the labels if some are counted from 1"
                raise DusknetError(f"{cause}, {example}; {remedy}", path)


def _warn_of_new_class(
    name: str, counts: Counter[str], known: KnownNames, source: Path, warnings: WarningCounter
) -> None:
    """Warn if a class looks like a mistyped one, or is missing from the user's file of names."""
    comparable: Sequence[str] = [*counts] if len(counts) <= _MAX_COMPARED_NAMES else []
    common = [n for n in comparable if counts[n] > 2 * counts[name] and abs(len(n) - len(name)) < 2]
    if not any(map(str.isdigit, name)) and (close := get_close_matches(name, common, 1, 0.8)):
        cause = f"{name!r} is a class of its own, with {counts[name]} boxes; is it {close[0]!r}?"
        warnings.warn("classes that may be mistyped", add_location(cause, source))
    elif known.by_file and not known.earlier:
        cause = f"the class {name!r} is not in {next(iter(known.by_file))}, so it is added"
        warnings.warn("added classes", add_location(cause, source))


def _sort_naturally(name: str) -> tuple[int, str]:
    """Sort names that are numbers by their value, so that 2 comes before 10."""
    return len(name) if name.isdecimal() else 0, name
