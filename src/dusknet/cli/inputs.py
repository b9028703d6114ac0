"""Loading the models and images named on the command line, and saving the output pictures."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader, TextIOWrapper, UnsupportedOperation
from pathlib import Path
from time import perf_counter
from typing import Literal, TypedDict

from PIL import Image

from dusknet.api.model import Model, load
from dusknet.errors import DusknetError
from dusknet.formats.datafile import DataFile
from dusknet.formats.images import Pixels, has_signature, read_image
from dusknet.formats.lists import list_images, read_names
from dusknet.formats.model_file import is_model_file
from dusknet.formats.overwrite import DistinctPaths, record_input
from dusknet.formats.predictions import write_picture
from dusknet.formats.reading import find_path, unquote
from dusknet.formats.weights import refuse_foreign_model
from dusknet.formats.writing import make_folder
from dusknet.log import log, replace_controls
from dusknet.model.network import Network

_PROMPT = "Enter Image Path: "


class ModelFlags(TypedDict, total=False):
    size: int
    device: str
    precision: str
    dialect: str
    xnor_padding: Literal[0, -1]


def load_model(cfg: str, weights: str | None, flags: ModelFlags) -> Model:
    model = load(cfg, weights, **flags)
    if not is_model_file(cfg):
        warn_if_random(weights)
    return model


def load_named_model(path: str, weights: str | None, names: str | None, flags: ModelFlags) -> Model:
    """Load a model file, or a cfg with its weights and, by default, the .names file beside it."""
    if not (names or is_model_file(path)) and Path(path).name:
        beside = Path(path).with_suffix(".names")
        names = str(beside) if beside.exists() else None
    return load(path, weights, names, **flags)


def split_weights(model: str, words: Sequence[str | None], last: str) -> tuple[str | None, str]:
    """Split the words after MODEL into WEIGHTS, which only a cfg has, and the argument `last`.

    WEIGHTS is None among `words` if it was given as `-`, which leaves a cfg's weights random.
    """
    given = [word for word in words if word is not None]
    if len(given) == 2:
        return given[0], given[1]
    if given and is_model_file(model):
        return None, given[0]
    refuse_foreign_model(model)
    if given and words[0] is None:
        warn_if_random(None)
        return None, given[0]
    missing = last if is_model_file(model) else f"WEIGHTS or {last}"
    raise DusknetError(f"{missing} is missing: MODEL is a model file, or a cfg and its weights")


def load_detector(data: DataFile, cfg: str, weights: str | None, flags: ModelFlags) -> Model:
    model = load_model(cfg, weights, flags)
    classes = model.detector.classes
    model.names = read_names(data.find_file("names"), classes)
    return model


def warn_if_random(weights: str | None) -> None:
    if weights is None:
        log.warning("no weights were given, so the network's are random")


def parse_layer_number(text: str, net: Network) -> int:
    if not text.isdecimal() or int(text) >= len(net.layers):
        cause = f"has the layers 0 to {len(net.layers) - 1}, so LAYER cannot be {text}"
        raise DusknetError(cause, net.net_section.path)
    return int(text)


class Pictures:
    """Writes the output picture for each input image.

    As in Darknet, each picture overwrites NAME.jpg. If the input is a folder, each picture gets
    its own file in the folder NAME instead.
    """

    def __init__(self, name: str, source: str | None, named_by_user: bool) -> None:
        self.folder, self._latest = Path(name), Path(f"{name}.jpg")
        self._source_folder = source if source and _is_folder(source) else None
        self._paths, self._named_by_user = DistinctPaths(), named_by_user
        if named_by_user and source is None and not _is_absent_or_a_result(self._latest):
            cause = "would be lost, and may be among the images to come; name another output"
            raise DusknetError(cause, self._latest)

    def save(self, picture: Image.Image, image: Path) -> None:
        if self._source_folder:
            self.save_in_folder(picture, image.relative_to(self._source_folder))
        else:
            write_picture(self._latest, picture, keep_others=self._named_by_user)

    def save_in_folder(self, picture: Image.Image, name: Path) -> None:
        path = self._paths.take(self.folder / (name if name.suffix == ".jpg" else f"{name}.jpg"))
        make_folder(path.parent)
        write_picture(path, picture, keep_others=self._named_by_user)

    def is_latest(self, path: Path) -> bool:
        """Whether `path` is NAME.jpg, and holds a picture that dusknet drew."""
        return os.path.realpath(path) == os.path.realpath(self._latest) and (
            path.exists() and _is_absent_or_a_result(path)
        )


def read_given_images(
    image: str | None, pictures: Pictures | None = None
) -> Iterator[tuple[str, Path, Pixels]]:
    """Read an image, a folder of images, or else the paths on standard input.

    Yields each image's path as written, its resolved path, and its pixels. An unreadable image
    raises an error only after all the others are yielded. Files that `pictures` wrote are skipped.
    """
    unreadable = 0
    in_folder = _list_folder(Path(image), pictures) if image and _is_folder(image) else []
    for name in in_folder or ([image] if image else _prompt_for_paths()):
        path = find_path(name, beside=Path())
        try:
            if not image and pictures and pictures.is_latest(path):
                log.warning(f"{name} is this command's own picture; skipped")
                continue
            pixels = read_image(path)
        except DusknetError as error:
            if image and not in_folder:
                raise
            log.warning(f"{error}; skipped")
            unreadable += 1
        else:
            yield name, path, pixels
    if unreadable:
        raise DusknetError(f"{unreadable} of the images could not be read")


def _is_folder(name: str) -> bool:
    return os.path.isdir(name)  # noqa: PTH112  (Path.is_dir raises on an overlong name.)


@contextmanager
def report_time(name: str) -> Iterator[None]:
    start = perf_counter()
    yield
    print(
        f"{replace_controls(name)}: Predicted in {1000 * (perf_counter() - start):f} milli-seconds."
    )


def _is_absent_or_a_result(path: Path) -> bool:
    return not path.exists() or has_signature(path)


def _list_folder(folder: Path, pictures: Pictures | None) -> list[str]:
    images = list_images(folder)
    if pictures and (results := pictures.folder.absolute()).is_dir():
        others = [each for each in images if results not in each.absolute().parents]
        images = others or images
    for path in images:  # Protect all inputs now, so that no output overwrites one not yet read.
        with suppress(OSError):
            record_input(path)
    return [*map(str, images)]


def _prompt_for_paths() -> Iterator[str]:
    print(_PROMPT, end="", flush=True)
    if isinstance(sys.stdin, TextIOWrapper) and isinstance(sys.stdin.buffer, BufferedReader):
        with suppress(UnsupportedOperation):  # The encoding is fixed once reading has begun.
            encoding = json.detect_encoding(sys.stdin.buffer.peek())
            sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape")
    for line in sys.stdin:
        if name := unquote(line.strip().removeprefix("\ufeff")):
            yield name
        print(_PROMPT, end="", flush=True)
    print()
