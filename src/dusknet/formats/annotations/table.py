"""A CSV table with a row for each box, as programs and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from unicodedata import normalize

from dusknet.errors import DusknetError
from dusknet.formats.annotations.base import (
    Annotation,
    Box,
    Format,
    Layout,
    NotLabels,
    to_name,
    to_numbers,
    to_size,
)
from dusknet.formats.lists import is_image_name

_Row = dict[str, str]
_HEADINGS = {
    "file": "filename file imagename imagefile imagepath filepath image img path frame imageid",
    "class": "classname labelname categoryname class label category name classid categoryid",
    "left": "xmin x0 x1 left xtl minx bboxx x",
    "top": "ymin y0 y1 top ytl miny bboxy y",
    "right": "xmax x2 right xbr maxx",
    "bottom": "ymax y2 bottom ybr maxy",
    "centre_x": "xcenter xcentre centerx centrex cx",
    "centre_y": "ycenter ycentre centery centrey cy",
    "width": "bboxwidth boxwidth w width",
    "height": "bboxheight boxheight h height",
    "image_width": "imagewidth imgwidth width",
    "image_height": "imageheight imgheight height",
    "split": "split subset set",
    "score": "confidence score conf",
}
"""The headings that each column may have, the clearest first."""
_BOX_COLUMNS = {
    Layout.CORNERS: ("left", "top", "right", "bottom"),
    Layout.CENTRE_AND_SIZE: ("centre_x", "centre_y", "width", "height"),
    Layout.CORNER_AND_SIZE: ("left", "top", "width", "height"),
}
_SEPARATORS = ",;\t"
_MAX_TITLE_ROWS = 20
_NOT_IN_HEADING = re.compile(r"\(.*\)|[\W_]")
_PROBABILITY = re.compile(r"0?[.,]0*[1-9]\d*")
_CLASS_NUMBER = re.compile(r"(\d+)([.,]0)?")  # pandas writes 1.0 in a column that has blanks.
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_DECIMALS = re.compile(r"\d([.,])\d+$")


def read_table(text: str, path: Path) -> list[Annotation] | None:
    for separator in _SEPARATORS:
        for skipped, (line, cells) in enumerate(islice(_split(text, separator), _MAX_TITLE_ROWS)):
            header = _find_columns(cells)
            columns = header if _find_layout(header) else _infer_columns(cells)
            if not (layout := _find_layout(columns)):
                continue
            if "file" not in columns:
                error = DusknetError if "class" in columns else NotLabels
                raise error("has no column with the heading `file`", path, line)
            rows = partial(_list_rows, text, separator, skipped + (columns is header), columns)
            mark = _find_decimal_mark(rows(), layout)
            filled = _fill_down(rows()) if _has_merged_cells(rows()) else rows()
            return _read_rows(filled, layout, mark, separator, path)
    return None


def _split(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that is not empty."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _find_columns(header: list[str]) -> dict[str, int]:
    headings = [_NOT_IN_HEADING.sub("", cell.lower()) for cell in header]
    columns = {}
    for key, spellings in _HEADINGS.items():
        if heading := next(filter(headings.__contains__, spellings.split()), None):
            columns[key] = headings.index(heading)
    if "x0" in headings and "x2" not in headings and {"x1", "y1"} <= {*headings}:
        columns |= {"right": headings.index("x1"), "bottom": headings.index("y1")}
    if "file" not in columns and "name" in headings:
        columns["file"] = headings.index("name")
    elif "name" in headings:  # This may be the name behind a class number.
        columns["class_name"] = headings.index("name")
    if "right" not in columns and columns.get("image_width") == columns.get("width"):
        columns.pop("image_width", None)  # Without a far corner, `width` is that of the box.
    return columns


def _infer_columns(row: list[str]) -> dict[str, int]:
    """Return the columns of a table with no header: a file, then a class before or after a box."""
    if len(row) != 6 or not is_image_name(row[0]):
        return {}
    corners = _BOX_COLUMNS[Layout.CORNERS]
    is_class_second = any(map(str.isalpha, row[1]))
    if is_class_second == any(map(str.isalpha, row[5])):
        return {}
    keys = ("file", "class", *corners) if is_class_second else ("file", *corners, "class")
    return {key: index for index, key in enumerate(keys)}


def _find_layout(columns: dict[str, int]) -> Layout | None:
    return next((each for each, keys in _BOX_COLUMNS.items() if columns.keys() >= {*keys}), None)


def _list_rows(
    text: str, separator: str, first: int, columns: dict[str, int]
) -> Iterator[tuple[int, _Row]]:
    for line, cells in islice(_split(text, separator), first, None):
        yield line, {key: cells[n] if n < len(cells) else "" for key, n in columns.items()}


def _has_merged_cells(rows: Iterator[tuple[int, _Row]]) -> bool:
    """Whether each file is named only in the first of its rows, as merged cells are saved."""
    counts = Counter(row["file"] for _, row in rows)
    return counts.pop("", 0) > 1 and set(counts.values()) == {1}


def _fill_down(rows: Iterator[tuple[int, _Row]]) -> Iterator[tuple[int, _Row]]:
    above: _Row = {}
    for line, row in rows:
        if not row["file"]:
            row.update({key: above[key] for key in ("file", "split") if key in above})
        yield line, (above := row)


def _find_decimal_mark(rows: Iterator[tuple[int, _Row]], layout: Layout) -> str | None:
    """Return the first decimal mark in the boxes. That of 1,272 may be for thousands instead."""
    for _, row in rows:
        for cell in map(row.__getitem__, _BOX_COLUMNS[layout]):
            if (mark := _DECIMALS.search(cell)) and not _THOUSANDS.fullmatch(cell):
                return mark[1]
    return None


def _read_rows(
    rows: Iterator[tuple[int, _Row]], layout: Layout, mark: str | None, separator: str, path: Path
) -> list[Annotation]:
    table, keys = Format("CSV", layout), _BOX_COLUMNS[layout]
    decimal = mark or ("," if separator == ";" else ".")

    def use_decimal_point(cell: str) -> str:
        cell = "".join(normalize("NFKC", cell).split())
        if _THOUSANDS.fullmatch(cell) and decimal not in cell:
            if not mark:
                cause = f"the mark in {cell} may be for thousands or for decimals"
                raise DusknetError(f"{cause}; save the numbers without grouping", path, line)
            return cell.replace(cell[-4], "")
        if "," in cell and "." in cell:  # The last mark is the decimal one.
            cell = cell.replace(min(",.", key=cell.rfind), "")
        return cell.replace(",", ".")

    def parse_box(row: _Row) -> Box:
        return Box(_parse_class(row), to_numbers(use_decimal_point(row[key]) for key in keys))

    images: dict[tuple[str, str], Annotation] = {}
    for line, row in rows:
        if _PROBABILITY.fullmatch(row.get("score", "")):
            raise NotLabels("holds a model's predictions, with their scores", path, line)
        name, split = row["file"], row.get("split", "")
        if (name, split) not in images:
            size = to_size(row.get("image_width"), row.get("image_height"))
            images[name, split] = Annotation(path, table, (name,), size, split)
        if any(row[key].strip("0.,") for key in keys):  # Blanks or zeros mark a background image.
            images[name, split].add_box(parse_box, row, line)
    return list(images.values())


def _parse_class(row: _Row) -> str:
    if "class" not in row:
        raise ValueError("the table has no column with the heading `class`")
    if not (number := _CLASS_NUMBER.fullmatch(row["class"])):
        return to_name(row["class"])
    name = row.get("class_name", "")
    return name if name and not is_image_name(name) else number[1]
