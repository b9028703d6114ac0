"""Choosing the kernel for a convolution: direct, depthwise, TMA or cuDNN."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dusknet.kernels.buffers import Launch
from dusknet.kernels.cuda import autotune, conv_direct, conv_tma, conv_vec8, driver
from dusknet.kernels.cuda.epilogue import Epilogue
from dusknet.kernels.cuda.structs import VEC8
from dusknet.kernels.specs import ConvSpec


def convolve(
    conv: ConvSpec, x: Tensor, residual: Tensor | None, out: Tensor | None, out_bits: Tensor | None
) -> Launch:
    """Bind the fastest kernel for a convolution that writes `out`, `out_bits` or both."""
    if conv.binary or x.stride(3) < VEC8:  # Only the input image has under 8 floats per pixel.
        return conv_direct.convolve(conv, x, residual, out, out_bits)
    epilogue = Epilogue(conv, x, residual, out, out_bits)
    if conv.depthwise:
        return conv_vec8.convolve_depthwise(conv, x, epilogue)

    pixels, gpu = epilogue.args.pixels.count, driver.chip(x.device)
    tiles = conv_tma.shortlist_tiles(conv, pixels, gpu) if x.element_size() == 2 else []
    candidates: dict[str, Callable[[ConvSpec, Tensor, Epilogue], Launch]] = {
        repr(tile): partial(conv_tma.convolve, tile) for tile in tiles
    }
    candidates["cuDNN"] = conv_vec8.convolve_cudnn

    def bind_candidates() -> dict[str, Launch]:
        """Bind every candidate to a scratch output, because `out` may hold the residual."""
        variants = (conv_tma.define_macros(tile, epilogue) for tile in tiles)
        driver.preload("conv_tma.cu", variants, x.device)
        scratch = None if out is None else _allocate_like(out)
        trial = Epilogue(conv, x, residual, scratch, out_bits)
        trial.constants.extend([] if scratch is None else [scratch])
        return {name: bind(conv, x, trial) for name, bind in candidates.items()}

    # Batch sizes that round up to the same power of two use one autotuning result.
    layout = (len(x) - 1).bit_length(), x.shape[1:], x.stride()
    problem = layout, conv.count, str(conv), conv.padding, epilogue.definitions
    fastest = autotune.choose_fastest(problem, list(candidates), bind_candidates, x.device)
    return candidates[fastest](conv, x, epilogue)


def _allocate_like(x: Tensor) -> Tensor:
    memory = torch.empty(len(x) * x.stride(0), dtype=x.dtype, device=x.device)
    return memory.as_strided(x.shape, x.stride())
