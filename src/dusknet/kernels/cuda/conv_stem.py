"""The launcher of conv_stem.cu, which runs a first layer together with the max pool after it."""

from ctypes import Structure, c_int, c_void_p

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.kernels.buffers import Launch, include_halo
from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.cache import upload_weights
from dusknet.kernels.cuda.conv_direct import IMAGE_CHANNELS
from dusknet.kernels.cuda.epilogue import Epilogue, EpilogueArgs
from dusknet.kernels.cuda.structs import Buffer, Divisor, Pixels, check_int32
from dusknet.kernels.specs import ConvSpec

_MAX_SIZE = 7  # Larger filters do not fit in the registers.
_FILTERS, _WARPS = 32, 4  # A warp computes _FILTERS filters, and a block has _WARPS warps.
_WARPS_PER_SM, _MAX_TILE_ROWS = 8, 24


class _ConvArgs(Structure):
    _fields_ = (
        *(("epilogue", EpilogueArgs), ("input", Buffer), ("weights", c_void_p)),
        *(("groups", Divisor), ("tiles", Pixels), ("tile_rows", c_int), ("pooled_height", c_int)),
        *((name, c_int) for name in ("input_height", "height", "width")),
    )


def can_pool(conv: ConvSpec) -> bool:
    """Whether the kernel can run this first layer with its `pool_size`."""
    never_decreases = conv.activation is None and conv.slope >= 0
    shape_suits = conv.size <= _MAX_SIZE and conv.stride[0] == conv.stride[1]
    return conv.pool_size in (2, 3) and never_decreases and shape_suits


def convolve(conv: ConvSpec, x: Tensor, out: Tensor) -> Launch:
    (images, _, height, width), groups = out.shape, -(-conv.count // _FILTERS)
    strips = -(-width // (10 - conv.pool_size))
    # Taller tiles load the weights less often, so cut the strips only enough to fill the GPU.
    warps = driver.get_gpu_info(x.device).multiprocessors * _WARPS_PER_SM
    tile_rows = min(-(-height // max(warps // (images * strips * groups), 1)), _MAX_TILE_ROWS)
    tiles = Pixels(torch.empty(images, 0, -(-height // tile_rows), strips))

    weights = upload_weights(conv, x.device, _permute_weights)
    epilogue, padded = Epilogue(conv, x, None, out, None), include_halo(x, conv.padding)
    strides = (check_int32(stride // IMAGE_CHANNELS) for stride in x.stride())
    args = _ConvArgs(
        *(epilogue.args, Buffer(padded.data_ptr(), *strides), weights.data_ptr(), Divisor(groups)),
        *(tiles, tile_rows, height, padded.shape[2], *conv.infer_output_size(*x.shape[2:])),
    )
    shape = {"SIZE": conv.size, "STRIDE": conv.stride[0], "POOL": conv.pool_size}
    macros = epilogue.define_macros(_FILTERS) | shape | {"THREADS": 32 * _WARPS}
    grid = -(-tiles.count * groups // _WARPS), 32 * _WARPS
    call = driver.bind("conv_stem.cu:convolve", macros, x.device, *grid, args, pdl=True)
    return Launch("CUDA mma, with the pool", call, [weights, *epilogue.constants])


def _permute_weights(weight: Tensor) -> Tensor:
    filters, size, _, channels = weight.shape
    padded = F.pad(
        weight, (0, IMAGE_CHANNELS - channels, 0, -size % 4, 0, 0, 0, -filters % _FILTERS)
    )
    # The letters below are einsum axes. The GEMM's N is the filters, and K a filter's weights.
    # Along N: in group g of 32 filters, filter 8a + 2b + c becomes column 2a + c of 8-wide tile b.
    # Along K: in slice s of kernel row y, lane t holds the channels v of pixel t.
    split = padded.half().view(-1, 4, 4, 2, size, padded.shape[2] // 4, 4, IMAGE_CHANNELS)
    return torch.einsum("gabcystv->gysbactv", split).contiguous()
