"""Loading a model, running it and saving it."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from dusknet.api.detections import Classification, Detections, ImageFile, Origin
from dusknet.api.inputs import Classes, ImageLike, copy_if_borrowed, find_class_ids, open_image
from dusknet.data.resize import as_tensor
from dusknet.devices import DeviceLike
from dusknet.errors import DusknetError, StrPath, add_location
from dusknet.formats.boxes import Boxes
from dusknet.formats.cfg import parse_cfg
from dusknet.formats.darknet_files import write_darknet_files
from dusknet.formats.datafile import DataFile
from dusknet.formats.lists import parse_names
from dusknet.formats.model_file import ModelFile, is_model_file, write_model_file
from dusknet.formats.reading import read_text
from dusknet.formats.writing import make_folder
from dusknet.formats.zoo import describe_model
from dusknet.graph.compile import Target
from dusknet.inference.classifier import Classifier, take_top_k
from dusknet.inference.detector import DetectOptions, Detector
from dusknet.inference.engine import Engine
from dusknet.inference.explain import explain
from dusknet.inference.stream import Predictor, batch_images
from dusknet.inference.tiling import TiledDetector
from dusknet.log import log, silence_log
from dusknet.model.dialect import choose_dialect
from dusknet.model.loading import load_contents, load_with_contents, resize_network
from dusknet.model.network import Network

if TYPE_CHECKING:  # The methods import these on first use, so that `detect` need not wait for them.
    from dusknet.api.evaluate import ClassifierReport, DetectorReport
    from dusknet.api.predict import PredictReport
    from dusknet.api.stream import Sources

_WARM_UP_RUNS = 3  # These build a plan, capture its CUDA graph and replay that.


def load(
    cfg: StrPath,
    weights: StrPath | None = None,
    names: StrPath | Sequence[str] | None = None,
    *,
    size: int | tuple[int, int] | None = None,
    device: DeviceLike = None,
    precision: str | None = None,
    dialect: str | None = None,
    xnor_padding: Literal[0, -1] | None = None,
) -> "Model":
    """Load a model for inference.

    Args:
        cfg: A cfg, a model file (.safetensors), or a name from `dusknet models`. The last two
            supply the weights, and the defaults of `names`, `dialect` and `xnor_padding`.
        weights: A .weights file, or one from `dusknet pack`. The default is random weights.
        names: A names file, a .data file that points to one, or a list of names. By default the
            classes are numbered.
        size: The input's width and height, in place of the cfg's. One number gives a square.
        device: "cpu", "cuda", "cuda:1" or "mps"; the best one present by default.
        precision: "fp32", "fp16" or "bf16"; fp16 on a GPU and fp32 on a CPU by default.
        dialect: The Darknet fork to follow, "alexeyab" or "pjreddie". By default it is inferred
            from the files, or else "alexeyab".
        xnor_padding: The value that xnor layers pad their input with: 0, as in training, or -1, as
            in Darknet's packed inference.
    """
    target = Target.from_options(device, precision, xnor_padding or 0)
    net, contents = load_with_contents(cfg, weights, dialect, target.device)
    if size is not None:
        net, contents = resize_network(net, contents, size)
    if xnor_padding is None:
        target = replace(target, xnor_padding=contents.xnor_padding)
    if names is not None:
        resolved, text = _resolve_names(names, net.classes)
        contents = replace(contents, names=resolved, names_text=text)
    elif len(contents.names) not in (0, net.classes):
        cause = f"has {len(contents.names)} names, but its network has {net.classes} classes"
        raise DusknetError(cause, cfg)
    return Model(Engine.adopt(net, target), contents)


class Model:
    """A network that is ready for inference. `dusknet.load` makes one."""

    def __init__(self, engine: Engine, contents: ModelFile) -> None:
        self.engine, self._contents = engine, contents
        self.thresh, self.nms = contents.thresh, contents.nms
        """The default thresholds of `detect`. `save` stores them."""

    def __getstate__(self) -> dict[str, object]:
        """Pickle without the cached detector and classifier, which are rebuilt on first use."""
        return {k: v for k, v in vars(self).items() if k not in ("detector", "classifier")}

    @cached_property
    def names(self) -> list[str]:
        """The class names. The default is "0", "1" and so on."""
        return self._contents.names.copy() or _number_classes(self.engine.net)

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
        self,
        image: ImageLike,
        thresh: float | None = ...,
        nms: float | None = ...,
        *,
        classes: Classes | None = ...,
        agnostic_nms: bool = ...,
        letter_box: bool = ...,
        tile: bool | int = ...,
    ) -> Detections: ...
    @overload
    def detect(
        self,
        image: list[ImageLike] | tuple[ImageLike, ...],
        thresh: float | None = ...,
        nms: float | None = ...,
        *,
        classes: Classes | None = ...,
        agnostic_nms: bool = ...,
        letter_box: bool = ...,
        tile: bool | int = ...,
    ) -> list[Detections]: ...
    def detect(
        self,
        image: ImageLike | list[ImageLike] | tuple[ImageLike, ...],
        thresh: float | None = None,
        nms: float | None = None,
        *,
        classes: Classes | None = None,
        agnostic_nms: bool = False,
        letter_box: bool = False,
        tile: bool | int = False,
    ) -> Detections | list[Detections]:
        """Find objects in an image, or in each image of a list.

        Args:
            image: A path, encoded bytes, an open binary file, an 8-bit RGB array or a PIL image.
            thresh: The lowest score that counts. The default is `self.thresh`.
            nms: The IoU above which a box suppresses a weaker one. The default is `self.nms`.
            classes: The names or numbers of the only classes to find.
            agnostic_nms: Let a box suppress boxes of other classes too.
            letter_box: Keep the aspect ratio, even if the cfg does not ask for that.
            tile: Also detect in overlapping tiles, to find small objects in a large photo. A
                number gives the tiles' side in pixels.
        """
        predictor = self.make_predictor(tile)
        options = self.make_options(thresh, nms, classes, agnostic_nms, letter_box)
        is_list = isinstance(image, list | tuple)
        images = image if isinstance(image, list | tuple) else [image]
        results = []
        for batch in batch_images(((x, open_image(x)) for x in images), predictor.batch_size):
            found = predictor.predict([pixels for _, pixels in batch], options)
            for (given, pixels), boxes in zip(batch, found, strict=True):
                source = str(given) if isinstance(given, str | PathLike) else None
                kept = (source and ImageFile.find(source)) or copy_if_borrowed(given, pixels)
                origin = Origin(kept, boxes.image_size, source)
                results.append(Detections(origin, boxes, self.names))
        return results if is_list else results[0]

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
            for batch in batch_images(enumerate(map(open_image, image)), classifier.batch_size)
            for probabilities in classifier.predict([x for _, x in batch], classifier.default_views)
        ]

    def stream(
        self,
        source: "Sources",
        thresh: float | None = None,
        nms: float | None = None,
        *,
        classes: Classes | None = None,
        agnostic_nms: bool = False,
        letter_box: bool = False,
        tile: bool | int = False,
        track: bool = False,
        line: Sequence[float] | None = None,
        top: int = 5,
        step: int = 1,
    ) -> Generator[Detections | Any, None, None]:
        """Yield `Detections`, or a classifier's `Classifications`, for each photo and frame.

        A source that cannot be read is skipped with a warning, unless none can be. The options
        that are not listed here are those of `detect`.

        Args:
            source: A photo, video, folder, glob, .txt list, URL or camera's number; an image in
                memory; or a list or iterator of these.
            track: Give each object an id that it keeps from frame to frame.
            line: X1, Y1, X2 and Y2 in pixels. Track, and count the objects that cross this line.
            top: The number of classes that a classifier gives.
            step: Use only every `step`th frame of a video.
        """
        from dusknet.api.stream import Stream, StreamOptions

        options = StreamOptions(
            thresh, nms, classes, agnostic_nms, letter_box, tile, track, line, top, step
        )
        return Stream(self, options).read_results(source)

    def predict(
        self,
        source: StrPath | int | Iterable[StrPath | int],
        *,
        out: StrPath | None = None,
        json: StrPath | None = None,
        csv: StrPath | None = None,
        labels: StrPath | None = None,
        show: bool = False,
        host: str = "127.0.0.1",
        port: int = 0,
        quiet: bool = False,
        **options: Any,
    ) -> "PredictReport":
        """Run `stream` with these `options`, and write the results, as `dusknet predict` does.

        On the main thread, Ctrl-C, SIGTERM and SIGHUP complete the files first, and then raise.

        Args:
            out: A folder for annotated pictures and videos, or a file for a single source.
            json: A file for each frame's `to_dict()`.
            csv: A file with a row for each detection.
            labels: A folder for the images with their predicted labels, to correct and train on.
            show: Serve the annotated frames to browsers, at `host` and `port` (0: any free one).
            quiet: Print no progress and no results.
        """
        from dusknet.api.predict import Outputs, predict
        from dusknet.api.stream import StreamOptions

        outputs = Outputs(out, json, csv, labels, (host, port) if show else None)
        return predict(self, source, StreamOptions(**options), outputs, quiet)

    def warm_up(self, batch_size: int = 1) -> None:
        """Compile the network for calls with this many images, so that the first is not slow."""
        if batch_size < 1:
            raise DusknetError(f"batch_size must be at least 1, not {batch_size}")
        settings, photo = self.engine.net.settings, BytesIO()
        Image.new("RGB", (settings.width, settings.height)).save(photo, "JPEG")
        run = self.detect if self.engine.net.heads else self.classify
        for _ in range(_WARM_UP_RUNS):
            run([photo.getvalue()] * batch_size)

    def evaluate(self, data: StrPath) -> "DetectorReport | ClassifierReport":
        """Score the model on a folder of labelled images, a .data file or a data.yaml.

        Only the validation images are scored, if there are any. Classes are matched by name.
        """
        from dusknet.api.evaluate import evaluate_classifier, evaluate_detector

        net, held_out = self.engine.net, self._contents.held_out
        report = (
            evaluate_detector(self.detector, self.names, data, self.nms, held_out)
            if net.heads
            else evaluate_classifier(self.classifier, self.names, data, held_out)
        )
        return replace(report, model=describe_model(str(net.net_section.path)))

    def quantize(self, data: StrPath) -> "Model":
        """Return an int8 model, calibrated on up to 200 images, which need no labels.

        `data` is a folder, a glob, a .txt list, a .data file or a data.yaml.
        """
        from dusknet.api.quantize import quantize

        net, target = self.engine.net, self.engine.target
        contents = quantize(net, self._collect_contents(), data)
        with silence_log():  # The cfg's warnings have been given already.
            int8_net = load_contents(contents, net.net_section.path, device=target.device)
        return Model(Engine.adopt(int8_net, target), contents)

    def save(self, path: StrPath) -> None:
        """Write a model file, which `dusknet.load` opens with no other file."""
        if not is_model_file(path):
            raise DusknetError("a model file's name must end in .safetensors", path)
        write_model_file(path, self._collect_contents())

    def export(self, path: StrPath, *, raw: bool = False, end_to_end: bool = False) -> list[Path]:
        """Write the model in the format that the suffix names, and return the files written.

        A .safetensors file is a model file, and a .weights file comes with its cfg and names. An
        .onnx file outputs boxes and scores, or with `raw`, what `model(x)` does. With `end_to_end`
        it takes an image's pixels, and outputs what `detect` or `classify` finds.
        """
        check_export(path, raw, end_to_end)
        make_folder(Path(path).parent)
        if Path(path).suffix.lower() == ".weights":
            contents = self._collect_contents()
            written = write_darknet_files(Path(path), contents)
            _warn_of_lost_settings(contents, path)
            return written
        if is_model_file(path):
            self.save(path)
        elif end_to_end:
            from dusknet.inference.end_to_end import export_end_to_end

            export_end_to_end(self.engine, self.names, path, DetectOptions(self.thresh, self.nms))
        else:
            from dusknet.graph.onnx_export import export_onnx

            export_onnx(self.engine.net, self.names, path, raw, self.engine.target.xnor_padding)
        return [Path(path)]

    def explain(self) -> str:
        """Return a table of each inference step's kernel, and why any step uses a slower one."""
        return explain(self.engine, batch=1)

    def make_predictor(self, tile: bool | int) -> Predictor[DetectOptions, Boxes]:
        if not tile:
            return self.detector
        size = self.engine.net.settings.width, self.engine.net.settings.height
        return TiledDetector(self.detector, size, None if tile is True else tile)

    def make_options(
        self,
        thresh: float | None,
        nms: float | None,
        classes: Classes | None,
        agnostic_nms: bool,
        letter_box: bool,
    ) -> DetectOptions:
        return DetectOptions(
            self.thresh if thresh is None else thresh,
            self.nms if nms is None else nms,
            letter_box,
            classes=None if classes is None else find_class_ids(classes, self.names),
            agnostic_nms=agnostic_nms,
        )

    def _collect_contents(self) -> ModelFile:
        """Return the contents that were loaded, with the names and settings as they are now."""
        contents, net = self._contents, self.engine.net
        if self.names != (contents.names or _number_classes(net)):
            names, _ = _resolve_names(self.names, net.classes)
            contents = replace(contents, names=names, names_text=None)
        return replace(
            contents,
            thresh=float(self.thresh),
            nms=float(self.nms),
            dialect=net.dialect.name,
            xnor_padding=self.engine.target.xnor_padding,
        )


def check_export(path: StrPath, raw: bool, end_to_end: bool) -> None:
    suffix = Path(path).suffix.lower()
    if suffix not in (".onnx", ".safetensors", ".weights"):
        raise DusknetError("the name must end in .onnx, .safetensors or .weights", path)
    if raw and suffix != ".onnx":
        raise DusknetError("only an .onnx file can have raw outputs", path)
    if end_to_end and (raw or suffix != ".onnx"):
        raise DusknetError("only an .onnx file without raw outputs can be end to end", path)
    if suffix == ".onnx" and not (find_spec("onnx") and find_spec("onnxscript")):
        raise DusknetError("exporting needs more packages: pip install 'dusknet[export]'")


def _warn_of_lost_settings(contents: ModelFile, path: StrPath) -> None:
    """Name the settings that Darknet's files have no place for, unless they are the defaults."""
    with silence_log():
        dialect = choose_dialect(None, parse_cfg(contents.cfg, path)).name
    defaults = ModelFile(cfg="", weights=b"", names=[], dialect=dialect)
    settings = {key: getattr(contents, key) for key in ("thresh", "nms", "dialect", "xnor_padding")}
    if lost := [f"{k}={v}" for k, v in settings.items() if v != getattr(defaults, k)]:
        cause = f"cannot store {', '.join(lost)}; give that again when you run the model"
        log.warning(add_location(cause, path))


def _number_classes(net: Network) -> list[str]:
    return [str(class_id) for class_id in range(net.classes)]


def _resolve_names(names: StrPath | Sequence[str], classes: int) -> tuple[list[str], str | None]:
    """Return the names, and the text of their file if they came from one."""
    if not isinstance(names, str | PathLike):
        if len(names) != classes:
            cause = f"{len(names)} names were given, but the network has {classes} classes"
            raise DusknetError(cause)
        return list(names), None
    if Path(names).suffix.lower() == ".data":
        names = DataFile(names).find_file("names", "labels")
    text = read_text(names, keep_bom=True)
    return parse_names(text, names, classes), text
