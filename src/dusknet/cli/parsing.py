"""Parsing Darknet's command line, whose flags have one dash and may appear in any position.

argparse cannot do this job, because it would read a typing mistake such as `-clera` as `-c lera`.
"""

import re
import shlex
import sys
from dataclasses import dataclass
from typing import Any

from dusknet.cli.commands import COMMANDS, DARKNETS_OTHER_COMMANDS, Command
from dusknet.cli.flags import FLAGS, IGNORED_FLAGS, UNSUPPORTED_FLAGS
from dusknet.errors import DusknetError, StrPath, suggest_spelling
from dusknet.formats.options import parse_option
from dusknet.formats.zoo import is_published
from dusknet.log import log

_KNOWN_FLAGS = FLAGS | IGNORED_FLAGS | UNSUPPORTED_FLAGS
_NO_WEIGHTS = "-"


@dataclass(frozen=True)
class Call:
    command: Command
    arguments: list[str | None]
    flags: dict[str, Any]


def parse(argv: list[str]) -> Call:
    words, given = _split(argv)
    name = find_command(words)
    if name is None:
        raise _report_unknown_command(words)
    command, arguments = COMMANDS[name], words[len(name.split()) :]

    usage, expected = f"usage: dusknet {name} {command.arguments}", command.arguments.split()
    needed = [word for word in expected if not word.startswith("[")]
    if len(arguments) < len(needed):
        raise DusknetError(f"{needed[len(arguments)].strip('.')} is missing; {usage}")
    if "..." in "".join(expected[-1:]):
        expected += expected[-1:] * len(arguments)
    if spare := arguments[len(expected) :]:
        log.warning(f"spare words are ignored: {' '.join(spare)}")
    for word, placeholder in zip(arguments, expected, strict=False):
        is_model = word.lower().endswith(".safetensors") or is_published(word)
        if placeholder.endswith("CFG") and is_model:
            kind = "a published model" if is_published(word) else "a model file"
            cause = f"is {kind}, but `dusknet {name}` takes Darknet's files"
            raise DusknetError(f"{cause}; `dusknet export MODEL NAME.weights` writes them", word)
    kept = [
        None if word == _NO_WEIGHTS and placeholder.endswith("WEIGHTS]") else word
        for word, placeholder in zip(arguments, expected, strict=False)
    ]
    return Call(command, kept, _merge_device_flags(_parse_flags(name, given), command.trains))


def _parse_flags(name: str, given: dict[str, str]) -> dict[str, Any]:
    command, flags = COMMANDS[name], {}
    for each in command.required_flags:
        if each not in given:
            raise DusknetError(f"-{each} is missing: {command.get_flag(each).help}")
    for each, text in given.items():
        if each in command.flags:
            flag = command.get_flag(each)
            value = _parse_value(each, text, flag.kind) if flag.kind else True
            flags[flag.keyword or each.lower()] = value
        elif each not in IGNORED_FLAGS:
            log.warning(f"-{each} has no effect on `dusknet {name}`")
    return flags


def find_command(words: list[str]) -> str | None:
    return next((name for name in COMMANDS if words[: len(name.split())] == name.split()), None)


def quote_for_shell(file: StrPath) -> str:
    """Quote a path for a command that the user is told to type."""
    path = str(file)
    if sys.platform != "win32":
        return shlex.quote(path)
    # Use double quotes: cmd.exe and PowerShell both accept them, and no Windows path contains one.
    # subprocess.list2cmdline would leave characters such as & and ( for the shell to act on.
    return path if re.fullmatch(r"[\w.:/\\-]+", path) else f'"{path}"'


def _split(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    words: list[str] = []
    flags: dict[str, str] = {}
    rest = iter(argv)
    for word in rest:
        if not word.startswith("-") or word == _NO_WEIGHTS or word[1:].isdigit():
            words.append(word)
            continue
        name, _, attached = word.lstrip("-").partition("=")
        name = name.replace("-", "_")
        if name not in _KNOWN_FLAGS:
            hint = suggest_spelling(f"-{name}", (f"-{known}" for known in _KNOWN_FLAGS))
            raise DusknetError(f"unknown flag {word}{hint}")
        takes_value = _KNOWN_FLAGS[name].kind is not None
        if attached and not takes_value:
            raise DusknetError(f"-{name} takes no value")
        flags[name] = text = attached or (next(rest, "") if takes_value else "")
        is_flag = text.removeprefix("-") in _KNOWN_FLAGS.keys() - {text}
        if takes_value and (is_flag or not text):
            raise DusknetError(f"-{name} needs a value")
    return words, flags


def _parse_value(name: str, text: str, kind: Any) -> Any:
    if kind is not str and not text.strip(", "):
        raise DusknetError(f"-{name} needs a value")
    try:
        return parse_option(text, kind)
    except ValueError as error:
        raise DusknetError(f"-{name} {text} {error}") from None


def _merge_device_flags(flags: dict[str, Any], trains: bool) -> dict[str, Any]:
    """Turn -i, -nogpu and -gpus into `device`. Keep `gpus` only for multi-GPU training."""
    gpus = flags.pop("gpus", ())
    if len(set(gpus)) < len(gpus):
        raise DusknetError("-gpus names a GPU twice")
    if len(gpus) > 1 and trains:
        flags["gpus"], gpus = gpus, ()
        flags.pop("i", None)
    elif len(gpus) > 1:
        log.warning(f"only training uses several GPUs: using GPU {gpus[0]}")
    gpu = flags.pop("i", None) if "i" in flags else next(iter(gpus), None)
    if flags.pop("nogpu", False) or (gpu is not None and gpu < 0):
        flags.setdefault("device", "cpu")
    elif gpu is not None:
        flags.setdefault("device", f"cuda:{gpu}")
    return flags


def _report_unknown_command(words: list[str]) -> DusknetError:
    grouped = any(name.startswith(f"{words[0]} ") for name in COMMANDS) if words else False
    typed = " ".join(words[:2] if grouped else words[:1])
    if typed in DARKNETS_OTHER_COMMANDS:
        return DusknetError(f"Darknet's `{typed}` is not offered; see `dusknet --help`")
    hint = suggest_spelling(typed, COMMANDS) or suggest_spelling(" ".join(words[:2]), COMMANDS)
    return DusknetError(f"there is no command `{typed}`{hint or '; see `dusknet --help`'}")
