"""Darknet's command line: flags have one dash and may stand anywhere, unlike argparse's."""

from dataclasses import dataclass
from typing import Any

from dusknet.cli.commands import COMMANDS, DARKNETS_OTHER_COMMANDS, Command
from dusknet.cli.flags import FLAGS, IGNORED_FLAGS, UNSUPPORTED_FLAGS
from dusknet.errors import DusknetError, did_you_mean
from dusknet.formats.options import parse_option
from dusknet.notices import log

_KNOWN_FLAGS = FLAGS | IGNORED_FLAGS | UNSUPPORTED_FLAGS


@dataclass(frozen=True)
class Call:
    command: Command
    arguments: list[str]
    flags: dict[str, Any]


def parse(argv: list[str]) -> Call:
    words, given = _split(argv)
    name = find_command(words)
    if name is None:
        raise _unknown_command(words)
    command, arguments = COMMANDS[name], words[len(name.split()) :]

    expected = command.arguments.split()
    if len(arguments) < sum(not word.startswith("[") for word in expected):
        missing = expected[len(arguments)]
        raise DusknetError(f"{missing} is missing; usage: dusknet {name} {command.arguments}")
    if spare := arguments[len(expected) :]:
        log.warning(f"spare words are ignored: {' '.join(spare)}")
    for flag in given:
        if flag not in command.flags and flag not in IGNORED_FLAGS:
            log.warning(f"-{flag} has no effect on `dusknet {name}`")
    flags = {flag.lower(): value for flag, value in given.items() if flag in command.flags}
    return Call(command, arguments[: len(expected)], _with_one_device_flag(flags))


def find_command(words: list[str]) -> str | None:
    return next((name for name in COMMANDS if words[: len(name.split())] == name.split()), None)


def _split(argv: list[str]) -> tuple[list[str], dict[str, Any]]:
    words: list[str] = []
    flags: dict[str, Any] = {}
    rest = iter(argv)
    for word in rest:
        if not word.startswith("-") or word[1:].isdigit():
            words.append(word)
            continue
        name, _, attached = word.lstrip("-").partition("=")
        name = name.replace("-", "_")
        if name not in _KNOWN_FLAGS:
            hint = did_you_mean(f"-{name}", (f"-{known}" for known in _KNOWN_FLAGS))
            raise DusknetError(f"unknown flag {word}{hint}")
        kind = _KNOWN_FLAGS[name].kind
        if kind is None:
            if attached:
                raise DusknetError(f"-{name} takes no value")
            flags[name] = True
        else:
            flags[name] = _value(name, attached or next(rest, ""), kind)
    return words, flags


def _value(name: str, text: str, kind: Any) -> Any:
    if not text.strip(", ") or text.removeprefix("-") in _KNOWN_FLAGS.keys() - {text}:
        raise DusknetError(f"-{name} needs a value")
    try:
        return parse_option(text, kind)
    except ValueError as error:
        raise DusknetError(f"-{name} {text} {error}") from None


def _with_one_device_flag(flags: dict[str, Any]) -> dict[str, Any]:
    gpus = flags.pop("gpus", ())
    if len(gpus) > 1:
        log.warning(f"dusknet runs on one GPU: using GPU {gpus[0]}")
    gpu = flags.pop("i", None) if "i" in flags else next(iter(gpus), None)
    if flags.pop("nogpu", False) or (gpu is not None and gpu < 0):
        flags.setdefault("device", "cpu")
    elif gpu is not None:
        flags.setdefault("device", f"cuda:{gpu}")
    return flags


def _unknown_command(words: list[str]) -> DusknetError:
    grouped = any(name.startswith(f"{words[0]} ") for name in COMMANDS) if words else False
    typed = " ".join(words[:2] if grouped else words[:1])
    if typed in DARKNETS_OTHER_COMMANDS:
        return DusknetError(f"Darknet's `{typed}` is not supported; see `dusknet --help`")
    hint = did_you_mean(typed, COMMANDS) or did_you_mean(" ".join(words[:2]), COMMANDS)
    return DusknetError(f"there is no command `{typed}`{hint or '; see `dusknet --help`'}")
