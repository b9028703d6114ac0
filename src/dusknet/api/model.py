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
        weights: A .weights file, or one from `dusknet pack`. The default is random weights.
        names: A names file, a .data file that points to one, or a list of names. By default the
            classes are numbered.
        device: "cpu", "cuda", "cuda:1" or "mps"; the best one present by default.
        precision: "fp32", "fp16" or "bf16"; fp16 on a GPU and fp32 on a CPU by default.
        dialect: The Darknet fork to follow, "alexeyab" or "pjreddie". By default it is inferred
            from the files, or else "alexeyab".
        xnor_padding: The value that xnor layers pad their input with: 0, as in training, or -1, as
            in Darknet's packed inference.
    """
    target = Target.from_options(device, precision, xnor_padding)
    model = Model(Engine(load_network(cfg, weights, dialect), target))
    if names is not None:
        model.names = _resolve_names(names, len(model.names))
    return model


class Model:
    """A network that is ready for inference. `dusknet.load` makes one."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def __getstate__(self) -> dict[str, object]:
        """Pickle without the cached detector and classifier, which are rebuilt on first use."""
        return {"engine": self.engine, "names": self.names}

    @cached_property
    def names(self) -> list[str]:
        """The class names. The default is "0", "1" and so on."""
        net = self.engine.net
        outputs = math.prod(net.shapes[len(net.layers) - 1])
        classes = list(net.heads.values())[-1].options.classes if net.heads else outputs
        return [str(class_id) for class_id in range(classes)]

    @property
    def device(self) -> torch.device:
        return self.engine.device

    @cached_property
    def detector(self) -> Detector:
        return Detector(self.engine)

    @cached_property
    def classifier(self) -> Classifier:
        return Classifier(self.engine)

    def __call__(self, x: Tensor | ArrayLike) -> list[Tensor]:
        """Return each head's output, or else the last layer's. `x` is (N, C, H, W), in [0, 1]."""
        return self.engine(as_tensor(x))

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
        """Find objects in an image file, an 8-bit RGB array, a PIL image, or a list of these.

        `letter_box` keeps the aspect ratio even if the cfg does not ask for that.
        """
        if not isinstance(image, list | tuple):
            return self.detect([image], thresh, nms, letter_box=letter_box)[0]
        options = DetectOptions(thresh, nms, letter_box)
        results: list[Detections] = []
        for batch in batch_images(map(_open_image, image), self.detector.batch_size):
            with self.detector.submit([pixels for _, pixels in batch], options) as wait_for_boxes:
                # Copy arrays, because the caller may overwrite them before plotting the result.
                sources = [file or pixels.copy() for file, pixels in batch]
                results += map(Detections, sources, wait_for_boxes(), repeat(self.names))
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
        """Return the `top` likeliest classes, best first. Given a list, do so for each image."""
        if not isinstance(image, list | tuple):
            return self.classify([image], top)[0]
        if top < 1:
            raise DusknetError(f"top must be at least 1, not {top}")
        classifier = self.classifier
        return [
            [Classification(self.names[i], i, p) for i, p in take_top_k(probabilities, top)]
            for batch in batch_images(map(_open_image, image), classifier.batch_size)
            for probabilities in classifier.predict([x for _, x in batch], classifier.default_views)
        ]

    def export(self, path: StrPath, *, raw: bool = False) -> None:
        """Write an ONNX model that outputs boxes and scores. With `raw`, it outputs `model(x)`."""
        from dusknet.graph.onnx_export import export_onnx

        check_export_path(path)
        export_onnx(self.engine.net, self.names, path, raw, self.engine.target.xnor_padding)

    def explain(self) -> str:
        """Return a table of each inference step's kernel, and why any step uses a slower one."""
        return explain(self.engine, batch=1)


def check_export_path(path: StrPath) -> None:
    if Path(path).suffix.lower() != ".onnx":
        raise DusknetError("export writes ONNX only, so the name must end in .onnx", path)


def _resolve_names(names: StrPath | Sequence[str], classes: int) -> list[str]:
    if not isinstance(names, str | PathLike):
        if len(names) != classes:
            cause = f"{len(names)} names were given, but the network has {classes} classes"
            raise DusknetError(cause)
        return list(names)
    if Path(names).suffix.lower() == ".data":
        names = DataFile(names).find_file("names", "labels")
    return read_names(names, classes)


def _open_image(image: ImageLike) -> tuple[ImageFile | None, Pixels]:
    """Return the image's file (None if it cannot be read again) and the image's pixels."""
    if isinstance(image, str | PathLike):
        return ImageFile.find(image), read_image(image)
    return None, _convert_to_rgb(image)


def _convert_to_rgb(image: Pixels | Image.Image) -> Pixels:
    if isinstance(image, Image.Image):
        return from_pillow(image)
    pixels = np.asarray(image)
    shaped = pixels.ndim in (2, 3) and pixels.shape[2:] in ((), (1,), (3,), (4,))
    if pixels.dtype != np.uint8 or not shaped or not pixels.size:
        given = f"{pixels.dtype} of shape {pixels.shape}"
        raise DusknetError(f"an image array is uint8 of shape (height, width, 3), not {given}")
    colours = np.atleast_3d(pixels)[..., :3]
    return colours if colours.shape[2] == 3 else colours.repeat(3, 2)
