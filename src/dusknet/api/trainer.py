"""Training steps for a loop of one's own."""

from numpy.typing import ArrayLike
from torch import Tensor

from dusknet.network import Network
from dusknet.training import trainer


class Trainer:
    """Trains a network by its cfg's recipe, on the device that the network is on.

    Weights, batch-norm statistics and losses are fp32. `precision` is that of the activations:
    "fp16" by default on a GPU and "fp32" on a CPU.
    """

    def __init__(self, net: Network, *, precision: str | None = None) -> None:
        self._trainer = trainer.Trainer(net, precision=precision)

    @property
    def iteration(self) -> int:
        """How many iterations are done, going by the images that the network has seen."""
        return self._trainer.iteration

    @property
    def rate(self) -> float:
        """The learning rate of the latest iteration."""
        return self._trainer.rate

    def step(self, images: Tensor | ArrayLike, truth: Tensor | ArrayLike) -> Tensor:
        """Train on the cfg's `batch` of images, subdivision by subdivision, and update once.

        `images` is (N, C, H, W) from 0 to 1. A detector's `truth` is (N, boxes, 5): centre x,
        centre y, width and height as fractions of the image, and class; a row whose x is 0 ends
        an image's list. Other networks' truth has the shape of their output.

        Returns the cost per image, on the device. Nothing waits for it until it is read.
        """
        return self._trainer.step(images, truth)
