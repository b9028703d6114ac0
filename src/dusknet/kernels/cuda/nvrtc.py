"""Compiling CUDA C++."""

from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from pathlib import Path

from cuda.bindings import nvrtc

from dusknet.kernels.cuda.cache import cached
from dusknet.log import info_once

Definitions = Mapping[str, int | str]

HOPPER = 90
SOURCES = Path(__file__).parent


def cubin(source: str, definitions: Definitions, capability: int) -> bytes:
    """The machine code of a file in this folder."""
    options = [
        f"-arch=sm_{capability}{'a' * (capability == HOPPER)}",
        "-std=c++17",
        "-default-device",
    ]
    options += [f"-D{name}={value}" for name, value in definitions.items()]
    return cached((version(), source, options), ".cubin", lambda: _compile(source, options))


@cache
def version() -> str:
    """It changes with any of the sources, and with the compiler."""
    return sha256(repr((_texts(), nvrtc.nvrtcVersion())).encode()).hexdigest()


def _compile(source: str, options: list[str]) -> bytes:
    info_once("compiling the GPU kernels, which takes some seconds the first time")
    texts, names = list(_texts().values()), [name.encode() for name in _texts()]
    _, program = nvrtc.nvrtcCreateProgram(_texts()[source], b"kernel", len(texts), texts, names)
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
def _texts() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(SOURCES.glob("*.cu*"))}
