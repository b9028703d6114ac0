"""Checkpoints under Darknet's names."""

import hashlib
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Self

import numpy as np
from filelock import FileLock, Timeout
from PIL.Image import Image

from dusknet.errors import DusknetError
from dusknet.formats.datafile import DataFile
from dusknet.formats.files import Writer, make_folder, write_together
from dusknet.formats.images import write_image
from dusknet.formats.state import Course, State, write_state
from dusknet.formats.weights import Weights, file_parts
from dusknet.network import Network
from dusknet.notices import log, warn_once
from dusknet.training.snapshots import Snapshot

LAST, BEST, FINAL, _AVERAGE, _BACKUP = "last", "best", "final", "ema", "backup"
_MOST_WAITING = 2


def base_name(net: Network) -> str:
    """The cfg's name up to its first dot, which Darknet names a run's files after."""
    return net.net_section.path.name.partition(".")[0]


class Checkpoints:
    """Writes on a thread of its own, so that the device does not wait for the disk.

    With `dot_backup`, BASE.backup follows BASE_last.weights. `samples` is saved beside the weights.
    """

    def __init__(
        self,
        nets: Sequence[Network],
        folder: Path,
        numbered_every: int | None = None,
        last_every: int = 100,
        *,
        dot_backup: bool = False,
        samples: Callable[[], Image | None] = lambda: None,
    ) -> None:
        self.nets, self.folder = nets, folder
        usual = 1000 if nets[0].settings.max_batches < 10000 else 10000
        self._numbered_every, self._last_every = numbered_every or usual, last_every
        self._dot_backup, self._samples = dot_backup, samples
        self._writer = ThreadPoolExecutor(1, "dusknet-writer")
        self._writing: deque[tuple[list[str], Future[None]]] = deque()
        self._headers: list[Weights] = []
        if len({base_name(net) for net in nets}) < len(nets):
            cause = "the cfg files' names are alike up to the first dot, so their weights would be"
            raise DusknetError(cause, nets[-1].net_section.path)

    @classmethod
    def of_project(cls, net: Network, data: DataFile) -> Self:
        return cls([net], data.folder("backup"), data.options.saveweights, data.options.savelast)

    @contextmanager
    def claimed(self, needed_bytes: int) -> Iterator[None]:
        """Prove that the folder will do, and keep other runs from these names until the end."""
        make_folder(self.folder)
        if (free := shutil.disk_usage(self.folder).free) < needed_bytes:
            cause = f"has {free:,} bytes free, and a checkpoint takes {needed_bytes:,}"
            raise DusknetError(cause, self.folder)
        self._headers = [replace(net.snapshot(), values=np.empty(0, "f4")) for net in self.nets]
        with ExitStack() as locks, self._writer:
            for net in self.nets:
                self._lock(base_name(net), locks)
            yield
            self._wait(leaving=0)

    def due(self, iteration: int) -> list[str]:
        final = iteration == self.nets[0].settings.max_batches
        tags = [str(iteration)] * (iteration % self._numbered_every == 0) + [FINAL] * final
        return [LAST, *tags] if tags or iteration % self._last_every == 0 else []

    def path(self, tag: str, net: Network | None = None) -> Path:
        base = base_name(net or self.nets[0])
        return self.folder / (f"{base}.backup" if tag == _BACKUP else f"{base}_{tag}.weights")

    @property
    def state_path(self) -> Path:
        return self.path(LAST).with_suffix(".state")

    def save(self, tags: list[str], snapshot: Snapshot, course: Course, now: bool) -> list[Path]:
        """Returns the weights files, with the first network's last.

        With `now` it waits, and raises what goes wrong. Otherwise training matters more.
        """
        for waiting_tags, waiting in self._writing:
            if LAST in tags and waiting_tags == [LAST]:
                waiting.cancel()  # a slow disk gets the newest
        files = self._files(tags)
        job = partial(self._write, files, snapshot, course, self._samples(), tags)
        self._writing.append((tags, self._writer.submit(job if now else partial(_or_warn, job))))
        self._wait(leaving=0 if now else _MOST_WAITING)
        return list(files)

    def _wait(self, leaving: int) -> None:
        self._writing = deque(each for each in self._writing if not each[1].cancelled())
        while len(self._writing) > leaving:
            self._writing.popleft()[1].result()

    def _files(self, tags: list[str]) -> dict[Path, tuple[int, str]]:
        """Each one's network, and its array in a snapshot."""
        files = {}
        for number, net in reversed([*enumerate(self.nets)]):
            if LAST in tags and net.settings.ema_alpha:
                files[self.path(_AVERAGE, net)] = number, "average"
            for tag in [_BACKUP] * (LAST in tags and self._dot_backup) + tags:
                files[self.path(tag, net)] = number, "weights"
        return files

    def _write(
        self,
        files: dict[Path, tuple[int, str]],
        snapshot: Snapshot,
        course: Course,
        picture: Image | None,
        tags: list[str],
    ) -> None:
        arrays, parts = snapshot.arrays.result(), {}
        for path, (number, name) in files.items():
            values, seen = arrays[f"{number}.{name}"], snapshot.seen[number]
            parts[path] = file_parts(replace(self._headers[number], values=values, seen=seen))
        writers: dict[Path, Writer] = {p: methodcaller("writelines", parts[p]) for p in parts}
        last = [self.path(LAST, net) for net in self.nets if LAST in tags]
        for path in writers.keys() - last:
            write_together({path: writers[path]})
        if last:
            rest = {name: array for name, array in arrays.items() if not name.endswith(".weights")}
            state = State(course, [_digest(parts[path]) for path in last], rest)
            # The state takes its name first. From then on, resuming can finish the renames.
            group: dict[Path, Writer] = {self.state_path: lambda file: write_state(file, state)}
            write_together(group | {path: writers[path] for path in last})
        if picture is not None:
            for tag in tags:
                write_image(self.path(tag).with_suffix(".jpg"), picture)

    def _lock(self, base: str, locks: ExitStack) -> None:
        """The operating system releases it, however the process ends."""
        try:
            locks.enter_context(FileLock(self.folder / f".{base}.lock", timeout=0))
        except Timeout:
            cause = f"another run is writing {base}'s checkpoints here; use another folder or name"
            raise DusknetError(cause, self.folder) from None
        except (OSError, NotImplementedError):
            warn_once(f"{self.folder} takes no locks, so a second run into it would not be refused")


def _digest(parts: Sequence[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _or_warn(write: Callable[[], None]) -> None:
    try:
        write()
    except DusknetError as error:
        log.warning(f"{error}; the previous checkpoint is whole, and training goes on")
