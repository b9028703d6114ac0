"""The launcher of convolve.cu."""

from ctypes import Structure, c_float, c_uint, c_void_p

import numpy as np
import torch
from torch import Tensor

from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.arguments import FLOAT_TYPES, Map, Pixels, countable
from dusknet.kernels.cuda.tiles import Tile, choose_tile
from dusknet.kernels.filters import Filters, Ints, bases, most_misses, widened
from dusknet.kernels.maps import Launch, with_margin

FLOAT_TYPE = torch.float16
INPUT_CHANNEL_MULTIPLE = 4  # halves to a load
OUTPUT_CHANNEL_MULTIPLE = 8  # filters to a lane
_FIRST_WITH_AND = 80  # Turing has only XOR, which later chips emulate slowly


class _Convolution(Structure):
    _fields_ = (
        *((name, Map) for name in ("windows", "residual", "floats", "signs")),
        *((name, c_void_p) for name in ("weights", "kinds", "table", "gain", "bias")),
        *(("pixels", Pixels), ("input_row", c_uint), ("slope", c_float), ("zero", c_uint)),
    )


def convolve(
    filters: Filters,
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
    corner = with_margin(x, filters.padding).data_ptr()
    windows = Map(corner, countable(image), 1, row * filters.stride[0], words * filters.stride[1])
    tile = choose_tile(pixels.count, filters.count, words, filters.size, chip.multiprocessors)

    signs_only = filters.binary and floats is None and residual is None
    kinds, table = (most_misses if signs_only else bases)(filters, *x.shape[2:])
    if product == "AND":
        set_bits = np.count_nonzero(filters.weight.reshape(filters.count, -1), axis=1)
        table = table - (set_bits if signs_only else 2 * set_bits).astype(np.int32)
    table, gain, bias = (
        widened(each, tile.filters) for each in (table, filters.gain, filters.bias)
    )
    constants = [
        torch.from_numpy(array).to(x.device)
        for array in (_dealt(filters, tile), kinds * table.shape[1], table, gain, bias)
    ]

    floating = floats if residual is None else residual
    definitions: dict[str, int | str] = {
        "PRODUCT": product,
        "SIZE": filters.size,
        "WORDS": words,
        "FILTERS": filters.count,
        **{name.upper(): value for name, value in tile._asdict().items()},
        "Float": "float" if floating is None else FLOAT_TYPES[floating.dtype],
        "WRITES_FLOATS": int(floats is not None),
        "ADDS_RESIDUAL": int(residual is not None),
        "WRITES_SIGNS": int(signs is not None),
    }
    job = _Convolution(
        windows,
        *map(Map.of, (residual, floats, signs)),
        *(constant.data_ptr() for constant in constants),
        *(pixels, row, filters.slope),
    )
    shape = tile.blocks(pixels.count, filters.count), 32 * tile.down * tile.across
    run = driver.bind("convolve.cu:convolve", definitions, x.device, *shape, job)
    return Launch(f"CUDA mma {product.lower()}, {tile.pixels}x{tile.filters} tiles", run, constants)


def _dealt(filters: Filters, tile: Tile) -> Ints:
    """The weights as [group][stage][column tile][lane][word of the run]."""
    if filters.binary:
        words = filters.words()
    else:
        spare = -filters.weight.shape[-1] % INPUT_CHANNEL_MULTIPLE
        halves = np.pad(filters.weight, [(0, 0)] * 3 + [(0, spare)]).astype(np.float16, order="C")
        words = halves.reshape(filters.count, -1).view(np.int32)
    words = np.pad(
        widened(words.T, tile.filters).T, [(0, 0), (0, -words.shape[1] % (4 * tile.run))]
    )
    # Filter 8a + 2b + c of a group is column 2a + c of its tile b, whose result lane 4g + a holds.
    by_filter = words.reshape(-1, 4, 4, 2, words.shape[1] // (4 * tile.run), 4 * tile.run)
    return np.ascontiguousarray(by_filter.transpose(0, 4, 2, 1, 3, 5))
