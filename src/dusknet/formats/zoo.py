"""The published Darknet models that can be loaded by name.

A name must always stand for the same files, because the model file that is made from them is cached
under that name.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from dusknet.errors import DusknetError, StrPath, suggest_spelling
from dusknet.formats.cache import RemoteFile, download_files, get_cache_folder
from dusknet.formats.reading import read_bytes, read_text, split_lines

_DARKNET = "https://github.com/AlexeyAB/darknet"
_DARKNET_FILES = (
    "https://raw.githubusercontent.com/AlexeyAB/darknet/59596d7880f6504768df41d6daa586f5cb2b932f"
)
_YOLO_FASTEST = "https://github.com/dog-qiuqiu/Yolo-Fastest"
_YOLO_FASTEST_FILES = (
    "https://raw.githubusercontent.com/dog-qiuqiu/Yolo-Fastest/"
    "96a2900d163196c396e73f3fdab04ca4dd9a2f70/ModelZoo/yolo-fastest-1.1_coco"
)
_YOLO_LICENSE = "YOLO License (public domain)"
_COCO_NAMES = RemoteFile(
    f"{_DARKNET_FILES}/cfg/coco.names",
    625,
    "634a1132eb33f8091d60f2c346ababe8b905ae08387037aed883953b7329af84",
)


@dataclass(frozen=True, kw_only=True)
class PublishedModel:
    input_size: int
    source: str
    licence: str
    cfg: RemoteFile
    weights: RemoteFile
    names: RemoteFile = _COCO_NAMES


MODELS = {
    "yolo-fastest": PublishedModel(
        input_size=320,
        source=_YOLO_FASTEST,
        licence=_YOLO_LICENSE,
        cfg=RemoteFile(
            f"{_YOLO_FASTEST_FILES}/yolo-fastest-1.1.cfg",
            9_685,
            "f6df5775c1e862998cf69046eba9265be3ae84dfe8b2caab7529823f0795bf70",
        ),
        weights=RemoteFile(
            f"{_YOLO_FASTEST_FILES}/yolo-fastest-1.1.weights",
            1_384_268,
            "1c445c42bbd6df63edea2cc69f99667b5650d663ca11e34b116240740cd42890",
        ),
    ),
    "yolov4-tiny": PublishedModel(
        input_size=416,
        source=_DARKNET,
        licence=_YOLO_LICENSE,
        cfg=RemoteFile(
            f"{_DARKNET_FILES}/cfg/yolov4-tiny.cfg",
            3_231,
            "f858e3724962eedf3ac44e3b6cb3f0c3d9ed067c306bb831f539c578b924c90e",
        ),
        # The checksum is the one that OpenVINO's Open Model Zoo lists for this address.
        weights=RemoteFile(
            f"{_DARKNET}/releases/download/darknet_yolo_v4_pre/yolov4-tiny.weights",
            24_251_276,
            "cf9fbfd0f6d4869b35762f56100f50ed05268084078805f0e7989efe5bb8ca87",
        ),
    ),
    "yolov7-tiny": PublishedModel(
        input_size=416,
        source=_DARKNET,
        licence=_YOLO_LICENSE,
        cfg=RemoteFile(
            f"{_DARKNET_FILES}/cfg/yolov7-tiny.cfg",
            7_562,
            "9fbd49151721a52d23112717c0d66552363c899befb8920a7c6857f4d9d8ba46",
        ),
        # Two projects that use these weights record this checksum, though without the address.
        weights=RemoteFile(
            f"{_DARKNET}/releases/download/yolov4/yolov7-tiny.weights",
            24_967_560,
            "06be302b1564f2e2c3e1db1f5ec02477ac05d0ae82405a8c1b2b8e4111101b66",
        ),
    ),
    "yolov4": PublishedModel(
        input_size=608,
        source=_DARKNET,
        licence=_YOLO_LICENSE,
        cfg=RemoteFile(
            f"{_DARKNET_FILES}/cfg/yolov4.cfg",
            12_231,
            "a6d0f8e5c62cc8378384f75a8159b95fa2964d4162e33351b00ac82e0fc46a34",
        ),
        # The checksum is the one that OpenVINO's Open Model Zoo lists for this address.
        weights=RemoteFile(
            f"{_DARKNET}/releases/download/darknet_yolo_v3_optimal/yolov4.weights",
            257_717_640,
            "e8a4f6c62188738d86dc6898d82724ec0964d0eb9d2ae0f0a9d53d65d108d562",
        ),
    ),
}


def is_published(model: StrPath) -> bool:
    """Whether `model` names a published model. A file of that name wins, but a folder does not."""
    return os.fspath(model) in MODELS and not Path(model).is_file()


def resolve_model(model: StrPath) -> StrPath:
    """Return the model file of a published model, downloading it once, or else `model` itself."""
    name = os.fspath(model)
    if is_published(name):
        path = _get_cached_path(name)
        if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises in a forbidden folder.)
            _download_model(MODELS[name], path)
        return path
    is_bare_name = Path(name).name == name and not os.path.lexists(name)
    if is_bare_name and (hint := suggest_spelling(name.lower(), MODELS)):
        raise DusknetError(f"is neither a file nor a published model{hint}", name)
    return model


def describe_model(path: str) -> str:
    """Undo `resolve_model`, so that a report names a published model and not the user's cache."""
    name = Path(path).stem
    return name if Path(path) == _get_cached_path(name) else path


def _get_cached_path(name: str) -> Path:
    return get_cache_folder() / "models" / f"{name}.safetensors"


def _download_model(model: PublishedModel, path: Path) -> None:
    """Download Darknet's three files beside `path`, and write them to it as one model file."""
    from dusknet.formats.model_file import ModelFile, write_model_file  # `--help` needs no NumPy.

    cfg, names, weights = map(path.with_suffix, (".cfg", ".names", ".weights"))
    download_files({cfg: model.cfg, names: model.names, weights: model.weights})
    classes = split_lines(read_text(names).strip())
    write_model_file(
        path, ModelFile(cfg=read_text(cfg), weights=read_bytes(weights), names=classes)
    )
