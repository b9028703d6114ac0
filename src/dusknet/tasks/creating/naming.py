"""Finding a folder's class names."""

import re
from pathlib import Path

import yaml

from dusknet.errors import DusknetError
from dusknet.formats.datafile import DataFile
from dusknet.formats.text import UNDECODED, check_decoded, read_lines, read_statements, read_text

_LISTS = "classes.txt", "_darknet.labels", "labels.txt"
_YAML_SUFFIXES = ".yaml", ".yml"
_NAMES_KEY = re.compile(r"""(?m)(^|[{,]\s*)["']?names["']?\s*:""")
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


def find_class_names(files: list[Path]) -> list[str]:
    found = [(path, names) for path in files if (names := _read_names_if_any(path))]
    for path, names in found[1:]:
        if names != found[0][1]:
            raise DusknetError(f"differs from {found[0][0]}; choose the names with -names", path)
    return found[0][1] if found else []


def read_class_names(path: Path) -> list[str]:
    """One a line, or those under `names` in a YAML file, or those that a .data file points to."""
    if path.suffix.lower() in _YAML_SUFFIXES:
        return _read_yaml_names(path)
    if path.suffix.lower() == ".data":
        path = DataFile(path).file("names", "labels")
    if names := [line.text for line in read_lines(path)]:
        return names
    raise DusknetError("holds no names", path)


def _read_names_if_any(path: Path) -> list[str]:
    """A YAML file without the key `names` is about something else, and may be in any state."""
    suffix = path.suffix.lower()
    if suffix in _YAML_SUFFIXES and _NAMES_KEY.search(read_text(path)):
        return _read_yaml_names(path)
    if suffix == ".names" or path.name in _LISTS:
        return [line.text for line in read_lines(path)]
    return []


def _read_yaml_names(path: Path) -> list[str]:
    text = UNDECODED.sub(_REPLACEMENT, read_text(path))  # PyYAML rejects them even in a comment
    try:
        whole = yaml.load(text, yaml.BaseLoader)  # which leaves "no" and "1" as text
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise DusknetError(f"is not valid YAML: {error.problem}", path, line) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise DusknetError(f"is not valid YAML: {str(error).splitlines()[0]}", path) from None
    names = whole.get("names") if isinstance(whole, dict) else None
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    if not (isinstance(names, list) and names and all(n and isinstance(n, str) for n in names)):
        cause = "needs `names:` with a list of names, or with a name for each number from 0"
        raise DusknetError(cause, path)
    if any(_REPLACEMENT in name for name in names):
        for statement in read_statements(path):
            check_decoded(statement, path)
    return names
