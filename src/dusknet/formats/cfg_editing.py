"""Changing a cfg's options, and keeping its comments and order."""

from pathlib import Path

from dusknet.formats.cfg import Section
from dusknet.formats.text import read_all_lines


class CfgText:
    def __init__(self, path: Path) -> None:
        self._lines: list[str | None] = [*read_all_lines(path)]
        self._added: dict[int, dict[str, object]] = {}

    def set(self, section: Section, **options: object) -> None:
        """A value of None removes the option."""
        for key, value in options.items():
            if key in section.values:
                line = None if value is None else f"{key}={value}"
                self._lines[section.values[key].number - 1] = line
            elif value is not None:
                self._added.setdefault(section.line or 0, {})[key] = value

    def __str__(self) -> str:
        lines = []
        for number, line in enumerate(self._lines, 1):
            lines += [] if line is None else [line]
            lines += [f"{key}={value}" for key, value in self._added.get(number, {}).items()]
        return "\n".join(lines).rstrip() + "\n"
