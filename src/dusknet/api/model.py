"""Loading a model and running it."""

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from os import PathLike
from typing import Literal, overload

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from dusknet.api.detections import Detections
from dusknet.compiler.engine import Engine
from dusknet.compiler.pipeline import Target
from dusknet.compiler.report import explain
from dusknet.data.workers import in_groups
from dusknet.devices import DeviceLike
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.images import Pixels, from_pillow, read_image
from dusknet.formats.lists import read_names
from dusknet.network import Network
from dusknet.tasks.classifier.guessing import Classifier, best
from dusknet.tasks.detector.finding import Detector, Search

ImageLike = StrPath | Pixels | Image.Image


@dataclass(frozen=True)
class Classification:
    name: str
    class_id: int
    confidence: float


def load(
    cfg: StrPath,
    weights: StrPath | None = None,
    names: StrPath | Sequence[str] | None = None,
    *,
    device: DeviceLike = None,
    precision: str | None = None,
    dialect: str | None = None,
    xnor_padding: Literal[0, -1] = 0,
) -> "Model":
    """Load a Darknet model for inference.

    Args:
        weights: A .weights file, or one from `dusknet pack`. Random weights if left out.
        names: A names file, or the names themselves. Classes are numbered without it.
        device: "cpu", "cuda", "cuda:1" or "mps"; the best one present by default.
        precision: "fp32", "fp16" or "bf16"; fp16 on a GPU and fp32 on a CPU by default.
        dialect: "alexeyab" or "pjreddie"; by default what the files tell, or else the first.
        xnor_padding: What xnor layers see past the image's edge: 0, as in training, or -1, as in
            Darknet's packed inference.
    """
    target = Target.chosen(device, precision, xnor_padding)
    net = Network.from_cfg(cfg, dialect)
    if weights is not None:
        net.load_weights(weights)
    return Model(Engine(net, target), _class_names(net, names))


class Model:
    """A network ready for inference. `dusknet.load` makes one."""

    names: list[str]

    def __init__(self, engine: Engine, names: list[str]) -> None:
        self._engine, self.names = engine, names

    @property
    def device(self) -> torch.device:
        return self._engine.device

    def __call__(self, x: Tensor | ArrayLike) -> list[Tensor]:
        """Each head's output, or else the last layer's, for (N, C, H, W) floats from 0 to 1."""
        return self._engine(torch.as_tensor(x))

    @overload
    def detect(
        self, image: ImageLike, thresh: float = ..., nms: float = ..., *, letter_box: bool = ...
    ) -> Detections: ...
    @overload
    def detect(
        self,
        image: list[ImageLike] | tuple[ImageLike, ...],
        thresh: float = ...,
        nms: float = ...,
        *,
        letter_box: bool = ...,
    ) -> list[Detections]: ...
    def detect(
        self,
        image: ImageLike | list[ImageLike] | tuple[ImageLike, ...],
        thresh: float = 0.25,
        nms: float = 0.45,
        *,
        letter_box: bool = False,
    ) -> Detections | list[Detections]:
        """Find objects in a file, an 8-bit RGB array or a PIL image. A list gives a list.

        `letter_box` keeps the aspect ratio even if the cfg does not ask for that.
        """
        if not isinstance(image, list | tuple):
            return self.detect([image], thresh, nms, letter_box=letter_box)[0]
        detector = self._detector
        results: list[Detections] = []
        for batch in _in_batches(image, detector.batch):
            with detector.finding(batch, Search(thresh, nms, letter_box)) as finds:
                # Copies, so that a result still plots right after the caller has reused its buffer.
                kept = [pixels.copy() for pixels in batch]
                results += map(Detections, kept, finds(), repeat(self.names))
        return results

    @overload
    def classify(self, image: ImageLike, top: int = ...) -> list[Classification]: ...
    @overload
    def classify(
        self, image: list[ImageLike] | tuple[ImageLike, ...], top: int = ...
    ) -> list[list[Classification]]: ...
    def classify(
        self, image: ImageLike | list[ImageLike] | tuple[ImageLike, ...], top: int = 5
    ) -> list[Classification] | list[list[Classification]]:
        """The `top` likeliest classes of an image, best first. A list gives a list."""
        if not isinstance(image, list | tuple):
            return self.classify([image], top)[0]
        if top < 1:
            raise DusknetError(f"top must be at least 1, not {top}")
        classifier = self._classifier
        return [
            [Classification(self.names[kind], kind, p) for kind, p in best(probabilities, top)]
            for batch in _in_batches(image, classifier.batch)
            for probabilities in classifier.probabilities(batch, classifier.usual_views)
        ]

    def export(self, path: StrPath, *, raw: bool = False) -> None:
        """Write an ONNX file that gives boxes and scores, or with `raw` what `model(x)` gives."""
        from dusknet.compiler.onnx_export import export_onnx

        net = deepcopy(self._engine.net).cpu()
        net.set_time_steps(1)
        export_onnx(net, self.names, path, raw, self._engine.target.xnor_padding)

    def explain(self) -> str:
        """Each step for one image of the cfg's size, its kernel, and why any is a fallback."""
        return explain(self._engine, batch=1)

    @cached_property
    def _detector(self) -> Detector:
        return Detector(self._engine)

    @cached_property
    def _classifier(self) -> Classifier:
        return Classifier(self._engine)


def _class_names(net: Network, names: StrPath | Sequence[str] | None) -> list[str]:
    outputs = math.prod(net.shapes[len(net.layers) - 1])
    classes = list(net.heads.values())[-1].options.classes if net.heads else outputs
    if names is None:
        return [str(number) for number in range(classes)]
    if isinstance(names, str | PathLike):
        return read_names(names, classes)
    if len(names) != classes:
        raise DusknetError(f"{len(names)} names were given, but the network has {classes} classes")
    return list(names)


def _in_batches(images: Sequence[ImageLike], size: int) -> Iterator[list[Pixels]]:
    return in_groups(map(_as_pixels, images), size)


def _as_pixels(image: ImageLike) -> Pixels:
    if isinstance(image, str | PathLike):
        return read_image(image)
    if isinstance(image, Image.Image):
        return from_pillow(image)
    pixels = np.asarray(image)
    shaped = pixels.ndim in (2, 3) and pixels.shape[2:] in ((), (1,), (3,), (4,))
    if pixels.dtype != np.uint8 or not shaped or not pixels.size:
        given = f"{pixels.dtype} of shape {pixels.shape}"
        raise DusknetError(f"an image array is uint8 of shape (height, width, 3), not {given}")
    colours = np.atleast_3d(pixels)[..., :3]
    return colours if colours.shape[2] == 3 else colours.repeat(3, 2)
