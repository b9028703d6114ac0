"""The launcher of mma.cu and wgmma.cu, which take signs or an image straight into registers."""

from ctypes import Structure, c_float, c_uint, c_void_p

import numpy as np
import torch
from torch import Tensor

from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.arguments import FLOAT_TYPES, Map, Pixels, countable
from dusknet.kernels.cuda.tiles import Problem, Tile, choose_tile
from dusknet.kernels.filters import (
    ConvSpec,
    Floats,
    Ints,
    pad_filters,
    tabulate_base_sums,
    tabulate_max_mismatches,
)
from dusknet.kernels.maps import Launch, include_halo

HALVES_TO_A_LOAD = 4
_FIRST_WITH_AND = 80  # Turing has only XOR, which later chips emulate slowly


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
        "CURVE": filters.curve or "none",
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
    table, gain, bias = (pad_filters(x, tile.filters) for x in (table, filters.gain, filters.bias))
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
