"""Finding a folder's class names."""

from pathlib import Path

import yaml

from dusknet.errors import DusknetError
from dusknet.formats.files import read_bytes
from dusknet.formats.text import read_lines

_LISTS = "classes.txt", "_darknet.labels", "labels.txt"


def names_among(files: list[Path]) -> list[str]:
    listing = (f for f in files if f.suffix in (".names", ".yaml", ".yml") or f.name in _LISTS)
    found = [(path, names) for path in listing if (names := names_in(path))]
    for path, names in found[1:]:
        if names != found[0][1]:
            raise DusknetError(f"differs from {found[0][0]}; choose the names with -names", path)
    return found[0][1] if found else []


def names_in(path: Path) -> list[str]:
    """One a line, or those under `names` in a YAML file."""
    if path.suffix not in (".yaml", ".yml"):
        return [line.text for line in read_lines(path)]
    try:
        whole = yaml.load(read_bytes(path), yaml.BaseLoader)  # which leaves "no" and "1" as text
        names = whole["names"]
        ordered = [names[str(n)] for n in range(len(names))] if isinstance(names, dict) else names
    except (yaml.YAMLError, KeyError, TypeError):
        return []
    return ordered if isinstance(ordered, list) and all(isinstance(n, str) for n in ordered) else []
