"""Checkpoints under Darknet's names."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from dusknet.formats.datafile import DataFile
from dusknet.formats.files import make_folder
from dusknet.formats.weights import write_weights
from dusknet.network import Network
from dusknet.training.divergence import diverged


def base_name(net: Network) -> str:
    """The cfg's name up to its first dot, which Darknet names a run's files after."""
    return net.net_section.path.name.partition(".")[0]


class Checkpoints:
    """Writes on a thread of its own, so that the device does not wait for the disk."""

    def __init__(self, net: Network, data: DataFile) -> None:
        self._net, self._folder = net, data.folder("backup")
        usual = 1000 if net.settings.max_batches < 10000 else 10000
        self._numbered_every = data.options.saveweights or usual
        self._last_every = data.options.savelast
        self._writer = ThreadPoolExecutor(1, "dusknet-writer")
        self._writing: list[Future[None]] = []
        make_folder(self._folder)

    def due(self, iteration: int) -> list[str]:
        numbered = iteration % self._numbered_every == 0
        last = iteration % self._last_every == 0 and self._numbered_every > self._last_every
        return [str(iteration)] * numbered + ["last"] * last

    def path(self, tag: str) -> Path:
        return self._folder / f"{base_name(self._net)}_{tag}.weights"

    def save(self, tags: list[str]) -> list[Path]:
        self.wait()
        weights = self._net.snapshot()
        if not np.isfinite(weights.values).all():
            raise diverged(self._net, "the weights are no longer finite")
        paths = [self.path(tag) for tag in tags]
        self._writing = [self._writer.submit(write_weights, path, weights) for path in paths]
        return paths

    def wait(self) -> None:
        """Finish the writes under way, and raise their errors."""
        while self._writing:
            self._writing.pop().result()

    def close(self) -> None:
        self._writer.shutdown()
        self.wait()
