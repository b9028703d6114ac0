"""Runs the CUDA kernels on the CPU: g++ builds them with emulated_*.cuh in place of their PTX."""

import atexit
import ctypes
import re
import shutil
import struct
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.nvrtc import SOURCES

ENTRY = """
#include "{source}"
template <class T> T args_of(void (*)(T));
using Args = decltype(args_of({name}));
extern "C" void run(unsigned blocks, unsigned threads, unsigned bytes, Args* args) {{
  launch(blocks, threads, bytes, [=] {{ {name}(*args); }});
}}
"""
# A GPU faults on a misaligned load but x86 does not, so a sanitizer traps such loads.
CHECKS = "-fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error"
COMPILER = f"g++ -std=c++20 -fPIC -fno-strict-aliasing -w {CHECKS}".split()


def bind(kernel, definitions, device, blocks, threads, args, shared_bytes=0, pdl=False):
    capability = driver.get_gpu_info(device).capability
    library = build(kernel, (*definitions.items(), ("CAPABILITY", capability)))
    return lambda: library.run(blocks, threads, shared_bytes, ctypes.byref(args))


def encode_im2col_tensor_map(x, size, stride, padding, pixels, tile_k):
    strides = (x.stride(axis) for axis in (0, 2, 3))
    fields = x.data_ptr(), *x.shape, *strides, size, *stride, padding, pixels, tile_k
    return struct.pack("14q16x", *fields)


def encode_weight_tensor_map(weight, tile_n, tile_k):
    return struct.pack("q8xq72x2q16x", weight.data_ptr(), weight[0].numel(), tile_n, tile_k)


@cache
def prepare_sources():
    """Return a temporary folder with the sources, which lasts until the process ends."""
    temporary = TemporaryDirectory()
    atexit.register(temporary.cleanup)
    folder = Path(temporary.name)
    for path in SOURCES.glob("*.cu*"):
        shutil.copy(path, folder)
    for path in Path(__file__).parent.glob("emulated_*.cuh"):
        shutil.copy(path, folder / path.name.removeprefix("emulated_"))
    # Parsing the standard headers would take most of each build, so they are precompiled.
    includes = re.findall("#include <.*>\n", (folder / "ptx.cuh").read_text())
    (folder / "standard.h").write_text("".join(includes))
    subprocess.run([*COMPILER, "standard.h"], cwd=folder, check=True)
    return folder


@cache
def build(kernel, definitions):
    (source, name), folder = kernel.split(":"), prepare_sources()
    # Each library needs a unique path, or the dynamic loader would return an earlier one.
    library = folder / f"{uuid4()}.so"
    flags = [f"-D{key}={value}" for key, value in definitions]
    command = [*COMPILER, *flags, "-include", "standard.h", "-shared", "-xc++", "-", "-o", library]
    entry = ENTRY.format(source=source, name=name)
    subprocess.run(command, input=entry, text=True, cwd=folder, check=True)
    return ctypes.CDLL(str(library))
