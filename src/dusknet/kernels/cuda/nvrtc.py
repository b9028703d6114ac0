"""Compiling CUDA C++, with the results kept on disk."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from cuda.bindings import nvrtc

from dusknet.errors import DusknetError
from dusknet.formats.files import make_folder, write_atomically

Definitions = Mapping[str, int | str]

HOPPER = 90
SOURCES = Path(__file__).parent
_HEADERS = "maps.cuh", "ptx.cuh", "tile.cuh"
_DIGEST_BYTES = 32


def cubin(source: str, definitions: Definitions, capability: int) -> bytes:
    """The machine code of a file in this folder. A damaged or read-only cache only costs time."""
    options = [
        f"-arch=sm_{capability}{'a' * (capability == HOPPER)}",
        "-std=c++17",
        "-default-device",
    ]
    options += [f"-D{name}={value}" for name, value in definitions.items()]
    recipe = [*map(_text, (source, *_HEADERS)), *options, nvrtc.nvrtcVersion()]
    path = _cache_folder() / f"{sha256(repr(recipe).encode()).hexdigest()}.cubin"
    with suppress(OSError):
        stored = path.read_bytes()
        if sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code = _compile(source, options)
    with suppress(DusknetError):
        make_folder(path.parent)
        with write_atomically(path) as file:
            file.write(sha256(code).digest() + code)
    return code


def _compile(source: str, options: list[str]) -> bytes:
    headers, names = [_text(name) for name in _HEADERS], [name.encode() for name in _HEADERS]
    _, program = nvrtc.nvrtcCreateProgram(
        _text(source), source.encode(), len(headers), headers, names
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC cannot compile {source}: {log[:-1].decode().strip()}")
        code = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _text(name: str) -> bytes:
    return (SOURCES / name).read_bytes()


def _cache_folder() -> Path:
    if chosen := os.environ.get("DUSKNET_CACHE"):
        return Path(chosen)
    # Unlike Path.home, this does not raise for a user who has no home.
    home = os.path.expanduser("~")  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(home, ".cache"), "dusknet")
