"""The launcher of pipeline.cu."""

from ctypes import Structure, c_int, c_ubyte, c_uint, c_void_p

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.arguments import Divisor
from dusknet.kernels.cuda.ending import Epilogue, EpilogueStruct
from dusknet.kernels.cuda.nvrtc import Definitions
from dusknet.kernels.cuda.pipeline_tiles import Tile
from dusknet.kernels.cuda.weights import laid_out
from dusknet.kernels.filters import ConvSpec
from dusknet.kernels.maps import Launch

_Windows = c_ubyte * driver.WINDOWS_BYTES


class _Convolution(Structure):
    _fields_ = (
        *(("windows", _Windows), ("ending", EpilogueStruct), ("weights", c_void_p)),
        *(("across", Divisor), ("tiles", c_uint)),
        *((name, c_int) for name in ("channels", "size", "rows", "columns", "padding")),
        ("to_alignment", c_ubyte * 64),
    )


def convolve(tile: Tile, filters: ConvSpec, x: Tensor, ending: Epilogue) -> Launch:
    geometry = filters.size, filters.stride, filters.padding
    windows = driver.encode_im2col_tensor_map(x, *geometry, tile.pixels, tile.depth)
    weights = laid_out(filters, x.device, _dealt, x.dtype, tile.filters, tile.depth)
    down, across = tile.covering(ending.fields.pixels.count, filters.count)
    job = _Convolution(
        *(_Windows(*windows), ending.fields, weights.data_ptr(), Divisor.of(across), down * across),
        *(x.shape[1], filters.size, *filters.stride, filters.padding),
    )
    blocks = min(job.tiles, driver.chip(x.device).multiprocessors * tile.resident)
    call = driver.bind(
        "pipeline.cu:convolve",
        definitions(tile, ending),
        *(x.device, blocks, tile.threads, job, tile.shared_bytes),
        early=True,
    )
    return Launch(f"CUDA wgmma, {tile}", call, [weights, *ending.constants])


def definitions(tile: Tile, ending: Epilogue) -> Definitions:
    return ending.defined_for(tile.filters) | tile.definitions


def _dealt(weight: Tensor, dtype: torch.dtype, filters: int, depth: int) -> Tensor:
    count, size, _, channels = weight.shape
    whole = F.pad(weight.flatten(1, 2), (0, -channels % depth, 0, 0, 0, -count % filters))
    # Filter 8a + 2b + c of group g is column 2a + c of that group's eight b.
    # A stage s holds quads q of 16 bytes, and each of those holds values v.
    named = whole.to(dtype).view(-1, 4, 4, 2, size**2 * whole.shape[2] // depth, depth // 8, 8)
    return torch.einsum("gabcsqv->sgbqacv", named).contiguous()
