"""The launcher and the tile shapes of conv_tma.cu, Hopper's float convolution."""

import math
from ctypes import Structure, c_int, c_ubyte, c_uint, c_void_p
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.kernels.buffers import Launch
from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.driver import Chip
from dusknet.kernels.cuda.epilogue import Epilogue, EpilogueStruct
from dusknet.kernels.cuda.nvrtc import HOPPER, Definitions
from dusknet.kernels.cuda.structs import Divisor
from dusknet.kernels.cuda.weights import laid_out
from dusknet.kernels.specs import ConvSpec

_SHARED_BYTES, _REGISTERS = 228 << 10, 64 << 10  # of a multiprocessor
_RESERVED_BYTES, _BARRIER_BYTES, _MOST_STAGES = 1024, 512, 24  # for each block
_LOADER_REGISTERS = 40
_LONGEST_STRIDE, _WIDEST_WINDOW = 8, 128  # that the copy engine takes
_PRODUCTS, _LOADS, _ENDINGS = 2048, 32, 8  # to a cycle; the last by one warpgroup
_TIMED = 4
_Windows = c_ubyte * driver.WINDOWS_BYTES


class Tile(NamedTuple):
    """conv_tma.cu describes these."""

    row_tiles: int
    groups: int
    team: int
    teams: int
    resident: int = 1
    depth: int = 64

    @property
    def pixels(self) -> int:
        return 64 * self.row_tiles * self.team

    @property
    def filters(self) -> int:
        return 32 * self.groups

    @property
    def threads(self) -> int:
        return 128 * self.team * self.teams + (128 if self._trades_registers else 32)

    @property
    def shared_bytes(self) -> int:
        return self._stages * self._stage_bytes + _BARRIER_BYTES

    @property
    def definitions(self) -> dict[str, int | str]:
        workers = self.threads - 128
        pool = _REGISTERS // self.threads // 8 * 8 * self.threads - 128 * _LOADER_REGISTERS
        registers = pool // workers // 8 * 8 if self._trades_registers else 0
        values = self._asdict() | {"stages": self._stages, "registers": registers}
        return {name.upper(): value for name, value in values.items()}

    def covering(self, pixels: int, filters: int) -> tuple[int, int]:
        """The tiles down and across."""
        return -(-pixels // self.pixels), -(-filters // self.filters)

    def __str__(self) -> str:
        return f"{self.pixels}x{self.filters} tiles"

    @property
    def _trades_registers(self) -> bool:
        return self.resident == 1 and self.team * self.teams > 1

    @property
    def _stage_bytes(self) -> int:
        return 2 * self.depth * (self.pixels + self.filters)

    @property
    def _stages(self) -> int:
        room = _SHARED_BYTES // self.resident - _RESERVED_BYTES - _BARRIER_BYTES
        return min(room // self._stage_bytes, _MOST_STAGES)


# Of 24 that were swept over YOLO layers on an H100, these come within 1 % of the best of all.
_TILES = [
    *(Tile(1, 1, 1, 1, resident=2), Tile(2, 1, 2, 2)),
    *(Tile(1, 2, 1, 2, resident=2), Tile(1, 2, 1, 1), Tile(2, 2, 1, 3), Tile(2, 2, 2, 2)),
    *(Tile(1, 4, 1, 3), Tile(1, 4, 3, 1), Tile(2, 4, 1, 2)),
    *(Tile(1, 8, 2, 1), Tile(1, 8, 1, 2)),
]


def promising_tiles(filters: ConvSpec, pixels: int, chip: Chip) -> list[Tile]:
    """The few that are worth timing."""
    reach = max(filters.size, filters.padding)
    if chip.capability != HOPPER or max(filters.stride) > _LONGEST_STRIDE or reach > _WIDEST_WINDOW:
        return []

    def estimated_cycles(tile: Tile) -> float:
        waves = -(-math.prod(tile.covering(pixels, filters.count)) // chip.multiprocessors)
        outputs, loaded = tile.pixels * tile.filters, tile.pixels + tile.filters
        products = filters.weight[0].size * max(outputs / _PRODUCTS, loaded / _LOADS)
        ending, overlapping = outputs / tile.team / _ENDINGS, tile.teams * tile.resident
        if overlapping == 1:
            return waves * (products + ending)
        return waves * max(products, ending / overlapping) + ending

    channels = filters.weight.shape[-1]
    depth = 16 if channels <= 16 else 32 if -channels % 64 >= 32 else 64
    fitting = (tile for tile in _TILES if tile.filters < 2 * max(filters.count, 32))
    return [tile._replace(depth=depth) for tile in sorted(fitting, key=estimated_cycles)[:_TIMED]]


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
        "conv_tma.cu:convolve",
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
