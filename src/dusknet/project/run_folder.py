"""The folder that `dusknet train` writes to, and the rules for resuming the run in it."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from operator import methodcaller
from pathlib import Path

from filelock import FileLock, Timeout

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.cfg import CfgText, parse_cfg
from dusknet.formats.model_file import ModelFile, write_model_file
from dusknet.formats.reading import read_all_lines, read_text
from dusknet.formats.weights import Weights, serialize_weights
from dusknet.formats.writing import make_folder, write_together
from dusknet.project.class_names import read_class_names

_FILES = (
    *("model.cfg", "model.names", "valid.txt", "chart.png", "report.html", "checkpoints"),
    *("trainable.safetensors", "float_twin"),
)
_TEACHER = "checkpoints/teacher.safetensors"


@dataclass(frozen=True)
class RunRecord:
    """What must be the same for a run to be resumed."""

    command: str
    digest: str
    """A hash of the split, the labels and the network that the run starts from."""

    @property
    def lines(self) -> list[str]:
        return [_make_printable(self.command), f"# The inputs' digest is {self.digest}."]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def cfg(self) -> Path:
        return self.path / "model.cfg"

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def trainable_model(self) -> Path:
        """A binary model with its real weights, which `model` lacks because it is packed."""
        return self.path / "trainable.safetensors"

    @property
    def twin(self) -> "RunFolder":
        """The folder of the run that trains a binary network's float twin."""
        return RunFolder(self.path / "float_twin")

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def get_weights(self, tag: str) -> Path:
        return self.checkpoints / f"model_{tag}.weights"

    def list_files(self) -> list[Path]:
        return [self.path / name for name in ("command.txt", *_FILES)]

    def find_obstacle(self, record: RunRecord) -> str | None:
        """Say why a run may neither start nor resume here, or return None if it may."""
        has_only_trainable = self.trainable_model.exists() and not self.get_weights("last").exists()
        if self.model.exists() or has_only_trainable:
            return "holds a finished model"
        if not (self.path / "command.txt").exists():
            taken = [name for name in _FILES if (self.path / name).exists()]
            return f"has a {taken[0]} that would be lost" if taken else None
        progress = self.get_weights("last"), self.twin.get_weights("last"), self.twin.model
        if not any(path.exists() for path in progress):  # The earlier run saved no checkpoint.
            return None
        command, *rest = read_all_lines(self.path / "command.txt")
        if command != record.lines[0]:
            return f"holds an unfinished run of `{command}`"
        if record.lines[1] not in rest:
            return "holds an unfinished run whose images, labels or model have changed since"
        return None

    def lock(self, locks: ExitStack) -> str | None:
        """Keep other runs out until `locks` is closed, or say that another run has the folder."""
        make_folder(self.path)
        try:
            locks.enter_context(FileLock(self.path / ".lock", timeout=0))
        except Timeout:
            return "is in use by another run"
        except (OSError, NotImplementedError):
            pass  # The checkpoint writer warns of a file system without locks.
        return None

    def claim(self, record: RunRecord, names: Sequence[str], valid: Sequence[Path]) -> None:
        """Record what the run trains on, so that only the same run resumes from its checkpoints."""
        make_folder(self.checkpoints)
        files = {"command.txt": record.lines, "model.names": names, "valid.txt": valid}
        for name, lines in files.items():
            text = "".join(f"{_make_printable(each)}\n" for each in lines)
            _replace_file(self.path / name, [text.encode()])

    def write_cfg(self, text: str) -> None:
        _replace_file(self.cfg, [text.encode(errors="replace")])

    def set_teacher(self, cfg: str, teacher: ModelFile | None) -> str:
        """Replace or delete the folder's copy of the teacher, and return `cfg` edited to match.

        The run uses a copy, so that its folder can be moved before it is resumed.
        """
        (self.path / _TEACHER).unlink(missing_ok=True)
        if teacher:
            write_model_file(self.path / _TEACHER, teacher)
        edited = CfgText(cfg)
        edited.set(parse_cfg(cfg, self.cfg)[0], teacher=_TEACHER if teacher else None)
        return str(edited)

    def write_start_weights(self, weights: Weights) -> Path:
        _replace_file(path := self.get_weights("start"), serialize_weights(weights))
        return path

    def delete_checkpoints(self) -> None:
        """Delete the weights, the optimiser's state, the teacher and the cfg's `teacher=` line."""
        for tag in "start", "last", "best", "final":
            self.get_weights(tag).unlink(missing_ok=True)
        self.get_weights("last").with_suffix(".state").unlink(missing_ok=True)
        self.write_cfg(self.set_teacher(read_text(self.cfg), None))


def choose_run_folder(
    out: StrPath | None, data: Path, record: RunRecord, locks: ExitStack
) -> RunFolder:
    """Lock and return `out`, or the first of runs/NAME, runs/NAME_2 and so on that may be used."""

    def take(folder: RunFolder) -> str | None:
        # Check again once the lock is held, because another run may have ended in between.
        return folder.find_obstacle(record) or folder.lock(locks) or folder.find_obstacle(record)

    if out is not None:
        if obstacle := take(folder := RunFolder(Path(out))):
            raise DusknetError(f"{obstacle}; name another output folder", out)
        return folder
    data, runs = data.resolve(), _locate_runs(data)
    name = re.sub(r"[^\w-]+", "_", (data if data.is_dir() else data.parent).name)
    folders = (RunFolder(runs / (f"{name}_{n}" if n > 1 else name)) for n in count(1))
    return next(each for each in folders if not take(each))


def find_run_folder(file: Path) -> RunFolder | None:
    """Return the run's folder if `file` is its command.txt, or else None."""
    is_record = file.name == "command.txt" and file.with_name("model.names").exists()
    return RunFolder(file.parent) if is_record else None


def read_earlier_names(out: StrPath | None, data: Path) -> list[str]:
    """Return the classes of the latest finished run on `data`, in `runs` or beside `out`."""
    homes = [_locate_runs(data)] + ([] if out is None else [Path(out).parent])
    start = _make_printable(shlex.join(["dusknet", "train", str(data.resolve()), "-"]))
    records = [file for home in homes for file in home.glob("*/command.txt")]
    for file in sorted(filter(find_run_folder, records), key=os.path.getmtime, reverse=True):
        if RunFolder(file.parent).model.exists() and read_text(file).startswith(start):
            return read_class_names(file.with_name("model.names"))
    return []


def _locate_runs(data: Path) -> Path:
    """Return the folder `runs`. It goes beside the data if it would otherwise lie inside it."""
    if Path.cwd().is_relative_to(data := data.resolve()):
        return Path(os.path.relpath(data.parent), "runs")
    return Path("runs")


def _replace_file(path: Path, parts: Sequence[bytes | memoryview]) -> None:
    """Write one of the run's own files. `write_text` would take it for a user's, and refuse."""
    write_together({path: methodcaller("writelines", parts)})


def _make_printable(value: object) -> str:
    """Escape the bytes of a file name that are not UTF-8."""
    return str(value).encode(errors="backslashreplace").decode()
