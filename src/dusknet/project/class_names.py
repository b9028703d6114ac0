"""Finding and reading the files that list a data set's classes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from unicodedata import normalize

from dusknet.errors import DusknetError
from dusknet.formats.data_yaml import YAML_SUFFIXES, DataYaml, is_data_yaml
from dusknet.formats.datafile import DataFile
from dusknet.formats.reading import read_lines
from dusknet.log import replace_controls

_NAMES_FILE = re.compile(
    r"(?i).*\.names|_darknet\.labels|_?(classes|labels|names|class[_-]?(names|list))\.txt"
)
_LABELME_NON_CLASSES = ["__ignore__", "_background_"]


@dataclass(frozen=True, kw_only=True)
class KnownNames:
    """What is known of a data set's classes before its labels are read."""

    by_file: Mapping[Path, list[str]] = field(default_factory=dict)
    """The names that class numbers stand for. The first file's are the first classes."""
    is_complete: bool = False
    """Whether the user chose these classes, so that boxes of any other class are skipped."""
    earlier: Sequence[str] = ()
    """The classes that the data set had when it was last used. They keep their numbers."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """The new name of each class that the user has renamed in a project's names file."""
    assumed: Sequence[str] = ()
    """The names to give to class numbers if nothing else explains them."""


def is_names_file(path: Path) -> bool:
    return bool(_NAMES_FILE.fullmatch(path.name))


def find_names_files(files: list[Path]) -> dict[Path, list[str]]:
    """Return the different lists of names among `files`, by their paths.

    Folders that lie side by side may each number their classes in their own way. Lists that differ
    otherwise are an error.
    """
    found = {
        path: read_class_names(path)
        for path in files
        if (is_names_file(path) and read_lines(path)) or is_data_yaml(path, with_names=True)
    }
    # A list that is the start of a longer one is out of date, so the longer one replaces it.
    distinct = sorted({tuple(names) for names in found.values()}, key=len, reverse=True)
    for path, names in found.items():
        found[path] = list(next(each for each in distinct if each[: len(names)] == tuple(names)))
    if len({tuple(names) for names in found.values()}) <= 1:
        return dict([*found.items()][:1])
    for first, second in combinations(found, 2):
        is_nested = first.parent in second.parents or second.parent in first.parents
        if is_nested and found[first] != found[second]:
            raise DusknetError(f"names other classes than {first}; remove one of them", second)
    return found


def read_class_names(path: Path) -> list[str]:
    """Read class names from a text file, a YAML file's `names`, or a .data file's names file."""
    if path.suffix.lower() in YAML_SUFFIXES:
        return [*map(clean_name, DataYaml(path).read_names())]
    if path.suffix.lower() == ".data":
        path = DataFile(path).find_file("names", "labels")
    names = [clean_name(line.text) for line in read_lines(path)]
    if names[:2] == _LABELME_NON_CLASSES:
        del names[:2]
    if names:
        return names
    raise DusknetError("holds no names", path)


def clean_name(name: str) -> str:
    """Return a name that fits one line, with plain spaces and with its accents in one form."""
    return replace_controls(" ".join(normalize("NFC", name).split()))


def make_placeholder_names(classes: int) -> list[str]:
    return [f"class{number}" for number in range(classes)]
