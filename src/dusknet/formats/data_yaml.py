"""The data.yaml file of other YOLO trainers: class names, and the images of each split."""

import os
import re
from pathlib import Path

import yaml

from dusknet.errors import DusknetError
from dusknet.formats.lists import parse_split_name
from dusknet.formats.reading import (
    REPLACEMENT,
    check_decoded,
    find_path,
    read_statements,
    read_text,
    replace_undecoded,
)

YAML_SUFFIXES = ".yaml", ".yml"
_SPLIT_KEYS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}
_NAMES_KEY = re.compile(r"""(?i)(^|[\r\n{,])[^\S\r\n]*["']?names["']?\s*:""")
_TRAIN_KEY = re.compile(r"(?i)(^|[\r\n])train *: *[^\s#]*[/\\.]")
_NULLS = "", "~", "null", "None"


def is_data_yaml(path: Path, with_names: bool = False) -> bool:
    """Whether a file describes a data set, unlike the other YAML files that a folder may hold."""
    if path.suffix.lower() not in YAML_SUFFIXES:
        return False
    text = read_text(path)
    return bool(_NAMES_KEY.search(text) or (not with_names and _TRAIN_KEY.search(text)))


class DataYaml:
    def __init__(self, path: Path) -> None:
        self.path = path
        # Replace invalid UTF-8 bytes, because PyYAML rejects them even inside a comment.
        text = replace_undecoded(read_text(path))
        try:
            document = yaml.load(text, yaml.BaseLoader)  # BaseLoader leaves "no" and "1" as text.
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else None
            cause = f"is not valid YAML: {error.problem}"
            if "escape" in cause:
                cause += "; put a Windows path in single quotes"
            elif ":\N{NO-BREAK SPACE}" in text:
                cause += "; a colon is followed by a no-break space"
            raise DusknetError(cause, path, line) from None
        except (yaml.YAMLError, RecursionError) as error:
            raise DusknetError(f"is not valid YAML: {str(error).splitlines()[0]}", path) from None
        items = document.items() if isinstance(document, dict) else ()
        self._keys = {key.lower(): value for key, value in items if value not in _NULLS}

    @property
    def has_keypoints(self) -> bool:
        return "kpt_shape" in self._keys

    def read_names(self) -> list[str]:
        names = self._keys.get("names")
        if isinstance(names, dict):
            names = [names.get(str(number)) for number in range(len(names))]
        if not (isinstance(names, list) and names and all(n and isinstance(n, str) for n in names)):
            cause = "needs `names:` with a list of names, or with a name for each number from 0"
            raise DusknetError(cause, self.path)
        if any(REPLACEMENT in name for name in names):
            for statement in read_statements(self.path):
                check_decoded(statement, self.path)
        return names

    def find_split(self, split: str) -> list[Path]:
        """Return the folders and lists that hold the "train", "val" or "test" images, if any."""
        key = next(filter(self._keys.__contains__, _SPLIT_KEYS[split]), None)
        value = self._keys[key] if key else []
        return [self._find(each, split) for each in (value if isinstance(value, list) else [value])]

    def _find(self, written: object, key: str) -> Path:
        if not isinstance(written, str):
            raise DusknetError(f"needs `{key}:` with a folder or a list of images", self.path)
        if not isinstance(root := self._keys.get("path", ""), str):
            raise DusknetError("needs `path:` with one folder", self.path)
        whole = Path(root.replace("\\", "/"), written.replace("\\", "/"))
        # The paths are often those of another machine, and Roboflow writes ../valid/images for a
        # folder that is beside the YAML file. So drop leading folders, but not the split's.
        own = Path(written.replace("\\", "/")).parts
        endings = [whole.parts[start:] for start in range(1, len(whole.parts))] + [own]
        places = [
            self.path.parent.joinpath(*ending)
            for ending in endings
            if parse_split_name(*ending[::-1]) == parse_split_name(*own[::-1])
        ]
        places = [self.path.parent / whole, *places, find_path(str(whole), self.path)]
        if found := next(filter(os.path.exists, places), None):
            return found
        raise DusknetError(f"{key}: {written}: no such file or folder", self.path)
