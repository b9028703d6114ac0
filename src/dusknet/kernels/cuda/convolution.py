"""Choosing a convolution's kernel."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dusknet.kernels.buffers import Launch
from dusknet.kernels.cuda import autotune, conv_direct, conv_tma, conv_vec8, driver
from dusknet.kernels.cuda.conv_tma import Tile, promising_tiles
from dusknet.kernels.cuda.epilogue import Epilogue
from dusknet.kernels.cuda.structs import VEC8
from dusknet.kernels.specs import ConvSpec

_CUDNN = "cuDNN"


def convolve(
    filters: ConvSpec,
    x: Tensor,
    residual: Tensor | None,
    floats: Tensor | None,
    signs: Tensor | None,
) -> Launch:
    """Write either output, or both."""
    if filters.binary or x.stride(3) < VEC8:  # only an image's pixels are so close
        return conv_direct.convolve(filters, x, residual, floats, signs)
    ending = Epilogue.of(filters, x, residual, floats, signs)
    if filters.depthwise:
        return conv_vec8.depthwise(filters, x, ending)

    pixels, chip = ending.fields.pixels.count, driver.chip(x.device)
    tiles: list[Tile] = promising_tiles(filters, pixels, chip) if x.element_size() == 2 else []
    rivals: dict[str, Callable[[ConvSpec, Tensor, Epilogue], Launch]] = {
        repr(tile): partial(conv_tma.convolve, tile) for tile in tiles
    }
    rivals[_CUDNN] = conv_vec8.by_cudnn

    def on_trial() -> dict[str, Launch]:
        """They leave the real floats alone, which may hold the residual."""
        variants = (conv_tma.definitions(tile, ending) for tile in tiles)
        driver.preload("conv_tma.cu", variants, x.device)
        spare = None if floats is None else _laid_out_like(floats)
        trial = Epilogue.of(filters, x, residual, spare, signs)
        trial.constants.extend([] if spare is None else [spare])
        return {name: launch(filters, x, trial) for name, launch in rivals.items()}

    maps = (len(x) - 1).bit_length(), x.shape[1:], x.stride()  # batches of a like size count as one
    problem = maps, filters.count, str(filters), filters.padding, ending.definitions
    return rivals[autotune.choose_fastest(problem, list(rivals), on_trial, x.device)](
        filters, x, ending
    )


def _laid_out_like(x: Tensor) -> Tensor:
    memory = torch.empty(len(x) * x.stride(0), dtype=x.dtype, device=x.device)
    return memory.as_strided(x.shape, x.stride())
