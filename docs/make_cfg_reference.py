"""Writes cfg.md from the options that the layers read."""

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import MISSING, fields
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from dusknet.formats.cfg import Section
from dusknet.formats.options import Refused, find_refusal
from dusknet.formats.reading import Line
from dusknet.model.dialect import ALEXEYAB
from dusknet.model.layers import LAYERS
from dusknet.model.layers.base import INPUT, BuildContext, CommonOptions, Shape, WeightBudget
from dusknet.model.settings import IGNORED_OPTIONS, read_settings
from dusknet.ops.activations import Activation
from dusknet.ops.losses.task_aligned import TaskAlignedRules

PAGE = Path(__file__).with_name("cfg.md")
_INPUT = Shape(50)
# These are the options that each section needs in order to be built on `_INPUT`.
_NEEDED = {
    "net": "width=1 height=1 channels=1",
    "detection": "classes=45 side=1",
    "Gaussian_yolo": "classes=41",
    "region": "classes=45",
    "yolo": "classes=45",
    "route": "layers=-1",
    **dict.fromkeys(("sam", "scale_channels", "shortcut"), "from=-1"),
}


class _RecordingSection(Section):
    """A section that records the option classes that a layer reads from it."""

    def __init__(self, name: str) -> None:
        pairs = (pair.split("=") for pair in _NEEDED.get(name, "").split())
        super().__init__(PAGE, name, values={key: Line(0, value) for key, value in pairs})
        self.schemas: list[Any] = []

    def read(self, schema: Any, **defaults: object) -> Any:
        self.schemas.append(schema)
        return super().read(schema, **defaults)


def page() -> str:
    lines = [
        "# cfg reference\n",
        "`python docs/make_cfg_reference.py` writes this page. A flag is 0 or 1. An option with no",
        "default is worked out from the others. [Training](training.md) and",
        "[Classifiers](classifiers.md) explain `[net]`.\n",
        "Darknet's options that dusknet does not implement are refused unless they are 0: on",
        "loading if they change a network's outputs, and otherwise when training starts. An",
        "option that is not on this page gets a warning and has no effect.\n",
        f"An activation is one of {_quote(get_args(Activation))}.\n",
        "## `[net]`\n",
    ]
    read_settings(net := _RecordingSection("net"))
    lines += [*_make_table(net.schemas), _list_ignored(IGNORED_OPTIONS)]
    lines += ["## Any layer\n", *_make_table([CommonOptions])]
    spellings = defaultdict(list)
    for name, layer_type in LAYERS.items():
        spellings[layer_type].append(name)
    first = LAYERS["empty"](_make_context(_RecordingSection("empty"), []))
    for layer_type, names in spellings.items():
        layer_type(_make_context(section := _RecordingSection(names[-1]), [first]))
        lines.append(f"## {_quote([f'[{name}]' for name in reversed(names)])}\n")
        lines += _make_table([schema for schema in section.schemas if schema is not CommonOptions])
        if layer_type.ignored_options:
            lines.append(_list_ignored(layer_type.ignored_options))
    lines += ["## `[yolo]` with `assigner=task_aligned`\n", *_make_table([TaskAlignedRules])]
    return "\n".join(lines)


def _make_context(section: Section, earlier: list[Any]) -> BuildContext:
    return BuildContext(section, ALEXEYAB, earlier, {INPUT: _INPUT, 0: _INPUT}, 1, WeightBudget())


def _list_ignored(keys: tuple[str, ...]) -> str:
    return f"Accepted, with no effect: {_quote(keys)}.\n"


def _make_table(schemas: list[Any]) -> list[str]:
    rows: dict[str, str] = {}
    refused = defaultdict(list)
    for schema in schemas:
        notes = dict(_read_docstrings(schema))
        for option in fields(schema):
            if when := find_refusal(option.type):
                rows.pop(option.name, None)
                refused[when].append(option.name)
                continue
            cells = (
                _describe_type(option.type),
                _format_default(option.default),
                notes.get(option.name, ""),
            )
            rows[option.name] = f"| `{option.name.removesuffix('_')}` | {' | '.join(cells)} |"
    header = "| Option | Value | Default | Notes |\n|---|---|---|---|"
    lines = [header, *rows.values(), ""] if rows else ["No options.\n"]
    return lines + [f"Refused {w.value}: {_quote(refused[w])}.\n" for w in Refused if w in refused]


def _read_docstrings(schema: Any) -> Iterator[tuple[str, str]]:
    for base in reversed(schema.__mro__[:-1]):
        (definition,) = ast.parse(inspect.getsource(base)).body
        for statement, after in pairwise(getattr(definition, "body", [])):
            if isinstance(statement, ast.AnnAssign) and isinstance(after, ast.Expr):
                yield ast.unparse(statement.target), ast.literal_eval(after.value)


def _describe_type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation == Activation:
        return "activation"
    if origin is Literal:
        return _quote(arguments)
    if annotation == tuple[str, ...]:
        return "list: name"
    if origin is tuple:
        return f"list: {_describe_type(arguments[0])}"
    if origin is Annotated:
        least, inclusive, most = vars(arguments[1]).values()
        upper = f" to {most}" if most < float("inf") else ""
        return f"{_describe_type(arguments[0])} {'from' if inclusive else 'above'} {least}{upper}"
    if origin:  # An optional value is described by its type without the None.
        return _describe_type(arguments[0])
    return {int: "integer", float: "number", bool: "flag", str: "file"}[annotation]


def _format_default(value: Any) -> str:
    if value is MISSING:
        return "required"
    return "" if value in (None, ()) else value if isinstance(value, str) else f"{value:g}"


def _quote(words: Any) -> str:
    return ", ".join(f"`{word}`" for word in words)


if __name__ == "__main__":
    PAGE.write_text(page())
