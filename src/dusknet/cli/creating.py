"""`new`."""

import re
import shlex
import sys
from pathlib import Path

from dusknet.cli.shipped import SHIPPED
from dusknet.errors import DusknetError, suggest_spelling
from dusknet.tasks.creating.project import CreateOptions, create_project

_PRESETS = "tiny", "binary", "classifier"


def new(
    folder: str,
    *,
    template: str = _PRESETS[0],
    weights: str | None = None,
    names: str | None = None,
    name: str | None = None,
    seed: int = 0,
) -> None:
    cfg = SHIPPED / f"{template}.cfg" if template in _PRESETS else Path(template)
    if not cfg.exists():
        hint = suggest_spelling(template, _PRESETS) or f"; the presets are {', '.join(_PRESETS)}"
        raise DusknetError(f"is neither a cfg file nor a preset{hint}", template)
    options = CreateOptions(
        template=cfg, weights=weights, names=Path(names) if names else None, name=name, seed=seed
    )
    created = create_project(Path(folder), options)
    files, scoring = (
        " ".join(_quote_for_shell(str(path)) for path in created.files),
        "-map" if created.task == "detector" else "-topk",
    )
    print(*created.notes, "\nNext:", sep="\n")
    print(f"  dusknet check {files}\n  dusknet {created.task} train {files} {scoring}")


def _quote_for_shell(path: str) -> str:
    if sys.platform != "win32":
        return shlex.quote(path)
    # cmd.exe knows only double quotes, which PowerShell takes too and no Windows path contains.
    # subprocess.list2cmdline would leave characters such as & and ( for the shell to act on.
    return path if re.fullmatch(r"[\w.:/\\-]+", path) else f'"{path}"'
