"""Runs the CUDA kernels on the CPU: g++ builds them with emulated_*.cuh in place of their PTX."""

import ctypes
import shutil
import struct
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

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
COMPILER = "g++ -x c++ -std=c++20 -shared -fPIC -fno-strict-aliasing -w"
# A GPU faults on a misaligned load but x86 does not, so a sanitizer traps such loads.
CHECKS = "-fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error"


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
def build(kernel, definitions):
    source, name = kernel.split(":")
    with TemporaryDirectory() as folder:
        for path in SOURCES.glob("*.cu*"):
            shutil.copy(path, folder)
        for path in Path(__file__).parent.glob("emulated_*.cuh"):
            shutil.copy(path, f"{folder}/{path.name.removeprefix('emulated_')}")
        # Each library needs a unique path, or the dynamic loader would return an earlier one.
        library = f"{folder}/{Path(folder).name}.so"
        flags = [f"-D{key}={value}" for key, value in definitions]
        command = [*COMPILER.split(), *CHECKS.split(), *flags, f"-I{folder}", "-", "-o", library]
        subprocess.run(command, input=ENTRY.format(source=source, name=name), text=True, check=True)
        return ctypes.CDLL(library)
