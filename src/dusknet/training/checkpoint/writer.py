"""Checkpoints under Darknet's names."""

import hashlib
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from operator import methodcaller
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

import numpy as np
from filelock import FileLock, Timeout
from PIL.Image import Image

from dusknet.errors import DusknetError
from dusknet.formats.datafile import DataFile
from dusknet.formats.files import Writer, make_folder, report_write_errors, write_together
from dusknet.formats.images import write_image
from dusknet.formats.overwrite import keep_copy
from dusknet.formats.state import RunState, StateFile, write_state
from dusknet.formats.weights import Weights, read_weights, serialize_weights
from dusknet.log import log, warn_once
from dusknet.model.network import Network
from dusknet.training.checkpoint.snapshot import Snapshot

LAST, BEST, FINAL, _AVERAGE, _BACKUP = "last", "best", "final", "ema", "backup"
_MOST_WAITING = 2

FileParts = Sequence[bytes | memoryview]


class CheckpointWriter:
    """Writes on a thread of its own, so that the device does not wait for the disk.

    With `dot_backup`, BASE.backup follows BASE_last.weights. `samples` is saved beside the weights.
    Before a file of an earlier run is replaced, it is copied to a BASE_stopped_N name.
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
        self._own: set[Path] = set()  # These files are this run's, so it may replace them.
        self._best: FileParts | None = None
        self._best_is_saved = False
        if len({net.base_name for net in nets}) < len(nets):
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
                self._lock(net.base_name, locks)
            yield
            self._wait(leaving=0)

    def adopt(self, tag: str) -> None:
        """Treat the existing files of that tag as this run's own, because it continues theirs."""
        self._own.update(self._files([tag]))

    def due(self, iteration: int) -> list[str]:
        final = iteration == self.nets[0].settings.max_batches
        tags = [str(iteration)] * (iteration % self._numbered_every == 0) + [FINAL] * final
        return [LAST, *tags] if tags or iteration % self._last_every == 0 else []

    def path(self, tag: str, net: Network | None = None) -> Path:
        base = (net or self.nets[0]).base_name
        return self.folder / (f"{base}.backup" if tag == _BACKUP else f"{base}_{tag}.weights")

    @property
    def state_path(self) -> Path:
        return self.path(LAST).with_suffix(".state")

    def save(
        self, tags: list[str], snapshot: Snapshot, run_state: RunState, now: bool
    ) -> list[Path]:
        """Returns the weights files, with the first network's last.

        With `now` it waits, and raises what goes wrong. Otherwise training matters more.
        """
        for waiting_tags, waiting in self._writing:
            if LAST in tags and waiting_tags == [LAST]:
                waiting.cancel()  # a slow disk gets the newest
        files = self._files(tags)
        job = partial(self._write, files, snapshot, run_state, self._samples(), tags)
        job = partial(self._write_or_rescue, job, snapshot) if now else partial(_or_warn, job)
        self._writing.append((tags, self._writer.submit(job)))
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
        run_state: RunState,
        picture: Image | None,
        tags: list[str],
    ) -> None:
        parts = {path: self._serialize(snapshot, *source) for path, source in files.items()}
        best, last = self.path(BEST), [self.path(LAST, net) for net in self.nets if LAST in tags]
        if BEST in tags:
            self._best, self._best_is_saved = parts[best], False
        elif self._best and not (self._best_is_saved and best.exists()):
            parts[best] = self._best  # An earlier write failed, or the folder has been removed.

        writers: dict[Path, Writer] = {p: methodcaller("writelines", parts[p]) for p in parts}
        make_folder(self.folder)
        self._keep_earlier_files(parts)
        for path in writers.keys() - last:
            write_together({path: writers[path]})
            self._best_is_saved |= path == best
        if last:
            arrays = snapshot.arrays.result()
            rest = {name: array for name, array in arrays.items() if not name.endswith(".weights")}
            state = StateFile(run_state, [_digest(parts[path]) for path in last], rest)
            # The state takes its name first. From then on, resuming can finish the renames.
            group: dict[Path, Writer] = {self.state_path: lambda file: write_state(file, state)}
            write_together(group | {path: writers[path] for path in last})
        if picture is not None:
            for tag in tags:
                write_image(self.path(tag).with_suffix(".jpg"), picture)

    def _keep_earlier_files(self, parts: dict[Path, FileParts]) -> None:
        """Copy the files that are about to be replaced, unless they are this run's own."""
        foreign = [path for path in parts if path not in self._own and path.is_file()]
        doomed = [path for path in foreign if digest_file(path) != _digest(parts[path])]
        if self.path(LAST) in doomed:  # These two belong with it, and are kept under its name.
            companions = self.state_path, self.path(BEST)
            doomed += [path for path in companions if path not in self._own and path.is_file()]
        for path in dict.fromkeys(doomed):
            with report_write_errors(path):
                copy = keep_copy(path, self._name_earlier_file(path))
            self._own.add(path)
            log.info(f"{path} is from an earlier run, and is kept as {copy}")
        self._own.update(parts)

    def _name_earlier_file(self, path: Path) -> Path:
        """BASE_last.weights becomes BASE_stopped_N.weights, and BASE_X becomes BASE_stopped_N_X."""
        base = max((n.base_name for n in self.nets if path.name.startswith(n.base_name)), key=len)
        rest = path.name.removeprefix(base).removeprefix(f"_{LAST}")
        return path.with_name(f"{base}_{self._earlier_tag}{rest}")

    @cached_property
    def _earlier_tag(self) -> str:
        """`stopped_N`, where N is the earlier run's last iteration, numbered if that is taken."""
        iteration = 0
        for tag in BEST, FINAL, LAST:
            with suppress(DusknetError):
                iteration = read_weights(self.path(tag))[0].seen // self.nets[0].settings.batch
        tags = (f"stopped_{iteration}{f'_{number}' * (number > 1)}" for number in count(1))
        return next(tag for tag in tags if not self.path(tag).exists())

    def _write_or_rescue(self, write: Callable[[], None], snapshot: Snapshot) -> None:
        """This is a run's last save, so if the folder fails, the weights go to a temporary one."""
        try:
            write()
        except DusknetError:
            for number, net in enumerate(self.nets):
                parts = self._serialize(snapshot, number, "weights")
                with suppress(OSError, DusknetError):
                    if digest_file(self.path(FINAL, net)) != _digest(parts):
                        path = Path(mkdtemp(prefix="dusknet-"), self.path(LAST, net).name)
                        write_together({path: methodcaller("writelines", parts)})
                        log.warning(f"{self.folder} has failed, so the weights are saved as {path}")
            raise

    def _serialize(self, snapshot: Snapshot, number: int, array: str) -> FileParts:
        values, seen = snapshot.arrays.result()[f"{number}.{array}"], snapshot.seen[number]
        return serialize_weights(replace(self._headers[number], values=values, seen=seen))

    def _lock(self, base: str, locks: ExitStack) -> None:
        """The operating system releases it, however the process ends."""
        try:
            locks.enter_context(FileLock(self.folder / f".{base}.lock", timeout=0))
        except Timeout:
            cause = f"another run is writing {base}'s checkpoints here; use another folder or name"
            raise DusknetError(cause, self.folder) from None
        except (OSError, NotImplementedError):
            warn_once(f"{self.folder} takes no locks, so a second run into it would not be refused")


def digest_file(path: Path | None) -> str | None:
    if path is None or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(parts: FileParts) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _or_warn(write: Callable[[], None]) -> None:
    try:
        write()
    except DusknetError as error:
        log.warning(f"{error}; the previous checkpoint is whole, and training goes on")
