"""Rendering the report's templates, and the charts and tables that both kinds of model have."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from dusknet import __version__
from dusknet.errors import DusknetError
from dusknet.formats.overwrite import check_replaceable
from dusknet.log import replace_controls
from dusknet.metrics.classification_errors import ClassificationErrors
from dusknet.metrics.detection_errors import NO_CLASS, Confusion, DetectionErrors

Errors = TypeVar("Errors", bound=DetectionErrors | ClassificationErrors)

MAX_CLASS_ROWS = 1000
_MAX_MATRIX_CLASSES, _MAX_CONFUSIONS = 15, 5
_OTHER_CLASSES = -2
_SIGNATURE = b'<meta name="generator" content="dusknet'


class Subject(NamedTuple, Generic[Errors]):
    """A model's results on a data set. A page shows one subject, or compares two."""

    model: str
    data: str
    notes: tuple[str, ...]
    errors: Errors


class Series(NamedTuple):
    """A line in a chart whose axes run from 0 to 1. `style` is a class in the style sheet."""

    label: str
    style: str
    x: Iterable[float]
    y: Iterable[float]

    @property
    def points(self) -> str:
        pairs = zip(self.x, self.y, strict=True)
        return " ".join(f"{1000 * x:.0f},{1000 * (1 - y):.0f}" for x, y in pairs)


class Matrix(NamedTuple):
    """A confusion matrix that is small enough to read."""

    headings: list[str]
    rows: list[list[int]]
    classes_shown: int
    classes: int
    confusions: list[tuple[str, str, int]]
    """The commonest confusions: the true class, the predicted class and the count."""


def tabulate_confusion(confusion: Confusion, names: list[str], no_class: str) -> Matrix:
    """Keep the most confused classes, and pool the rest. `no_class` is the name of `NO_CLASS`."""
    totals, mixed = Counter[int](), Counter[tuple[int, int]]()
    for pair, count in confusion.items():
        totals.update(dict.fromkeys(set(pair) - {NO_CLASS}, count))
        if NO_CLASS not in pair and pair[0] != pair[1]:
            mixed[pair] = count
    ranked = [n for pair, _ in mixed.most_common() for n in pair]
    ranked += [n for n, _ in totals.most_common()]
    headings = {n: names[n] for n in sorted([*dict.fromkeys(ranked)][:_MAX_MATRIX_CLASSES])}
    shown = len(headings)
    if shown < len(totals):
        headings[_OTHER_CLASSES] = "other classes"
    if any(NO_CLASS in pair for pair in confusion):
        headings[NO_CLASS] = no_class
    cells = Counter[tuple[int, ...]]()
    for pair, count in confusion.items():
        cells[tuple(n if n in headings else _OTHER_CLASSES for n in pair)] += count
    rows = [[cells[truth, predicted] for predicted in headings] for truth in headings]
    commonest = [(names[a], names[b], n) for (a, b), n in mixed.most_common(_MAX_CONFUSIONS)]
    return Matrix([*headings.values()], rows, shown, len(totals), commonest)


def render(template: str, **context: object) -> bytes:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": _format_percent, "count": _format_count}
    environment.globals |= {"zip": zip, "version": __version__}
    page = environment.get_template(template).render(context)
    return replace_controls(page).encode(errors="replace")  # A file name need not be UTF-8.


def check_replaceable_by_report(path: Path) -> None:
    """Do `check_replaceable`, and refuse to replace anything but an earlier report."""
    check_replaceable(path)
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(512)
        if start and _SIGNATURE not in start:
            cause = "is not a report of dusknet's, and would be lost; name another output"
            raise DusknetError(cause, path)


def _format_percent(fraction: float) -> str:
    """Round to a whole percentage, but to 100% only if that is exact."""
    return "100%" if fraction == 1 else f"{min(round(100 * fraction), 99)}%"


def _format_count(count: int, noun: str = "", plural: str = "") -> str:
    if not noun:
        return f"{count:,}"
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or f'{noun}s'}"
