"""The launcher and the tile shapes of the convolutions that load straight into registers."""

from ctypes import Structure, c_float, c_uint, c_void_p
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dusknet.kernels.buffers import Launch, include_halo
from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.driver import Chip
from dusknet.kernels.cuda.nvrtc import HOPPER
from dusknet.kernels.cuda.structs import FLOAT_TYPES, Map, Pixels, countable
from dusknet.kernels.specs import ConvSpec, Floats, Ints, pad_filters
from dusknet.kernels.xnor_tables import tabulate_base_sums, tabulate_max_mismatches

# In the smallest tiles, of 16 pixels by 32 filters, to a multiprocessor.
_BUSY, _CROWDED = 8, 40
_DEEP = 64  # words in a window, from which the products take longer than the epilogue
_WGMMA_WINDOWS = range(16, 145)  # words: enough to pay, and few enough to stay in registers
HALVES_TO_A_LOAD = 4
_FIRST_WITH_AND = 80  # Turing has only XOR, which later chips emulate slowly


class Tile(NamedTuple):
    """conv_direct.cuh describes these."""

    row_tiles: int
    groups: int
    run: int
    warps: int = 4
    ahead: int = 1
    resident: int = 1
    wgmma: bool = False

    @property
    def pixels(self) -> int:
        return 16 * self.row_tiles * self.warps

    @property
    def filters(self) -> int:
        return 32 * self.groups

    def blocks(self, pixels: int, filters: int, chip: Chip) -> int:
        """wgmma's blocks stay, and stride over the pixels."""
        down, across = -(-pixels // self.pixels), -(-filters // self.filters)
        fitting = max(chip.multiprocessors * self.resident // across, 1)
        return across * (min(down, fitting) if self.wgmma else down)


class Problem(NamedTuple):
    product: str
    pixels: int
    filters: int
    size: int
    words: int
    """To an input pixel."""
    signs_only: bool
    adds_residual: bool


def choose_tile(problem: Problem, chip: Chip) -> Tile:
    """Small problems wait for latency, so they get many warps that each load far ahead."""
    load = problem.pixels * problem.filters / (16 * 32 * chip.multiprocessors)
    window, run = problem.size**2 * problem.words, 4 if problem.words % 16 == 0 else 2
    if load < _BUSY:
        return Tile(1, 1, run, ahead=4, resident=2)
    if problem.filters <= 32:
        return Tile(2 if load < _CROWDED else 4, 1, run, resident=4)
    if load >= _CROWDED and _suits_wgmma(problem, window, chip):
        if window > 2 * _DEEP and problem.filters % 256 == 0:
            return Tile(1, 8, run, warps=8, wgmma=True)
        if problem.signs_only:
            return Tile(1, 4, run, warps=12, wgmma=True)
        if _DEEP <= window <= 2 * _DEEP:
            return Tile(1, 2, run, resident=4, wgmma=True)
    if load < _CROWDED or (problem.adds_residual and window < _DEEP):
        return Tile(1, 2, run, ahead=2, resident=4)
    return Tile(2, 2, run, ahead=2, resident=3) if window >= _DEEP else Tile(2, 2, run, resident=4)


def _suits_wgmma(problem: Problem, window: int, chip: Chip) -> bool:
    shaped = problem.size > 1 and window in _WGMMA_WINDOWS and problem.filters % 128 == 0
    return shaped and problem.product == "AND" and chip.capability == HOPPER


class _Convolution(Structure):
    _fields_ = (
        *((name, Map) for name in ("windows", "residual", "floats", "signs")),
        *((name, c_void_p) for name in ("weights", "kinds", "table", "gain", "bias")),
        *(("pixels", Pixels), ("input_row", c_uint), ("slope", c_float), ("zero", c_uint)),
    )


def convolve(
    filters: ConvSpec,
    x: Tensor,
    residual: Tensor | None,
    floats: Tensor | None,
    signs: Tensor | None,
) -> Launch:
    """Write either output, or both. Float filters take a map of halves."""
    output = signs if floats is None else floats
    assert output is not None
    chip, pixels = driver.chip(x.device), Pixels.of(output)
    product = "AND" if chip.capability >= _FIRST_WITH_AND else "XOR"
    product = product if filters.binary else "HALVES"
    image, _, row, words = (stride * x.element_size() // 4 for stride in x.stride())
    corner = include_halo(x, filters.padding).data_ptr()
    windows = Map(corner, countable(image), 1, row * filters.stride[0], words * filters.stride[1])
    signs_only = filters.binary and floats is None and residual is None
    adds = residual is not None
    problem = Problem(product, pixels.count, filters.count, filters.size, words, signs_only, adds)
    tile = choose_tile(problem, chip)

    arrays = _dealt(filters, tile), *_tables(filters, problem, tile, *x.shape[2:])
    constants = [torch.from_numpy(array).to(x.device) for array in arrays]
    job = _Convolution(
        windows,
        *map(Map.of, (residual, floats, signs)),
        *(constant.data_ptr() for constant in constants),
        *(pixels, row, filters.slope),
    )
    floating = floats if residual is None else residual
    definitions: dict[str, int | str] = {
        "PRODUCT": product,
        "SIZE": filters.size,
        "WORDS": words,
        "FILTERS": filters.count,
        **{name.upper(): int(value) for name, value in tile._asdict().items()},
        "Float": "float" if floating is None else FLOAT_TYPES[floating.dtype],
        "CURVE": filters.activation or "none",
        "WRITES_FLOATS": int(floats is not None),
        "ADDS_RESIDUAL": int(adds),
        "WRITES_SIGNS": int(signs is not None),
    }
    instruction, shared_bytes = ("wgmma", arrays[0][0].nbytes) if tile.wgmma else ("mma", 0)
    grid = tile.blocks(pixels.count, filters.count, chip), 32 * tile.warps
    call = driver.bind(
        f"{instruction}.cu:convolve", definitions, x.device, *grid, job, shared_bytes
    )
    name = f"CUDA {instruction} {product.lower()}, {tile.pixels}x{tile.filters} tiles"
    return Launch(name, call, constants)


def _tables(
    filters: ConvSpec, problem: Problem, tile: Tile, height: int, width: int
) -> tuple[Ints, Ints, Floats, Floats]:
    """The kinds as offsets into the table, the table, the gains and the biases."""
    kinds, table = (tabulate_max_mismatches if problem.signs_only else tabulate_base_sums)(
        filters, height, width
    )
    if problem.product == "AND":
        set_bits = np.count_nonzero(filters.weight.reshape(filters.count, -1), axis=1)
        table = table - (set_bits if problem.signs_only else 2 * set_bits).astype(np.int32)
    table, gain, bias = (pad_filters(x, tile.filters) for x in (table, filters.scale, filters.bias))
    return kinds * table.shape[1], table, gain, bias


def _dealt(filters: ConvSpec, tile: Tile) -> Ints:
    """The weights in the order that the tile's kernel describes."""
    if filters.binary:
        words = filters.words()
    else:
        spare = -filters.weight.shape[-1] % HALVES_TO_A_LOAD
        halves = np.pad(filters.weight, [(0, 0)] * 3 + [(0, spare)]).astype(np.float16, order="C")
        words = halves.reshape(filters.count, -1).view(np.int32)
    words = np.pad(
        pad_filters(words.T, tile.filters).T, [(0, 0), (0, -words.shape[1] % (4 * tile.run))]
    )
    # Filter 8a + 2b + c of block k's group g is column 2a + c of that group's tile b.
    # Word 2u + h of the run that lane t loads in stage s is word t of half h of step u.
    stages, steps = words.shape[1] // (4 * tile.run), tile.run // 2
    named = words.reshape(-1, tile.groups, 4, 4, 2, stages, 4, steps, 2)
    order = "ksugbhact" if tile.wgmma else "kgsbactuh"
    return np.ascontiguousarray(np.einsum(f"kgabcstuh->{order}", named))
