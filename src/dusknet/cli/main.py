"""The entry point: it prints the help, or runs a command and reports its errors."""

import atexit
import errno
import gc
import io
import logging
import os
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from importlib import import_module

from dusknet import __version__
from dusknet.cli.commands import COMMANDS
from dusknet.cli.parsing import find_command, parse
from dusknet.cli.spawn import spawn_other_ranks
from dusknet.errors import DusknetError
from dusknet.formats.overwrite import protect_user_files, record_input
from dusknet.formats.zoo import resolve_model
from dusknet.log import log, replace_controls
from dusknet.training.signals import ExitOnSignal

_INTERRUPTED, _PIPE_CLOSED = 130, 141
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
# Printing fails with these on a full disk, a disconnected terminal, or a closed descriptor.
_OUTPUT_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF
# PyTorch's out-of-memory messages: on a GPU, on Linux or macOS, on Windows, and on size overflow.
_OUT_OF_MEMORY = "out of memory|can't allocate memory|not enough memory|size calculation overflowed"


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, because a progress bar replaces it while it is shown.
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # A warning that cannot be printed must not end a run.
            print(f"dusknet: {prefix}{replace_controls(record.getMessage())}", file=sys.stderr)


def program() -> int:
    """Run `main` as the `dusknet` program, with little garbage collection and no teardown.

    PyTorch, Numba and Triton create many objects. Scanning them during import and at every later
    collection, and freeing them one by one at exit, would take a third of a short command's time.
    """
    code = None

    def exit_without_teardown() -> None:
        if code is None:  # After a traceback, leave the exit to Python.
            gc.unfreeze()  # Triton reports a leak for each object that is not collected.
            return
        for stream in sys.stdout, sys.stderr:
            with suppress(OSError):
                stream.flush()
        os._exit(code)

    # Python joins its threads, and then runs the exit handlers in reverse, so this one comes after
    # those of every library that the command imports.
    atexit.register(exit_without_teardown)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    code = main(after_import=gc.freeze)
    return code


def main(argv: list[str] | None = None, after_import: Callable[[], None] = lambda: None) -> int:
    _open_closed_streams()
    printer, level = _WarningPrinter(logging.INFO), log.level
    log.setLevel(logging.INFO)
    log.addHandler(printer)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows encodes redirected output in a code page that lacks most alphabets, so use UTF-8.
        # On every platform, a character that cannot be encoded prints as "?" and does not raise.
        encoding = "utf-8" if sys.platform == "win32" else None
        sys.stdout.reconfigure(encoding=encoding, errors="replace")
    try:
        _run(sys.argv[1:] if argv is None else argv, after_import)
        sys.stdout.flush()
    except DusknetError as error:
        print(f"dusknet: error: {replace_controls(str(error))}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or re.search(_OUT_OF_MEMORY, str(error))):
            raise
        print("dusknet: error: out of memory; use a smaller batch or input", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("dusknet: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except SystemExit as stop:
        # Either a signal stopped the command, or rank 0 has already printed the error.
        return int(stop.code or 0)
    except BrokenPipeError:  # The output pipe was closed, as by `| head`.
        _discard_output()
        return _PIPE_CLOSED
    except OSError as error:
        if error.errno not in _OUTPUT_ERRORS:
            raise
        _discard_output()
        print(f"dusknet: error: the output cannot be written: {error.strerror}", file=sys.stderr)
        return 1
    finally:
        log.removeHandler(printer)
        log.setLevel(level)
    return 0


def _open_closed_streams() -> None:
    """Open the null device for any of stdin, stdout and stderr that was closed at start-up."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115


def _discard_output() -> None:
    """Send standard output to the null device, so that flushing it at exit does not fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(argv: list[str], after_import: Callable[[], None]) -> None:
    if argv in (["--version"], ["-version"]):
        print(f"dusknet {__version__}")
    elif not argv or argv[0] == "help" or argv[-1] == "-h" or {"--help", "-help"} & set(argv):
        name = find_command([word for word in argv if word != "help" and word[:1] != "-"])
        print(_format_command_help(name) if name else _format_overview())
    else:
        call = parse(argv)
        module, function = call.command.function.split(".")
        # Training installs its own signal handlers, so that it can save before it exits.
        signals = nullcontext() if call.command.trains else ExitOnSignal()
        with (
            spawn_other_ranks(len(call.flags.get("gpus", ())), argv),
            protect_user_files(),
            signals,
        ):
            with suppress(OSError, ValueError):  # Standard input may have no file descriptor.
                record_input(sys.stdin.fileno())
            if call.command.arguments.startswith("MODEL"):
                call.arguments[0] = os.fspath(resolve_model(call.arguments[0] or ""))
            work = getattr(import_module(f"dusknet.cli.{module}"), function)
            after_import()
            work(*call.arguments, **call.flags)


def _format_overview() -> str:
    rows = {name: command.summary for name, command in COMMANDS.items()}
    return (
        "dusknet: Darknet for Python, and far faster\n\n"
        f"usage: dusknet COMMAND ARGUMENTS [flags]\n\n{_format_table(rows)}\n\n"
        "`dusknet COMMAND --help` lists a command's arguments and flags."
    )


def _format_command_help(name: str) -> str:
    command = COMMANDS[name]
    flags = {each: command.get_flag(each) for each in command.flags}
    rows = {f"-{each} {flag.value_name}": flag.help for each, flag in flags.items()}
    usage = f"usage: dusknet {name} {command.arguments} [flags]"
    return f"{usage}\n\n{command.summary}\n\n{_format_table(rows)}".rstrip()


def _format_table(rows: dict[str, str]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(f"  {key:{width}}  {text}" for key, text in rows.items())
