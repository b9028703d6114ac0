"""Compiling this folder's CUDA C++ sources with NVRTC, through the disk cache."""

from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from pathlib import Path

from cuda.bindings import nvrtc

from dusknet.kernels.cuda.architecture import HOPPER
from dusknet.kernels.cuda.cache import load_or_compute
from dusknet.log import info_once

Definitions = Mapping[str, int | str]

SOURCES = Path(__file__).parent


def compile_cubin(source: str, definitions: Definitions, capability: int) -> bytes:
    """Return the machine code of the file `source`, compiled with these macro definitions."""
    arch = "sm_90a" if capability == HOPPER else f"sm_{capability}"  # wgmma needs the "a" target.
    options = [f"-arch={arch}", "-std=c++17", "-default-device"]
    macros = {"CAPABILITY": capability, **definitions}
    options += [f"-D{name}={value}" for name, value in macros.items()]
    key = hash_sources(), source, options
    return load_or_compute(key, ".cubin", lambda: _compile(source, options))


@cache
def hash_sources() -> str:
    """Return a hash of all the CUDA source files and NVRTC's version, for use in cache keys."""
    return sha256(repr((_read_sources(), nvrtc.nvrtcVersion())).encode()).hexdigest()


def _compile(source: str, options: list[str]) -> bytes:
    info_once("compiling the GPU kernels, which takes some seconds the first time")
    sources = _read_sources()
    texts, names = list(sources.values()), [name.encode() for name in sources]
    _, program = nvrtc.nvrtcCreateProgram(sources[source], b"kernel", len(texts), texts, names)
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
def _read_sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(SOURCES.glob("*.cu*"))}
