"""Launching conv_tma.cu in training, where its epilogue sums the outputs for batch norm."""

import math

import torch
from torch import Tensor

from dusknet.kernels.cuda import conv_tma, driver
from dusknet.kernels.cuda.conv_tma import Tile
from dusknet.kernels.cuda.epilogue import EpilogueArgs
from dusknet.kernels.cuda.nvrtc import Definitions
from dusknet.kernels.cuda.structs import CUDA_TYPES, Buffer, Pixels

_ALIGNMENT = 32
# These are the tiles for large layers, from the widest to the narrowest, and for small layers.
_LARGE_TILES = Tile(1, 8, 2, 1), Tile(2, 4, 1, 2), Tile(2, 2, 2, 2), Tile(2, 1, 2, 2)
_SMALL_TILES = Tile(1, 2, 1, 2, blocks_per_sm=2), Tile(1, 1, 1, 1, blocks_per_sm=2)


def can_convolve(weight: Tensor, stride: tuple[int, int], padding: int) -> bool:
    filters, channels, size, _ = weight.shape
    is_aligned = filters % _ALIGNMENT == channels % _ALIGNMENT == 0
    gpu = driver.get_gpu_info(weight.device)
    return is_aligned and conv_tma.can_run(gpu, weight.dtype, size, stride, padding)


def convolve(x: Tensor, weight: Tensor, z: Tensor, stride: tuple[int, int], padding: int) -> Tensor:
    """Write the convolution to `z`, and return partial sums of shape (parts, 2, filters).

    All three tensors must be channels-last, with no gaps.
    """
    (filters, channels, size, _), pixels = weight.shape, Pixels(z)
    # PyTorch leaves the stride of an axis of length 1 arbitrary, but TMA checks every stride.
    x = x.permute(0, 2, 3, 1).flatten().view(len(x), *x.shape[2:], channels).permute(0, 3, 1, 2)
    multiprocessors = driver.get_gpu_info(x.device).multiprocessors
    tile = _choose_tile(pixels.count, filters, multiprocessors)
    tile = tile._replace(tile_k=_ALIGNMENT) if channels % tile.tile_k else tile
    tiles_m, tiles_n = tile.count_tiles(pixels.count, filters)
    # The grid is a multiple of `tiles_n`, so that all of a block's tiles have the same filters.
    parts = min(tiles_m, max(multiprocessors * tile.blocks_per_sm // tiles_n, 1))
    partials = z.new_empty((parts, 2, filters), dtype=torch.float32)
    epilogue = EpilogueArgs(out=Buffer.from_tensor(z), pixels=pixels, filters=filters)
    args = conv_tma.make_args(tile, x, size, stride, padding, epilogue)
    args.weight_map[:] = driver.encode_weight_tensor_map(weight, tile.filters, tile.tile_k)
    args.partials = partials.data_ptr()
    config = x.device, parts * tiles_n, tile.threads, args, tile.shared_bytes
    driver.bind("conv_tma.cu:convolve", define_macros(tile, x.dtype), *config)()
    return partials


def define_macros(tile: Tile, dtype: torch.dtype) -> Definitions:
    types = dict.fromkeys(("Input", "Residual", "Output"), CUDA_TYPES[dtype])
    steps = "ROUNDS_SUMS", "SCALES_SUMS", "ADDS_RESIDUAL", "ACTIVATES_SUM"
    unused = dict.fromkeys((*steps, "WRITES_BITS", "WRITES_OUT", "CHECKS_FILTERS"), 0)
    return {"TRAINING": 1, "ACTIVATION": "leaky", **types, **unused, **tile.definitions}


def _choose_tile(pixels: int, filters: int, multiprocessors: int) -> Tile:
    """Return the widest large tile that divides the filters, unless it would idle half the GPU."""
    large, small = (
        next(tile for tile in tiles if filters % tile.filters == 0)
        for tiles in (_LARGE_TILES, _SMALL_TILES)
    )
    return large if 2 * math.prod(large.count_tiles(pixels, filters)) >= multiprocessors else small
