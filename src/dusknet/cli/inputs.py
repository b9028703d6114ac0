"""The models and images that a command's arguments name."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader, TextIOWrapper, UnsupportedOperation
from pathlib import Path
from time import perf_counter
from typing import NamedTuple, TypedDict, Unpack

from PIL import Image

from dusknet.errors import DusknetError
from dusknet.formats.datafile import DataFile
from dusknet.formats.files import find_path, make_folder
from dusknet.formats.images import Pixels, read_image, write_image
from dusknet.formats.lists import list_images, read_names
from dusknet.formats.overwrite import DistinctPaths, record_input
from dusknet.formats.text import unquote
from dusknet.graph.compile import Target
from dusknet.inference.detector import Detector, get_head_options
from dusknet.inference.engine import Engine
from dusknet.kernels.specs import PadValue
from dusknet.log import log, replace_controls
from dusknet.model.dialect import Dialect
from dusknet.model.layers.class_tree import TREE_THRESHOLD
from dusknet.model.network import Network

_PROMPT = "Enter Image Path: "
_SIGNATURE = b"dusknet"  # The JPEG comment that marks a picture as a result.


class ModelFlags(TypedDict, total=False):
    device: str
    precision: str
    dialect: str
    xnor_padding: PadValue


class Project(NamedTuple):
    data: DataFile
    names: list[str]
    detector: Detector
    dialect: Dialect


def open_project(
    data: str,
    cfg: str,
    weights: str | None,
    hier: float = TREE_THRESHOLD,
    **flags: Unpack[ModelFlags],
) -> Project:
    data_file, net = DataFile(data), open_network(cfg, weights, flags.get("dialect"))
    net.check_tree_options(hier)
    names = read_names(data_file.file("names"), get_head_options(net).classes)
    return Project(data_file, names, Detector(open_engine(net, flags)), net.dialect)


def open_network(cfg: str, weights: str | None, dialect: str | None) -> Network:
    net = Network.from_cfg(cfg, dialect)
    if weights is None:
        log.warning("no weights were given, so the network's are random")
    else:
        net.load_weights(weights)
    return net


def open_engine(net: Network, flags: ModelFlags, outputs: Sequence[int] = ()) -> Engine:
    chosen = flags.get("device"), flags.get("precision"), flags.get("xnor_padding", 0)
    return Engine(net, Target.chosen(*chosen), outputs)


def parse_layer_number(written: str, net: Network) -> int:
    if not written.isdecimal() or int(written) >= len(net.layers):
        cause = f"has the layers 0 to {len(net.layers) - 1}, so LAYER cannot be {written}"
        raise DusknetError(cause, net.net_section.path)
    return int(written)


class Pictures:
    """Writes a picture for each of a command's images.

    It goes to NAME.jpg, as in Darknet. The images of a folder each get one in the folder NAME.
    """

    def __init__(self, name: str, source: str | None, named_by_user: bool) -> None:
        self.folder, self._latest = Path(name), Path(f"{name}.jpg")
        self._source_folder = source if source and is_folder(source) else None
        self._paths = DistinctPaths()
        if named_by_user and source is None and not _is_absent_or_a_result(self._latest):
            cause = "would be lost, and may be among the images to come; name another output"
            raise DusknetError(cause, self._latest)

    def save(self, picture: Image.Image, image: Path) -> None:
        if self._source_folder:
            self.save_in_folder(picture, image.relative_to(self._source_folder))
        else:
            _write_result(self._latest, picture)

    def save_in_folder(self, picture: Image.Image, name: Path) -> None:
        path = self._paths.take(self.folder / (name if name.suffix == ".jpg" else f"{name}.jpg"))
        make_folder(path.parent)
        _write_result(path, picture)

    def is_latest(self, path: Path) -> bool:
        """Whether that file is NAME.jpg, holding a result."""
        return os.path.realpath(path) == os.path.realpath(self._latest) and (
            path.exists() and _is_absent_or_a_result(path)
        )


def _write_result(path: Path, picture: Image.Image) -> None:
    picture.info["comment"] = _SIGNATURE
    write_image(path, picture)


def read_given_images(
    image: str | None, pictures: Pictures | None = None
) -> Iterator[tuple[str, Path, Pixels]]:
    """Yield each image's path as written, its path as found, and its pixels.

    Unreadable images are an error only at the end. The command's own `pictures` are left out.
    """
    unreadable = 0
    in_folder = _list_folder(Path(image), pictures) if image and is_folder(image) else []
    for name in in_folder or ([image] if image else _asked_for_paths()):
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


def is_folder(name: str) -> bool:
    return os.path.isdir(name)  # noqa: PTH112  (Path.is_dir raises on an overlong name)


@contextmanager
def report_time(name: str) -> Iterator[None]:
    start = perf_counter()
    yield
    print(
        f"{replace_controls(name)}: Predicted in {1000 * (perf_counter() - start):f} milli-seconds."
    )


def _is_absent_or_a_result(path: Path) -> bool:
    try:
        with Image.open(path) as picture:
            return picture.info.get("comment") == _SIGNATURE
    except OSError:
        return not path.exists()


def _list_folder(folder: Path, pictures: Pictures | None) -> list[str]:
    images = list_images(folder)
    if pictures and (results := pictures.folder.absolute()).is_dir():
        others = [each for each in images if results not in each.absolute().parents]
        images = others or images
    for path in images:  # An early result must not replace an image that has yet to be read.
        with suppress(OSError):
            record_input(path)
    return [*map(str, images)]


def _asked_for_paths() -> Iterator[str]:
    print(_PROMPT, end="", flush=True)
    if isinstance(sys.stdin, TextIOWrapper) and isinstance(sys.stdin.buffer, BufferedReader):
        with suppress(UnsupportedOperation):  # it has been read from
            encoding = json.detect_encoding(sys.stdin.buffer.peek())
            sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape")
    for line in sys.stdin:
        if name := unquote(line.strip().removeprefix("\ufeff")):
            yield name
        print(_PROMPT, end="", flush=True)
    print()
