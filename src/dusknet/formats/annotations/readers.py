"""Parsing a label file by its suffix, and finding the reader that knows its format."""

import csv
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from dusknet import limits
from dusknet.errors import DusknetError
from dusknet.formats.annotations.base import MALFORMED, Annotation, NotLabels, describe_malformed
from dusknet.formats.annotations.coco import drop_unused_keys, read_coco
from dusknet.formats.annotations.createml import read_createml
from dusknet.formats.annotations.cvat import read_cvat
from dusknet.formats.annotations.label_studio import read_label_studio
from dusknet.formats.annotations.labelme import read_labelme
from dusknet.formats.annotations.table import read_table
from dusknet.formats.annotations.text import read_darknet, read_oid
from dusknet.formats.annotations.voc import read_voc
from dusknet.formats.labels import read_label_lines
from dusknet.formats.reading import decode_text, read_bytes, read_text, replace_undecoded

Reader = Callable[[Any, Path], list[Annotation] | None]
"""Reads a parsed file. It returns None if the file is not in its format."""

_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["'](?!utf)([\w.-]+)""", re.IGNORECASE)
_LABEL_WORDS = re.compile(rb'(?i)"(images|bbox|shapes|coordinates)"|annotation|labels"|x.?min|xtl')
_START_BYTES = 1 << 20


def read_annotations(path: Path) -> list[Annotation]:
    """Read a file whose suffix is in `SYNTAXES`."""
    syntax = SYNTAXES[path.suffix.lower()]
    try:
        document = syntax.parse(path)
    except DusknetError as error:
        if _may_hold_labels(path):
            raise
        raise NotLabels(str(error)) from None
    for name, read in syntax.readers.items():
        try:
            if (annotations := read(document, path)) is not None:
                return annotations
        except csv.Error as error:
            raise NotLabels(f"is not valid CSV: {error}", path) from None
        except MALFORMED as error:
            raise DusknetError(f"is {name}, but {describe_malformed(error)}", path) from None
    raise NotLabels(f"is not {' or '.join(syntax.readers)}", path)


def _may_hold_labels(path: Path) -> bool:
    """Whether a file that cannot be parsed starts as label files do, or cannot even be opened."""
    try:
        with path.open("rb") as file:
            start = file.read(_START_BYTES).replace(b"\0", b"")  # UTF-16 pads ASCII with zeros.
    except OSError:
        return True
    return bool(_LABEL_WORDS.search(start)) or start.startswith(b"version https://git-lfs")


def _read_document(path: Path) -> str:
    return read_text(path, limits.ANNOTATION_BYTES)


def _parse_json(path: Path) -> Any:
    try:
        return json.loads(_read_document(path), object_hook=drop_unused_keys)
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        cause = f"{error.msg}, at {found!r}" if found else "it is empty, or was cut short"
        raise DusknetError(f"is not valid JSON: {cause}", path, error.lineno) from None
    except (ValueError, RecursionError) as error:
        raise DusknetError(f"is not valid JSON: {error}", path) from None


def _parse_xml(path: Path) -> ElementTree.Element:
    # The text is decoded here, because the XML parser knows no multi-byte encoding but Unicode.
    data = read_bytes(path, max_bytes=limits.ANNOTATION_BYTES)
    declared = _DECLARED_ENCODING.match(data)
    text = replace_undecoded(decode_text(data, path, declared[1].decode() if declared else None))
    if (start := text.find("<!ENTITY")) >= 0:
        cause = "declares XML entities, which are not expanded; write their values in place"
        raise DusknetError(cause, path, text.count("\n", 0, start) + 1)
    try:
        return ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise DusknetError(f"is not valid XML: {error}", path, error.position[0]) from None


class _Syntax(NamedTuple):
    parse: Callable[[Path], Any]
    readers: dict[str, Reader]


_TABLE = _Syntax(_read_document, {"a table with columns for file, class and corners": read_table})
SYNTAXES = {
    ".txt": _Syntax(read_label_lines, {"Darknet's text": read_darknet, "OIDv4's text": read_oid}),
    ".xml": _Syntax(_parse_xml, {"Pascal VOC's XML": read_voc, "CVAT's XML": read_cvat}),
    ".json": _Syntax(
        _parse_json,
        {
            "COCO's JSON": read_coco,
            "LabelMe's JSON": read_labelme,
            "Label Studio's JSON": read_label_studio,
            "CreateML's JSON": read_createml,
        },
    ),
    ".csv": _TABLE,
    ".tsv": _TABLE,
}
