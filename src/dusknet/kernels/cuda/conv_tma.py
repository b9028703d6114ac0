"""The launcher and the tile shapes of conv_tma.cu, the convolution for Hopper."""

import math
from ctypes import Structure, c_int, c_ubyte, c_uint, c_void_p
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.kernels.buffers import Launch
from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.architecture import HOPPER, RESERVED_SHARED_BYTES, GpuInfo
from dusknet.kernels.cuda.cache import upload_weights
from dusknet.kernels.cuda.epilogue import Epilogue, EpilogueArgs
from dusknet.kernels.cuda.nvrtc import Definitions
from dusknet.kernels.cuda.structs import Divisor
from dusknet.kernels.specs import ConvSpec

SOURCE = "conv_tma.cu"
_SM_SHARED_BYTES, _SM_REGISTERS = 228 << 10, 64 << 10
_BARRIER_BYTES = 512
_MAX_STAGES = 24
_PRODUCER_REGISTERS = 40
_TMA_MAX_STRIDE, _TMA_MAX_OFFSET = 8, 128
# The cost model assumes that in one cycle an SM does _MMA_RATE multiply-adds and loads _LOAD_RATE
# values, and that a warpgroup's epilogue finishes _EPILOGUE_RATE outputs.
_MMA_RATE, _LOAD_RATE, _EPILOGUE_RATE = 2048, 32, 8
# The cost model was fitted to floats, and ranks the best int8 tiles lower than they deserve.
_TILES_TO_TIME, _INT8_TILES_TO_TIME = 4, 7
_TensorMap = c_ubyte * driver.TENSOR_MAP_BYTES


class Tile(NamedTuple):
    """A block's tile shape. Each field becomes an upper-case macro in the kernel."""

    m_tiles: int  # A warpgroup computes 64 * m_tiles pixels.
    n_groups: int  # A warpgroup computes 32 * n_groups filters.
    warpgroups: int  # This many warpgroups share the pixels of one tile. They form a consumer.
    consumers: int  # A block has this many consumers, each computing a tile of its own.
    blocks_per_sm: int = 1
    tile_k: int = 64  # A pipeline stage holds this many channels.

    @property
    def pixels(self) -> int:
        return 64 * self.m_tiles * self.warpgroups

    @property
    def filters(self) -> int:
        return 32 * self.n_groups

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups * self.consumers + (128 if self._uses_setmaxnreg else 32)

    @property
    def shared_bytes(self) -> int:
        return self._stages * self._stage_bytes + _BARRIER_BYTES

    @property
    def definitions(self) -> dict[str, int | str]:
        """The macros. REGISTERS is a consumer thread's register limit, or 0 without setmaxnreg."""
        pool = _SM_REGISTERS // self.threads // 8 * 8 * self.threads - 128 * _PRODUCER_REGISTERS
        registers = pool // (self.threads - 128) // 8 * 8 if self._uses_setmaxnreg else 0
        values = self._asdict() | {"stages": self._stages, "registers": registers}
        return {name.upper(): value for name, value in values.items()}

    def count_tiles(self, pixels: int, filters: int) -> tuple[int, int]:
        return -(-pixels // self.pixels), -(-filters // self.filters)

    @property
    def _uses_setmaxnreg(self) -> bool:
        return self.blocks_per_sm == 1 and self.warpgroups * self.consumers > 1

    @property
    def _stage_bytes(self) -> int:
        return 2 * self.tile_k * (self.pixels + self.filters)

    @property
    def _stages(self) -> int:
        available = _SM_SHARED_BYTES // self.blocks_per_sm - RESERVED_SHARED_BYTES - _BARRIER_BYTES
        return min(available // self._stage_bytes, _MAX_STAGES)


# Of 24 shapes timed on YOLO's layers on an H100, this subset comes within 1 % of the best speed.
_TILES = [
    *(Tile(1, 1, 1, 1, blocks_per_sm=2), Tile(2, 1, 2, 2)),
    *(Tile(1, 2, 1, 2, blocks_per_sm=2), Tile(1, 2, 1, 1), Tile(2, 2, 1, 3), Tile(2, 2, 2, 2)),
    *(Tile(1, 4, 1, 3), Tile(1, 4, 3, 1), Tile(2, 4, 1, 2)),
    *(Tile(1, 8, 2, 1), Tile(1, 8, 1, 2)),
]


class ConvArgs(Structure):
    _fields_ = (
        *(("input", _TensorMap), ("weight_map", _TensorMap), ("epilogue", EpilogueArgs)),
        *(("weights", c_void_p), ("partials", c_void_p)),
        *(("tiles_n", Divisor), ("tiles", c_uint)),
        *((name, c_int) for name in ("channels", "size", "stride_y", "stride_x", "padding")),
        ("tail", c_ubyte * 64),  # This covers the padding at the end of the C++ struct.
    )


def can_run(
    gpu: GpuInfo, dtype: torch.dtype, size: int, stride: tuple[int, int], padding: int
) -> bool:
    shape_suits = max(stride) <= _TMA_MAX_STRIDE and max(size, padding) <= _TMA_MAX_OFFSET
    return gpu.capability == HOPPER and dtype.itemsize == 2 and shape_suits


def shortlist_tiles(conv: ConvSpec, dtype: torch.dtype, pixels: int, gpu: GpuInfo) -> list[Tile]:
    """Return the tiles that a cost model ranks fastest, or none if TMA cannot run the layer."""
    if not can_run(gpu, dtype, conv.size, conv.stride, conv.padding):
        return []

    def estimate_cycles(tile: Tile) -> float:
        waves = -(-math.prod(tile.count_tiles(pixels, conv.count)) // gpu.multiprocessors)
        outputs, loads = tile.pixels * tile.filters, tile.pixels + tile.filters
        main_loop = conv.weight[0].size * max(outputs / _MMA_RATE, loads / _LOAD_RATE)
        epilogue = outputs / tile.warpgroups / _EPILOGUE_RATE
        concurrent = tile.consumers * tile.blocks_per_sm
        if concurrent == 1:
            return waves * (main_loop + epilogue)
        return waves * max(main_loop, epilogue / concurrent) + epilogue

    channels = conv.weight.shape[-1]
    tile_k = 16 if channels <= 16 else 32 if -channels % 64 >= 32 else 64
    narrow_enough = (tile for tile in _TILES if tile.filters < 2 * max(conv.count, 32))
    ranked = sorted(narrow_enough, key=estimate_cycles)
    count = _TILES_TO_TIME if dtype.is_floating_point else _INT8_TILES_TO_TIME
    return [tile._replace(tile_k=tile_k) for tile in ranked[:count]]


def convolve(tile: Tile, conv: ConvSpec, x: Tensor, epilogue: Epilogue) -> Launch:
    weights = upload_weights(conv, x.device, _permute_weights, x.dtype, tile.filters, tile.tile_k)
    args = make_args(tile, x, conv.size, conv.stride, conv.padding, epilogue.args)
    args.weights = weights.data_ptr()
    blocks = min(args.tiles, driver.get_gpu_info(x.device).multiprocessors * tile.blocks_per_sm)
    config = x.device, blocks, tile.threads, args, tile.shared_bytes
    call = driver.bind(f"{SOURCE}:convolve", define_macros(tile, conv, epilogue), *config, pdl=True)
    name = f"CUDA wgmma, {tile.pixels}x{tile.filters} tiles"
    return Launch(name, call, [weights, *epilogue.constants])


def make_args(
    tile: Tile, x: Tensor, size: int, stride: tuple[int, int], padding: int, epilogue: EpilogueArgs
) -> ConvArgs:
    """Return the kernel's arguments, except for the weights."""
    tiles_m, tiles_n = tile.count_tiles(epilogue.pixels.count, epilogue.filters)
    args = ConvArgs(epilogue=epilogue, tiles_n=Divisor(tiles_n), tiles=tiles_m * tiles_n)
    args.channels, args.size, args.padding = x.shape[1], size, padding
    args.stride_y, args.stride_x = stride
    args.input[:] = driver.encode_im2col_tensor_map(
        x, size, stride, padding, tile.pixels, tile.tile_k
    )
    return args


def define_macros(tile: Tile, conv: ConvSpec, epilogue: Epilogue) -> Definitions:
    return epilogue.define_macros(tile.filters) | tile.definitions | {"TRAINING": 0}


def _permute_weights(weight: Tensor, dtype: torch.dtype, tile_n: int, tile_k: int) -> Tensor:
    filters, size, _, channels = weight.shape
    padded = F.pad(weight.flatten(1, 2), (0, -channels % tile_k, 0, 0, 0, -filters % tile_n))
    # The letters below are einsum axes. The GEMM's N is the filters, and K a filter's weights.
    # Along N: in group g of 32 filters, filter 8a + 2b + c becomes column 2a + c of 8-wide tile b.
    # Along K: stage s consists of 16-byte chunks q, each of eight values v.
    split = padded.to(dtype).view(-1, 4, 4, 2, size**2 * padded.shape[2] // tile_k, tile_k // 8, 8)
    return torch.einsum("gabcsqv->sgbqacv", split).contiguous()
