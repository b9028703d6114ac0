"""Loading a model and running it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from os import PathLike
from pathlib import Path
from typing import Literal, overload

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from dusknet.api.detections import Detections, ImageFile
from dusknet.data.resize import as_tensor
from dusknet.devices import DeviceLike
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.datafile import DataFile
from dusknet.formats.images import Pixels, from_pillow, read_image
from dusknet.formats.lists import read_names
from dusknet.graph.compile import Target
from dusknet.inference.classifier import Classifier, take_top_k
from dusknet.inference.detector import DetectOptions, Detector
from dusknet.inference.engine import Engine
from dusknet.inference.explain import explain
from dusknet.inference.stream import batch_images
from dusknet.model.loading import load_network
from dusknet.model.network import Network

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
        names: A names file, a .data file that names one, or the names themselves. Classes are
            numbered without it.
        device: "cpu", "cuda", "cuda:1" or "mps"; the best one present by default.
        precision: "fp32", "fp16" or "bf16"; fp16 on a GPU and fp32 on a CPU by default.
        dialect: "alexeyab" or "pjreddie"; by default what the files tell, or else the first.
        xnor_padding: What xnor layers see past the image's edge: 0, as in training, or -1, as in
            Darknet's packed inference.
    """
    target = Target.chosen(device, precision, xnor_padding)
    net = load_network(cfg, weights, dialect)
    return Model(Engine(net, target), _class_names(net, names))


class Model:
    """A network ready for inference. `dusknet.load` makes one."""

    names: list[str]

    def __init__(self, engine: Engine, names: list[str]) -> None:
        self._engine, self.names = engine, names

    def __getstate__(self) -> dict[str, object]:
        """Leave out the cached detector and classifier, which a copy makes again on first use."""
        return {"_engine": self._engine, "names": self.names}

    @property
    def device(self) -> torch.device:
        return self._engine.device

    def __call__(self, x: Tensor | ArrayLike) -> list[Tensor]:
        """Each head's output, or else the last layer's, for (N, C, H, W) floats from 0 to 1."""
        return self._engine(as_tensor(x))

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
        for batch in batch_images(map(_open_image, image), detector.batch):
            images = [pixels for _, pixels in batch]
            with detector.finding(images, DetectOptions(thresh, nms, letter_box)) as finds:
                # Copies, so that a result still plots right after the caller has reused its buffer.
                kept = [file or pixels.copy() for file, pixels in batch]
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
        classifier, views = self._classifier, self._classifier.usual_views
        return [
            [
                Classification(self.names[kind], kind, p)
                for kind, p in take_top_k(probabilities, top)
            ]
            for batch in batch_images(map(_open_image, image), classifier.batch)
            for probabilities in classifier.probabilities([pixels for _, pixels in batch], views)
        ]

    def export(self, path: StrPath, *, raw: bool = False) -> None:
        """Write an ONNX file that gives boxes and scores, or with `raw` what `model(x)` gives."""
        from dusknet.graph.onnx_export import export_onnx

        export_onnx(self._engine.net, self.names, path, raw, self._engine.target.xnor_padding)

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
        is_data_file = Path(names).suffix.lower() == ".data"
        return read_names(
            DataFile(names).file("names", "labels") if is_data_file else names, classes
        )
    if len(names) != classes:
        raise DusknetError(f"{len(names)} names were given, but the network has {classes} classes")
    return list(names)


def _open_image(image: ImageLike) -> tuple[ImageFile | None, Pixels]:
    """The file that the image can be read from again, if there is one, and its pixels."""
    if isinstance(image, str | PathLike):
        return ImageFile.find(image), read_image(image)
    return None, _as_pixels(image)


def _as_pixels(image: Pixels | Image.Image) -> Pixels:
    if isinstance(image, Image.Image):
        return from_pillow(image)
    pixels = np.asarray(image)
    shaped = pixels.ndim in (2, 3) and pixels.shape[2:] in ((), (1,), (3,), (4,))
    if pixels.dtype != np.uint8 or not shaped or not pixels.size:
        given = f"{pixels.dtype} of shape {pixels.shape}"
        raise DusknetError(f"an image array is uint8 of shape (height, width, 3), not {given}")
    colours = np.atleast_3d(pixels)[..., :3]
    return colours if colours.shape[2] == 3 else colours.repeat(3, 2)
