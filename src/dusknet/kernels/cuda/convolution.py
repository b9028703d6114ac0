"""Choosing a convolution's kernel, and autotuning among our kernels' tile shapes and cuDNN."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from dusknet.devices import time_on_device
from dusknet.kernels.buffers import Launch, include_halo
from dusknet.kernels.cuda import (
    conv_direct,
    conv_mma,
    conv_stem,
    conv_tma,
    conv_vec8,
    driver,
    nvrtc,
)
from dusknet.kernels.cuda.architecture import GpuInfo
from dusknet.kernels.cuda.cache import load_or_compute
from dusknet.kernels.cuda.epilogue import Epilogue
from dusknet.kernels.cuda.structs import VEC8
from dusknet.kernels.specs import ConvSpec
from dusknet.log import info_once

_RUNS = 3
_FEW_FILTERS = 32  # With more filters than this, mma.sync seldom beats wgmma.
_CUDNN = "cuDNN"
# Our kernels overlap the previous layer through programmatic dependent launch, and cuDNN's do not.
# Timing a layer alone misses some of that cost, so cuDNN must win by this many seconds.
_CUDNN_PENALTY = 3e-6
_choices: dict[str, str] = {}  # Autotuning results, kept here in case the disk cache is read-only.


def convolve(
    conv: ConvSpec, x: Tensor, residual: Tensor | None, out: Tensor | None, out_bits: Tensor | None
) -> Launch:
    """Prepare the fastest kernel for a convolution that writes `out`, `out_bits` or both."""
    if conv.pool_size > 1:
        assert out is not None
        return conv_stem.convolve(conv, x, out)
    is_image = x.stride(3) < VEC8  # Every other buffer of floats is padded to 8 channels or more.
    if conv.binary or is_image:
        return conv_direct.convolve(conv, x, residual, out, out_bits)
    if conv.input_quantization and conv.input_quantization.zero_point:
        # The kernels would pad with zeros, so read the halo instead, which holds the zero point.
        conv, x = conv.without_padding, include_halo(x, conv.padding)
    if conv.depthwise:
        return conv_vec8.convolve_depthwise(conv, x, Epilogue(conv, x, residual, out, out_bits))
    return _convolve_dense(conv, x, residual, out, out_bits)


def _convolve_dense(
    conv: ConvSpec, x: Tensor, residual: Tensor | None, out: Tensor | None, out_bits: Tensor | None
) -> Launch:
    make_epilogue, is_int8 = partial(Epilogue, conv), conv.int8
    if is_int8:  # The main loop loads pairs of bytes, but the epilogue needs the real weights.
        conv, x = conv.with_paired_channels, _pair_channels(x)
    epilogue = make_epilogue(x, residual, out, out_bits)
    pixels, gpu = epilogue.args.pixels.count, driver.get_gpu_info(x.device)
    tiles = _shortlist_tiles(conv, x.dtype, pixels, gpu)
    candidates: dict[str, Callable[[ConvSpec, Tensor, Epilogue], Launch]] = {
        repr(tile): partial(kernel.convolve, tile) for kernel, tile in tiles
    }
    # DUSKNET_GPU_ARCH cannot limit cuDNN, which would win with the newer GPU's instructions.
    if not (is_int8 or (candidates and driver.is_limited(x.device))):
        candidates[_CUDNN] = conv_vec8.convolve_cudnn

    def bind_candidates() -> dict[str, Launch]:
        """Return launches to time. They write to a spare tensor, as `out` may hold the residual."""
        variants = [(each.SOURCE, each.define_macros(tile, conv, epilogue)) for each, tile in tiles]
        driver.preload(variants, x.device)
        scratch = None if out is None else _allocate_like(out)
        trial = make_epilogue(x, residual, scratch, out_bits)
        trial.constants.extend([] if scratch is None else [scratch])
        return {name: bind(conv, x, trial) for name, bind in candidates.items()}

    # Batch sizes that round up to the same power of two use one autotuning result.
    layout = (len(x) - 1).bit_length(), x.shape[1:], x.stride()
    problem = gpu, layout, conv.count, str(conv), conv.padding, epilogue.definitions
    fastest = choose_fastest(problem, list(candidates), bind_candidates, x.device)
    return candidates[fastest](conv, x, epilogue)


def _pair_channels(x: Tensor) -> Tensor:
    """View a buffer of bytes as 16-bit numbers, each of two adjacent channels."""
    images, channels, height, width = x.shape
    even = x.as_strided((images, channels + channels % 2, height, width), x.stride())
    return even.permute(0, 2, 3, 1).view(torch.int16).permute(0, 3, 1, 2)


def _shortlist_tiles(
    conv: ConvSpec, dtype: torch.dtype, pixels: int, gpu: GpuInfo
) -> list[tuple[ModuleType, NamedTuple]]:
    """Return the tiles that are worth compiling and timing, each with its kernel's launcher."""
    tma, mma = (each.shortlist_tiles(conv, dtype, pixels, gpu) for each in (conv_tma, conv_mma))
    if tma:
        mma = mma[:1] if conv.count <= _FEW_FILTERS else []
    return [*((conv_tma, tile) for tile in tma), *((conv_mma, tile) for tile in mma)]


def _allocate_like(x: Tensor) -> Tensor:
    memory = torch.empty(len(x) * x.stride(0), dtype=x.dtype, device=x.device)
    return memory.as_strided(x.shape, x.stride())


def choose_fastest(
    problem: object,
    names: Sequence[str],
    bind_candidates: Callable[[], Mapping[str, Launch]],
    device: torch.device,
) -> str:
    """Time the candidates and return the fastest one's name, which is cached by `repr(problem)`.

    `problem` must therefore include everything that affects speed.
    """
    if len(names) == 1:
        return names[0]

    def time_candidates() -> bytes:
        info_once("timing the GPU kernels on this network's layers, to keep the fastest")
        seconds = {
            name: time_on_device(launch.run, device, _RUNS) + _CUDNN_PENALTY * (name == _CUDNN)
            for name, launch in bind_candidates().items()
        }
        torch.cuda.empty_cache()  # Release the spare output, before a buffer takes a part of it.
        return min(seconds, key=seconds.__getitem__).encode()

    machine = torch.cuda.get_device_name(device), torch.__version__, nvrtc.hash_sources()
    key = repr((machine, problem, names))
    if key not in _choices:
        _choices[key] = load_or_compute(key, ".choice", time_candidates).decode()
    return _choices[key]
