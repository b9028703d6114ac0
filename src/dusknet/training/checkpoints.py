"""Checkpoints under Darknet's names."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
from PIL.Image import Image

from dusknet.errors import DusknetError
from dusknet.formats.datafile import DataFile
from dusknet.formats.files import make_folder
from dusknet.formats.images import write_image
from dusknet.formats.weights import Weights, write_weights
from dusknet.network import Network
from dusknet.training.divergence import diverged

_BACKUP = "backup"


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
        samples: Callable[[], Image] | None = None,
    ) -> None:
        self._nets, self._folder, self._samples = nets, folder, samples
        usual = 1000 if nets[0].settings.max_batches < 10000 else 10000
        self._numbered_every, self._last_every = numbered_every or usual, last_every
        self._last_tags = ["last", *[_BACKUP] * dot_backup]
        self._writer = ThreadPoolExecutor(1, "dusknet-writer")
        self._writing: list[Future[None]] = []
        if len({base_name(net) for net in nets}) < len(nets):
            cause = "the cfg files' names are alike up to the first dot, so their weights would be"
            raise DusknetError(cause, nets[-1].net_section.path)
        make_folder(self._folder)

    @classmethod
    def of_project(cls, net: Network, data: DataFile) -> Self:
        return cls([net], data.folder("backup"), data.options.saveweights, data.options.savelast)

    def due(self, iteration: int) -> list[str]:
        numbered = iteration % self._numbered_every == 0
        last = iteration % self._last_every == 0 and self._numbered_every > self._last_every
        return [str(iteration)] * numbered + self._last_tags * last

    def path(self, tag: str, net: Network | None = None) -> Path:
        base = base_name(net or self._nets[0])
        return self._folder / (f"{base}.backup" if tag == _BACKUP else f"{base}_{tag}.weights")

    def save(self, tags: list[str]) -> list[Path]:
        """Returns the weights files, with the first network's last."""
        self.wait()
        files: dict[Path, Weights] = {}
        for net in reversed(self._nets):
            weights = net.snapshot()
            if not np.isfinite(weights.values).all():
                raise diverged(net, "the weights are no longer finite")
            files |= {self.path(tag, net): weights for tag in tags}
        self._writing = [self._writer.submit(write_weights, *file) for file in files.items()]
        if self._samples:
            picture, names = self._samples(), (self.path(tag).with_suffix(".jpg") for tag in tags)
            self._writing += [self._writer.submit(write_image, name, picture) for name in names]
        return list(files)

    def wait(self) -> None:
        """Finish the writes under way, and raise their errors."""
        while self._writing:
            self._writing.pop().result()

    def close(self) -> None:
        self._writer.shutdown()
        self.wait()
