"""The names of checkpoint files, and the copies that preserve the files of an earlier run."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path

from dusknet.errors import DusknetError
from dusknet.formats.weights import read_weights
from dusknet.formats.writing import keep_copy, report_write_errors, write_together
from dusknet.log import log
from dusknet.model.network import Network

# Checkpoints are named BASE_TAG.weights, where BASE is the cfg file's name. The tag is one of these
# or an iteration number. The exception is BACKUP, whose file is BASE.backup.
LAST, BEST, FINAL, AVERAGE, BACKUP = "last", "best", "final", "ema", "backup"

FileParts = Sequence[bytes | memoryview]


class CheckpointFiles:
    def __init__(self, nets: Sequence[Network], folder: Path, dot_backup: bool) -> None:
        if len({net.base_name for net in nets}) < len(nets):
            cause = "the cfg files' names match up to the first dot, so their weights would collide"
            raise DusknetError(cause, nets[-1].net_section.path)
        self.nets, self.folder, self._dot_backup = nets, folder, dot_backup
        self.state_path = self.get_path(LAST).with_suffix(".state")
        self._own: set[Path] = set()  # Files that this run may overwrite without keeping a copy.

    def get_path(self, tag: str, net: Network | None = None) -> Path:
        base = (net or self.nets[0]).base_name
        return self.folder / (f"{base}.backup" if tag == BACKUP else f"{base}_{tag}.weights")

    def list_files(self, tags: list[str]) -> dict[Path, tuple[int, str]]:
        """Return the weights files for `tags`, as {path: (network index, snapshot array name)}."""
        files = {}
        for index, net in reversed([*enumerate(self.nets)]):
            if LAST in tags and net.settings.ema_alpha:
                files[self.get_path(AVERAGE, net)] = index, "average"
            if LAST in tags and self._dot_backup:
                files[self.get_path(BACKUP, net)] = index, "weights"
            for tag in tags:
                files[self.get_path(tag, net)] = index, choose_array(tag, net)
        return files

    def adopt(self, tag: str) -> None:
        """Mark a tag's files as this run's own, so that they are overwritten without a backup."""
        self._own.update(self.list_files([tag]))

    def restore_best(self, resumed: Path) -> None:
        """When resuming from BASE_stopped_N, copy BASE_stopped_N_best back to BASE_best."""
        if (kept := resumed.with_stem(f"{resumed.stem}_{BEST}")).is_file():
            best, contents = self.get_path(BEST), kept.read_bytes()
            self.keep_earlier_files({best: [contents]})
            write_together({best: lambda file: file.write(contents)})

    def keep_earlier_files(self, contents: dict[Path, FileParts]) -> None:
        """Copy an earlier run's files to BASE_stopped_N if `contents` would overwrite them."""
        # Copy read-only checkpoints too, even this run's own, since the user wants to keep them.
        self._own -= {path for path in contents if not os.access(path, os.W_OK)}
        foreign = [path for path in contents if path not in self._own and path.is_file()]
        to_copy = [path for path in foreign if digest_file(path) != digest_parts(contents[path])]
        if self.get_path(LAST) in to_copy:  # Keep that run's .state file and best weights too.
            companions = self.state_path, self.get_path(BEST)
            to_copy += [path for path in companions if path not in self._own and path.is_file()]
        for path in dict.fromkeys(to_copy):
            with report_write_errors(path):
                copy = keep_copy(path, self._name_copy(path))
            self._own.add(path)
            log.info(f"{path} is from an earlier run, and is kept as {copy}")
        self._own.update(contents)

    def _name_copy(self, path: Path) -> Path:
        """Return the copy's path: BASE_stopped_N for BASE_last, or BASE_stopped_N_X for BASE_X."""
        base = max((n.base_name for n in self.nets if path.name.startswith(n.base_name)), key=len)
        rest = path.name.removeprefix(base).removeprefix(f"_{LAST}")
        return path.with_name(f"{base}_{self._earlier_tag}{rest}")

    @cached_property
    def _earlier_tag(self) -> str:
        """`stopped_N`, for a run that stopped at iteration N. A suffix makes the tag unique."""
        done = 0
        for tag in BEST, FINAL, LAST:
            with suppress(DusknetError):
                done = read_weights(self.get_path(tag))[0].seen // self.nets[0].settings.batch
        tags = (f"stopped_{done}_{n}" if n > 1 else f"stopped_{done}" for n in count(1))
        return next(tag for tag in tags if not self.get_path(tag).exists())


def choose_array(tag: str, net: Network) -> str:
    """Name the snapshot's array that a checkpoint holds. Resuming needs the weights themselves."""
    return "average" if net.settings.ema_decay and tag != LAST else "weights"


def digest_file(path: Path | None) -> str | None:
    if path is None or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_parts(parts: FileParts) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
