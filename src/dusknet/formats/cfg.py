"""Reading and editing files of `key=value` options: cfg files and .data files."""

from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from dusknet import limits
from dusknet.errors import DusknetError, StrPath, add_location, suggest_spelling
from dusknet.formats.options import Refused, find_refusal, parse_option
from dusknet.formats.reading import (
    Line,
    check_decoded,
    find_path,
    parse_statements,
    quote_excerpt,
    read_text,
    split_assignment,
    split_lines,
)
from dusknet.formats.weights import refuse_foreign_model
from dusknet.log import log

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Options = TypeVar("Options", bound="DataclassInstance")


@dataclass
class Section:
    """One section of a cfg. It keeps each option's raw text and line number for messages."""

    path: Path
    name: str = ""
    line: int | None = None
    values: dict[str, Line] = field(default_factory=dict)
    trees: Mapping[str, str] | None = None
    """If the cfg came from a model file, the class trees that are stored with it."""
    _known: set[str] = field(default_factory=set)
    _untrainable: list[str] = field(default_factory=list)

    def add(self, line: Line) -> None:
        key, value = split_assignment(line, self.path)
        first = self.values.setdefault(key, Line(line.number, value))
        if first.text != value:
            cause = f"{key} was set on line {first.number} already; as in Darknet, the first counts"
            log.warning(add_location(cause, self.path, line.number))

    def read(self, schema: type[Options], **defaults: object) -> Options:
        """Parse the options into the dataclass `schema`. The field `from_` reads the key `from`."""
        parsed = defaults
        for option in fields(schema):
            key = option.name.removesuffix("_")
            self._known.add(key)
            text = self.values[key].text if key in self.values else None
            if text:
                try:
                    parsed[option.name] = parse_option(text, option.type)
                except ValueError as error:
                    raise self.make_error(f"{key}={text} {error}", key) from None
                if parsed[option.name] != option.default and (when := find_refusal(option.type)):
                    self.refuse(key, when)
            elif text is not None:
                raise self.make_error(f"{key}= has no value", key)
            elif option.default is MISSING and option.name not in defaults:
                raise self.make_error(
                    f"[{self.name}] needs {key}={self._describe_misspelling(key)}"
                )
        return schema(**parsed)

    def refuse(self, key: str, when: Refused) -> None:
        """Raise for an unsupported option. If it affects only training, just record it."""
        if when is Refused.ON_LOADING:
            cause = "is not supported, and the network would give other results without it"
            raise self.make_error(f"{key}={self.values[key].text} {cause}", key)
        self._untrainable.append(key)

    def check_trainable(self) -> None:
        """Raise if the section sets a training option that dusknet does not implement."""
        if self._untrainable:
            key = self._untrainable[0]
            cause = "is not supported in training; delete the line to train without it"
            raise self.make_error(f"{key}={self.values[key].text} {cause}", key)

    def find_file(self, written: str) -> Path:
        """Find the file that an option names, in the working directory or beside the cfg."""
        return find_path(written, beside=self.path)

    def read_tree(self, written: str) -> tuple[str, Path]:
        """Return the text of the class tree that an option names, and its path for messages."""
        if self.trees is None:
            path = self.find_file(written)
            return read_text(path, keep_bom=True), path
        if written not in self.trees:
            raise self.make_error(f"the class tree {written} is not in the model file", "tree")
        return self.trees[written], self.path

    def warn_of_unread(self, ignored: Collection[str] = ()) -> None:
        for key in self.values:
            if key not in self._known and key not in ignored:
                hint = suggest_spelling(key, self._known)
                self.warn(f"the option {key} is not supported and has no effect{hint}", key)

    def make_error(self, cause: str, key: str | None = None) -> DusknetError:
        return DusknetError(cause, self.path, self._get_line(key))

    def warn(self, cause: str, key: str | None = None) -> None:
        log.warning(add_location(cause, self.path, self._get_line(key)))

    def _get_line(self, key: str | None) -> int | None:
        return self.values[key].number if key in self.values else self.line

    def _describe_misspelling(self, key: str) -> str:
        for written, line in self.values.items():
            if written not in self._known and suggest_spelling(written, [key]):
                return f", but line {line.number} has {written}="
        return ""


def read_cfg(path: StrPath) -> list[Section]:
    return parse_cfg(read_cfg_text(path), path)


def read_cfg_text(path: StrPath, *, keep_bom: bool = False) -> str:
    try:
        return read_text(path, limits.CFG_BYTES, keep_bom=keep_bom)
    except DusknetError:
        refuse_foreign_model(path)
        raise


def parse_cfg(cfg: str, path: StrPath, trees: Mapping[str, str] | None = None) -> list[Section]:
    """Parse a cfg's text. Messages name `path`, and `trees` are those of a model file."""
    sections: list[Section] = []
    for number, statement in parse_statements(cfg):
        text = statement.partition("#")[0].strip()
        if text.startswith("[") and text.endswith("]"):
            check_decoded(Line(number, text), path)
            sections.append(Section(Path(path), text[1:-1].strip(), number, trees=trees))
        elif sections:
            sections[-1].add(Line(number, text))
        else:
            raise DusknetError(f"a cfg begins with [net], not {quote_excerpt(text)}", path, number)
    if len(sections) < 2:
        raise DusknetError("a cfg needs a [net] section and at least one layer", path)
    if len(sections) - 1 > limits.LAYERS:
        raise sections[limits.LAYERS + 1].make_error(
            f"a cfg may have at most {limits.LAYERS} layers"
        )
    return sections


class CfgText:
    """Edits the options of a cfg file, and keeps its comments and layout."""

    def __init__(self, text: str) -> None:
        self._lines: list[str | None] = [*split_lines(text)]
        self._added: dict[int, dict[str, object]] = {}

    def set(self, section: Section, **options: object) -> None:
        """Set options in `section`. A value of None removes the option."""
        for key, value in options.items():
            if key in section.values:
                line = None if value is None else f"{key}={value}"
                self._lines[section.values[key].number - 1] = line
            elif value is not None:
                self._added.setdefault(section.line or 0, {})[key] = value

    def __str__(self) -> str:
        lines = []
        for number, line in enumerate(self._lines, 1):
            if line is not None:
                lines.append(line)
            lines += [f"{key}={value}" for key, value in self._added.get(number, {}).items()]
        return "\n".join(lines).rstrip() + "\n"
