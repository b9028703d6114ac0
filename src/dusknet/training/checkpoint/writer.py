"""Writing checkpoints on a background thread, so that the device does not wait for the disk."""

import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

import numpy as np
from filelock import FileLock, Timeout
from PIL.Image import Image

from dusknet.errors import DusknetError
from dusknet.formats.datafile import DataFile
from dusknet.formats.images import write_image
from dusknet.formats.state import RunState, StateFile, write_state
from dusknet.formats.weights import serialize_weights
from dusknet.formats.writing import Writer, make_folder, write_together
from dusknet.log import log, warn_once
from dusknet.model.network import Network
from dusknet.training.checkpoint import files
from dusknet.training.checkpoint.files import BEST, FINAL, LAST, CheckpointFiles, FileParts
from dusknet.training.checkpoint.snapshot import Snapshot

_MAX_PENDING = 2


class CheckpointWriter:
    """Decides which checkpoints are due, and writes them.

    With `dot_backup`, BASE.backup is written whenever BASE_last.weights is. The picture that
    `draw_samples` returns is saved beside the weights.
    """

    def __init__(
        self,
        nets: Sequence[Network],
        folder: Path,
        numbered_every: int | None = None,
        last_every: int = 100,
        *,
        dot_backup: bool = False,
        draw_samples: Callable[[], Image | None] = lambda: None,
    ) -> None:
        self.files = CheckpointFiles(nets, folder, dot_backup)
        self._nets, self._folder, self._draw_samples = nets, folder, draw_samples
        default = 1000 if nets[0].settings.max_batches < 10000 else 10000
        self._numbered_every, self._last_every = numbered_every or default, last_every
        self._thread = ThreadPoolExecutor(1, "dusknet-writer")
        self._pending: deque[tuple[list[str], Future[None]]] = deque()
        self._best: FileParts | None = None
        self._best_is_saved = False

    @classmethod
    def from_data_file(cls, net: Network, data: DataFile) -> Self:
        return cls(
            [net], data.get_folder("backup"), data.options.saveweights, data.options.savelast
        )

    @contextmanager
    def open(self, needed_bytes: int) -> Iterator[None]:
        """Check for free disk space, and lock the checkpoint names against other runs."""
        make_folder(self._folder)
        if (free := shutil.disk_usage(self._folder).free) < needed_bytes:
            cause = f"has {free:,} bytes free, and a checkpoint takes {needed_bytes:,}"
            raise DusknetError(cause, self._folder)
        self._headers = [
            replace(net.take_snapshot(), values=np.empty(0, "f4")) for net in self._nets
        ]
        with ExitStack() as locks, self._thread:
            for net in self._nets:
                self._lock(net.base_name, locks)
            yield
            self._wait(max_pending=0)

    def list_due_tags(self, iteration: int) -> list[str]:
        tags = [str(iteration)] if iteration % self._numbered_every == 0 else []
        if iteration == self._nets[0].settings.max_batches:
            tags.append(FINAL)
        return [LAST, *tags] if tags or iteration % self._last_every == 0 else []

    def save(self, tags: list[str], snapshot: Snapshot, state: RunState, wait: bool) -> list[Path]:
        """Start writing a checkpoint. Return its weights files, in reverse network order.

        With `wait`, block until it is written and raise any error. Otherwise, only warn of errors.
        """
        for pending_tags, pending in self._pending:
            if LAST in tags and pending_tags == [LAST]:
                pending.cancel()  # On a slow disk, skip a queued write that this one would replace.
        job = partial(self._write, tags, snapshot, state, self._draw_samples())
        job = partial(self._write_or_rescue, job, snapshot) if wait else partial(_try_write, job)
        self._pending.append((tags, self._thread.submit(job)))
        self._wait(max_pending=0 if wait else _MAX_PENDING)
        return list(self.files.list_files(tags))

    def _wait(self, max_pending: int) -> None:
        self._pending = deque(each for each in self._pending if not each[1].cancelled())
        while len(self._pending) > max_pending:
            self._pending.popleft()[1].result()

    def _write(
        self, tags: list[str], snapshot: Snapshot, state: RunState, picture: Image | None
    ) -> None:
        sources = self.files.list_files(tags)
        parts = {path: self._serialize(snapshot, *source) for path, source in sources.items()}
        best = self.files.get_path(BEST)
        if BEST in tags:
            self._best, self._best_is_saved = parts[best], False
        elif self._best and not (self._best_is_saved and best.exists()):
            parts[best] = self._best  # BASE_best failed to save or was deleted, so rewrite it.

        writers: dict[Path, Writer] = {p: methodcaller("writelines", parts[p]) for p in parts}
        last = [self.files.get_path(LAST, net) for net in self._nets if LAST in tags]
        make_folder(self._folder)
        self.files.keep_earlier_files(parts)
        for path in writers.keys() - last:
            write_together({path: writers[path]})
            self._best_is_saved |= path == best
        if last:
            arrays = snapshot.arrays.result()
            rest = {name: array for name, array in arrays.items() if not name.endswith(".weights")}
            saved = StateFile(state, [files.digest_parts(parts[path]) for path in last], rest)
            # Rename the .state file into place first. If the run is then killed, `resume` uses the
            # digests in that file to finish renaming the weights files.
            first: dict[Path, Writer] = {self.files.state_path: lambda f: write_state(f, saved)}
            write_together(first | {path: writers[path] for path in last})
        if picture is not None:
            for tag in tags:
                write_image(self.files.get_path(tag).with_suffix(".jpg"), picture)

    def _write_or_rescue(self, write: Callable[[], None], snapshot: Snapshot) -> None:
        """Write the checkpoint that ends a run. On failure, save weights in a temporary folder."""
        try:
            write()
        except DusknetError:
            for index, net in enumerate(self._nets):
                parts = self._serialize(snapshot, index, files.choose_array(FINAL, net))
                final, last = self.files.get_path(FINAL, net), self.files.get_path(LAST, net)
                with suppress(OSError, DusknetError):
                    if files.digest_file(final) != files.digest_parts(parts):
                        path = Path(mkdtemp(prefix="dusknet-"), last.name)
                        write_together({path: methodcaller("writelines", parts)})
                        log.warning(f"{last.parent} has failed, so the weights are saved as {path}")
            raise

    def _serialize(self, snapshot: Snapshot, index: int, array: str) -> FileParts:
        values, seen = snapshot.arrays.result()[f"{index}.{array}"], snapshot.seen[index]
        return serialize_weights(replace(self._headers[index], values=values, seen=seen))

    def _lock(self, base: str, locks: ExitStack) -> None:
        try:
            locks.enter_context(FileLock(self._folder / f".{base}.lock", timeout=0))
        except Timeout:
            cause = f"another run is writing {base}'s checkpoints here; use another folder or name"
            raise DusknetError(cause, self._folder) from None
        except (OSError, NotImplementedError):
            warn_once(f"{self._folder} cannot be locked, so a second run into it is not refused")


def _try_write(write: Callable[[], None]) -> None:
    try:
        write()
    except DusknetError as error:
        log.warning(f"{error}; the previous checkpoint is whole, and training goes on")
