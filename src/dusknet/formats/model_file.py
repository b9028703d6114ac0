"""dusknet's model file: one safetensors file that holds a cfg, its weights and the class names.

docs/files.md describes the format.
"""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal
from zlib import crc32

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.reading import read_bytes
from dusknet.formats.weights import parse_weights
from dusknet.formats.writing import write_atomically
from dusknet.log import replace_controls

SUFFIX = ".safetensors"
_VERSION = 1
# All fields share one metadata key. safetensors writes several keys in a random order, and then
# saving the same model twice would not give the same bytes.
_METADATA_KEY = "dusknet"
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON header.


@dataclass(frozen=True, kw_only=True)
class ModelFile:
    """The contents of a model file. The fields' names are part of the format."""

    cfg: str
    """The cfg's text, for `parse_cfg`."""
    weights: bytes = field(repr=False)
    """The bytes of a .weights file or a packed one, for `parse_weights`."""
    names: list[str]
    """The class names. The list is empty if the classes are only numbered."""
    names_text: str | None = None
    """The text of the file that `names` came from, so that it can be written again unchanged."""
    trees: dict[str, str] = field(default_factory=dict)
    """The text of each class tree, by the path that the cfg gives for it."""
    thresh: float = 0.25
    nms: float = 0.45
    dialect: str = "alexeyab"
    xnor_padding: Literal[0, -1] = 0
    held_out: list[str] = field(default_factory=list)
    """The fingerprints of the validation images, if training had to split the data set itself."""


def is_model_file(path: StrPath) -> bool:
    return Path(path).suffix.lower() == SUFFIX


def write_model_file(path: StrPath, model: ModelFile) -> None:
    metadata = {"version": _VERSION, "crc32": crc32(model.weights), **vars(model)}
    del metadata["weights"]
    if key := _find_invalid_key(metadata):
        raise DusknetError(f"is not written, because {key} cannot be {metadata[key]!r}", path)
    tensors = _split_into_tensors(model.weights, path)
    with write_atomically(path) as file:
        file.write(safetensors.numpy.save(tensors, {_METADATA_KEY: json.dumps(metadata)}))


def read_model_file(path: StrPath) -> ModelFile:
    data = read_bytes(path)
    try:
        metadata = _parse_metadata(data, path)
        tensors = safetensors.numpy.load(data)
        order = ["packed"] if "packed" in tensors else ["header", "weights"]
        weights = b"".join(tensors[name].data for name in order)
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, RecursionError):
        raise DusknetError("is damaged or cut short, or is not a model file", path) from None
    if key := _find_invalid_key(metadata):
        raise DusknetError(f"is damaged: its metadata has no valid `{key}`", path)
    if crc32(weights) != metadata.get("crc32"):
        raise DusknetError("is damaged: its weights do not match their checksum", path)
    metadata |= {"weights": weights, "names": [*map(replace_controls, metadata["names"])]}
    return ModelFile(**{each.name: metadata[each.name] for each in fields(ModelFile)})


def read_weights_bytes(path: StrPath) -> bytes:
    """Return the bytes of a weights file, or of the weights inside a model file."""
    return read_model_file(path).weights if is_model_file(path) else read_bytes(path)


def _split_into_tensors(data: bytes, path: StrPath) -> dict[str, NDArray[Any]]:
    weights = parse_weights(data, path)
    if weights.records is not None:
        return {"packed": np.frombuffer(data, np.uint8)}
    header = np.frombuffer(data, np.uint8, weights.header_bytes)
    return {"header": header, "weights": weights.values}


def _parse_metadata(data: bytes, path: StrPath) -> dict[str, Any]:
    """Return the fields in the header. The safetensors package reads them only from a path."""
    length = int.from_bytes(data[:_LENGTH_BYTES], "little")
    header = {**json.loads(data[_LENGTH_BYTES : _LENGTH_BYTES + length])}
    if _METADATA_KEY not in (header.get("__metadata__") or {}):
        cause = "is a safetensors file from another program: it holds no cfg and no class names"
        raise DusknetError(cause, path)
    metadata = json.loads(header["__metadata__"][_METADATA_KEY])
    if (version := metadata["version"]) > _VERSION:
        cause = f"is a model file of version {version}, and this dusknet reads {_VERSION}"
        raise DusknetError(f"{cause}; upgrade dusknet", path)
    return {"held_out": [], **metadata}


def _find_invalid_key(metadata: dict[str, Any]) -> str | None:
    """Return the first key that is missing or has an impossible value, or None if all are valid."""

    def is_fraction(value: object) -> bool:
        return isinstance(value, int | float) and 0 <= value <= 1

    def are_strings(values: Any) -> bool:
        return all(isinstance(value, str) for value in values)

    checks = {
        "cfg": lambda value: isinstance(value, str),
        "names": lambda value: isinstance(value, list) and are_strings(value),
        "names_text": lambda value: isinstance(value, str | None),
        "trees": lambda value: isinstance(value, dict) and are_strings(value.values()),
        "thresh": is_fraction,
        "nms": is_fraction,
        "dialect": lambda value: value in ("alexeyab", "pjreddie"),
        "xnor_padding": lambda value: value in (0, -1),
        "held_out": lambda value: isinstance(value, list) and are_strings(value),
    }
    invalid = (key for key in checks if key not in metadata or not checks[key](metadata[key]))
    return next(invalid, None)
