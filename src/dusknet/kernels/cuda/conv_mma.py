"""The launcher and the tile shapes of conv_mma.cu, the convolution for Turing and later GPUs."""

import math
from ctypes import Structure, c_int, c_uint, c_void_p
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.kernels.buffers import Launch
from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.architecture import AMPERE, RESERVED_SHARED_BYTES, GpuInfo
from dusknet.kernels.cuda.cache import upload_weights
from dusknet.kernels.cuda.epilogue import Epilogue, EpilogueArgs
from dusknet.kernels.cuda.nvrtc import Definitions
from dusknet.kernels.cuda.structs import VEC8, Buffer, Divisor, check_int32
from dusknet.kernels.specs import ConvSpec

SOURCE = "conv_mma.cu"
# The cost model assumes that in one cycle an SM does _MMA_RATE multiply-adds or loads _LOAD_RATE
# values. Its latencies, which resident blocks overlap, are those of a stage, of one output in a
# thread's epilogue, and of adding up a split K.
_MMA_RATE, _LOAD_RATE = 2048, 48
_STEP_CYCLES, _OUTPUT_CYCLES, _REDUCE_CYCLES = 128, 16, 512
_TILES_TO_TIME = 3


class Tile(NamedTuple):
    """A block's tile shape. Each field becomes an upper-case macro in the kernel."""

    m_tiles: int  # A warp computes 16 * m_tiles pixels.
    n_groups: int  # A warp computes 32 * n_groups filters.
    warps_m: int  # This many warps split the tile's pixels.
    warps_n: int  # This many warps split the tile's filters.
    warps_k: int  # This many warps split each stage's channels.
    tile_k: int  # A pipeline stage holds this many channels.
    stages: int
    blocks_per_sm: int  # The registers are limited so that this many blocks fit on an SM.
    taps: int = 1  # A pipeline stage holds this many taps of one row of the kernel.

    @property
    def pixels(self) -> int:
        return 16 * self.m_tiles * self.warps_m

    @property
    def filters(self) -> int:
        return 32 * self.n_groups * self.warps_n

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n * self.warps_k

    @property
    def shared_bytes(self) -> int:
        slots = self.pixels + 8 * (self.taps > 1)
        stage = 2 * self.tile_k * (slots + self.taps * self.filters)
        partial_sums = 4 * self.warps_k * self.pixels * self.filters if self.warps_k > 1 else 0
        return max(self.stages * stage, partial_sums)

    def count_tiles(self, pixels: int, filters: int) -> tuple[int, int]:
        return -(-pixels // self.pixels), -(-filters // self.filters)

    def count_resident_blocks(self, gpu: GpuInfo) -> int:
        """Return how many blocks run on one SM at once, which is 0 if the tile does not fit."""
        fitting = gpu.shared_bytes // (self.shared_bytes + RESERVED_SHARED_BYTES)
        return min(self.blocks_per_sm, fitting)


# Of 132 shapes timed on the layers of five detectors, on an H100 limited to sm_86, this subset
# comes within 1 % of the best speed. Each fits the 99 KB that a block can have on sm_86.
_TILES = [
    *(Tile(4, 2, 2, 4, 1, 32, 4, 1), Tile(4, 2, 2, 2, 1, 32, 3, 2), Tile(3, 2, 2, 2, 1, 32, 3, 2)),
    *(Tile(2, 1, 4, 2, 1, 32, 4, 2), Tile(2, 1, 2, 2, 1, 32, 3, 4), Tile(2, 1, 4, 1, 1, 32, 2, 4)),
    *(Tile(1, 1, 2, 1, 1, 32, 5, 4), Tile(2, 2, 1, 1, 4, 128, 4, 1), Tile(1, 1, 1, 1, 2, 64, 5, 2)),
    *(Tile(3, 2, 4, 2, 1, 32, 2, 1, taps=3), Tile(3, 2, 4, 1, 1, 32, 2, 2, taps=3)),
    *(Tile(2, 2, 4, 1, 1, 16, 3, 3, taps=3), Tile(2, 1, 4, 1, 1, 16, 3, 4, taps=3)),
    *(Tile(3, 1, 2, 2, 2, 64, 2, 1, taps=3), Tile(2, 2, 2, 1, 4, 64, 3, 1, taps=3)),
    *(Tile(2, 2, 1, 1, 4, 64, 3, 1, taps=3), Tile(2, 1, 1, 1, 4, 64, 5, 1, taps=3)),
    Tile(1, 1, 1, 1, 2, 64, 3, 2, taps=3),
]


class _ConvArgs(Structure):
    _fields_ = (
        *(("epilogue", EpilogueArgs), ("input", Buffer), ("weights", c_void_p)),
        ("tiles_n", Divisor),
        *((name, c_uint) for name in ("tiles", "k_steps", "chunks", "height", "width")),
        *((name, c_int) for name in ("size", "stride_y", "stride_x", "padding")),
    )


def shortlist_tiles(conv: ConvSpec, dtype: torch.dtype, pixels: int, gpu: GpuInfo) -> list[Tile]:
    """Return the tiles that a cost model ranks fastest, or none if mma.sync lacks the dtype."""
    if dtype.itemsize != 2 or (dtype == torch.bfloat16 and gpu.capability < AMPERE):
        return []
    # Adjacent pixels share their taps if the output's rows are as long as the input's.
    taps = 3 if (conv.size, conv.stride[1], conv.padding) == (3, 1, 1) else 1
    tiles = [tile for tile in _TILES if tile.taps == taps]
    if gpu.capability < AMPERE:  # Without cp.async, registers hold the next stage.
        tiles = [x._replace(stages=2, blocks_per_sm=-(-x.blocks_per_sm // 2)) for x in tiles]

    def estimate_cycles(tile: Tile) -> float:
        tiles_per_sm = -(-math.prod(tile.count_tiles(pixels, conv.count)) // gpu.multiprocessors)
        waves = -(-tiles_per_sm // tile.count_resident_blocks(gpu))
        steps = conv.size**2 // taps * -(-conv.weight.shape[-1] // tile.tile_k)
        outputs, loads = tile.pixels * tile.filters, tile.pixels + taps * tile.filters
        main_loop = steps * tile.tile_k * (taps * outputs / _MMA_RATE + loads / _LOAD_RATE)
        epilogue = _OUTPUT_CYCLES * outputs / tile.threads + _REDUCE_CYCLES * (tile.warps_k > 1)
        return tiles_per_sm * main_loop + waves * (steps * _STEP_CYCLES + epilogue)

    fitting = (tile for tile in tiles if tile.count_resident_blocks(gpu))
    return sorted(fitting, key=estimate_cycles)[:_TILES_TO_TIME]


def convolve(tile: Tile, conv: ConvSpec, x: Tensor, epilogue: Epilogue) -> Launch:
    layout = x.dtype, tile.filters, tile.taps, tile.tile_k
    weights = upload_weights(conv, x.device, _permute_weights, *layout)
    check_int32(len(x) * x.stride(0) // VEC8)
    chunks = Buffer(x.data_ptr(), *(stride // VEC8 for stride in x.stride()))
    tiles_m, tiles_n = tile.count_tiles(epilogue.args.pixels.count, conv.count)
    args = _ConvArgs(
        *(epilogue.args, chunks, weights.data_ptr(), Divisor(tiles_n), tiles_m * tiles_n),
        *(weights.shape[1], -(-x.shape[1] // VEC8), *x.shape[2:]),
        *(conv.size, *conv.stride, conv.padding),
    )
    gpu = driver.get_gpu_info(x.device)
    resident = gpu.multiprocessors * tile.count_resident_blocks(gpu)
    blocks = args.tiles if tile.warps_k > 1 else min(args.tiles, resident)
    config = x.device, blocks, tile.threads, args, tile.shared_bytes
    call = driver.bind(f"{SOURCE}:convolve", define_macros(tile, conv, epilogue), *config, pdl=True)
    split = f", K split {tile.warps_k} ways" if tile.warps_k > 1 else ""
    name = f"CUDA mma, {tile.pixels}x{tile.filters} tiles{split}"
    return Launch(name, call, [weights, *epilogue.constants])


def define_macros(tile: Tile, conv: ConvSpec, epilogue: Epilogue) -> Definitions:
    shape = {name.upper(): value for name, value in tile._asdict().items()}
    return epilogue.define_macros(tile.filters) | shape | {"PADS": int(conv.padding > 0)}


def _permute_weights(
    weight: Tensor, dtype: torch.dtype, tile_n: int, taps: int, tile_k: int
) -> Tensor:
    """Return the weights as (filter tiles, stages, values), in the order that the kernel reads."""
    filters, size, _, channels = weight.shape
    padded = F.pad(weight.flatten(1, 2), (0, -channels % tile_k, 0, 0, 0, -filters % tile_n))
    # The letters below are einsum axes. The GEMM's N is the filters, and K a filter's weights.
    # Along N: in group g of tile n, filter 8a + 4p + 2q + c is column 2a + c of 8-wide tile 2p + q.
    # Along K: run r of taps x has stages d, and in slice s, lane t holds channels 8h + 2t + v.
    along_n = len(padded) // tile_n, tile_n // 32, 4, 2, 2, 2
    along_k = size**2 // taps, taps, padded.shape[2] // tile_k, tile_k // 16, 2, 4, 2
    split = padded.to(dtype).view(*along_n, *along_k)
    permuted = torch.einsum("ngapqcrxdshtv->nrdxsgpqhactv", split).contiguous()
    return permuted.view(len(permuted), -1, tile_n * taps * tile_k)
