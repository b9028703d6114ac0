"""The launcher of conv_direct.cuh, which runs binary convolutions and a network's first layer."""

from ctypes import Structure, c_float, c_uint, c_void_p
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dusknet.kernels.buffers import Launch, include_halo
from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.architecture import HOPPER, GpuInfo
from dusknet.kernels.cuda.epilogue import define_epilogue
from dusknet.kernels.cuda.structs import Buffer, Pixels, QuantizationArgs, check_int32
from dusknet.kernels.specs import ConvSpec, Floats, Ints, pad_filters
from dusknet.kernels.xnor_tables import tabulate_base_sums, tabulate_max_mismatches

IMAGE_CHANNELS = 4  # An input image's pixels are padded to four fp16 channels, one 8-byte load.
# These thresholds measure a layer's size in output tiles (16 pixels x 32 filters) per SM.
_MEDIUM_WORK, _LARGE_WORK = 8, 40
_DEEP_WINDOW = 64  # From this many words per window, the main loop takes longer than the epilogue.
# wgmma spills registers on input windows of over 144 words. On those of under 16 words, it is
# faster only in layers with a residual.
_WGMMA_WINDOWS = range(16, 145)
# Turing's 1-bit mma has only XOR. From sm_80 on, use AND, because XOR may be emulated slowly.
_FIRST_WITH_AND = 80


class Tile(NamedTuple):
    """A block's tile shape. Each field becomes an upper-case macro in the kernel."""

    m_tiles: int  # A warp computes 16 * m_tiles pixels.
    n_groups: int  # All warps of a block compute the same 32 * n_groups filters.
    load_words: int  # A lane loads this many 32-bit words at once.
    warps: int = 4
    lookahead: int = 1  # The mma.sync kernel loads its operands this many main-loop stages ahead.
    blocks_per_sm: int = 1
    wgmma: bool = False

    @property
    def pixels(self) -> int:
        return 16 * self.m_tiles * self.warps

    @property
    def filters(self) -> int:
        return 32 * self.n_groups

    def count_blocks(self, pixels: int, filters: int, gpu: GpuInfo) -> int:
        """Return the grid size. wgmma's blocks loop over tiles, so they need only fill the GPU."""
        blocks_m, blocks_n = -(-pixels // self.pixels), -(-filters // self.filters)
        resident_m = max(gpu.multiprocessors * self.blocks_per_sm // blocks_n, 1)
        return blocks_n * (min(blocks_m, resident_m) if self.wgmma else blocks_m)


class Problem(NamedTuple):
    product: str
    pixels: int
    filters: int
    size: int
    pixel_words: int
    bits_only: bool
    adds_residual: bool


class _ConvArgs(Structure):
    _fields_ = (
        *((name, Buffer) for name in ("windows", "residual", "out", "out_bits")),
        *((name, c_void_p) for name in ("weights", "table_offsets", "table", "mean", "magnitude")),
        *((name, c_void_p) for name in ("scale", "bias", "bits_scale", "bits_bias")),
        *(("pixels", Pixels), ("input_row_words", c_uint)),
        *(("slope", c_float), ("slope_after_add", c_float), ("zero", c_uint)),
        ("out_quantization", QuantizationArgs),
    )


def convolve(
    conv: ConvSpec, x: Tensor, residual: Tensor | None, out: Tensor | None, out_bits: Tensor | None
) -> Launch:
    """Prepare a convolution that writes `out`, `out_bits` or both. `x` is packed bits or fp16."""
    output = out_bits if out is None else out
    assert output is not None
    gpu, pixels = driver.get_gpu_info(x.device), Pixels(output)
    binary_product = "AND" if gpu.capability >= _FIRST_WITH_AND else "XOR"
    product = binary_product if conv.binary else "FP16"
    image, _, row, words = (stride * x.element_size() // 4 for stride in x.stride())
    corner = include_halo(x, conv.padding).data_ptr()
    windows = Buffer(corner, check_int32(image), 1, row * conv.stride[0], words * conv.stride[1])
    adds_residual = residual is not None
    bits_only = conv.binary and out is None and not adds_residual
    problem = Problem(product, pixels.count, conv.count, conv.size, words, bits_only, adds_residual)
    tile = choose_tile(problem, gpu)

    weights = _permute_weights(conv, tile)
    tables = _make_tables(conv, problem, tile, *x.shape[2:])
    constants = [torch.from_numpy(array).to(x.device) for array in (weights, *tables)]
    buffers = map(Buffer.from_tensor, (residual, out, out_bits))
    addresses = (constant.data_ptr() for constant in constants)
    args = _ConvArgs(windows, *buffers, *addresses, pixels, row, conv.slope, conv.slope_after_add)
    args.out_quantization = QuantizationArgs(conv.output_quantization)
    definitions: dict[str, int | str] = {
        "PRODUCT": product,
        "BITS_AFFINE": int(conv.bits_affine is not None),
        "SIZE": conv.size,
        "WORDS": words,
        "FILTERS": conv.count,
        **{name.upper(): int(value) for name, value in tile._asdict().items()},
        **define_epilogue(conv, residual, out, out_bits),
    }
    instruction, shared_bytes = ("wgmma", weights[0].nbytes) if tile.wgmma else ("mma", 0)
    kernel = f"conv_direct_{instruction}.cu:convolve"
    grid = tile.count_blocks(pixels.count, conv.count, gpu), 32 * tile.warps
    call = driver.bind(kernel, definitions, x.device, *grid, args, shared_bytes, pdl=True)
    name = f"CUDA {instruction} {product.lower()}, {tile.pixels}x{tile.filters} tiles"
    return Launch(name, call, constants)


def choose_tile(problem: Problem, gpu: GpuInfo) -> Tile:
    """Pick a tile shape. Small layers get small tiles and more lookahead, to hide latency."""
    work = problem.pixels * problem.filters / (16 * 32 * gpu.multiprocessors)
    window = problem.size**2 * problem.pixel_words
    load_words = 4 if problem.pixel_words % 16 == 0 else 2
    if work < _MEDIUM_WORK:
        return Tile(1, 1, load_words, lookahead=4, blocks_per_sm=2)
    if problem.filters <= 32:
        return Tile(2 if work < _LARGE_WORK else 4, 1, load_words, blocks_per_sm=4)
    has_wgmma = problem.product == "AND" and gpu.capability == HOPPER and problem.size > 1
    # An epilogue that adds a residual needs many registers, so such layers get smaller tiles.
    if problem.adds_residual and window < _DEEP_WINDOW:
        if has_wgmma and problem.filters % 64 == 0:
            return Tile(1, 2, load_words, blocks_per_sm=4, wgmma=True)
        return Tile(2, 1, load_words, lookahead=2, blocks_per_sm=4)
    suits_wgmma = has_wgmma and window in _WGMMA_WINDOWS and problem.filters % 128 == 0
    if work >= _LARGE_WORK and suits_wgmma:
        if problem.adds_residual:
            return Tile(1, 4, load_words, warps=8, wgmma=True)
        if window > 2 * _DEEP_WINDOW and problem.filters % 256 == 0:
            return Tile(1, 8, load_words, warps=8, wgmma=True)
        if problem.bits_only:
            return Tile(1, 4, load_words, warps=12, wgmma=True)
        if _DEEP_WINDOW <= window <= 2 * _DEEP_WINDOW:
            return Tile(1, 2, load_words, blocks_per_sm=4, wgmma=True)
    if work < _LARGE_WORK:
        return Tile(1, 2, load_words, lookahead=2, blocks_per_sm=4)
    if window >= _DEEP_WINDOW:
        return Tile(2, 2, load_words, lookahead=2, blocks_per_sm=3)
    return Tile(2, 2, load_words, blocks_per_sm=4)


def _make_tables(
    conv: ConvSpec, problem: Problem, tile: Tile, height: int, width: int
) -> list[Ints | Floats]:
    """Return the kernel's arrays from `table_offsets` to `bits_bias`, padded to whole tiles."""
    tabulate = tabulate_max_mismatches if problem.bits_only else tabulate_base_sums
    table_rows, table = tabulate(conv, height, width)
    if problem.product == "AND":
        popcounts = np.count_nonzero(conv.weight.reshape(conv.count, -1), axis=1)
        table = table - (popcounts if problem.bits_only else 2 * popcounts).astype(np.int32)
    affine = (None, None) if conv.bits_affine is None else conv.bits_affine
    by_filter = table, *(conv.rounding or (None, None)), conv.scale, conv.bias, *affine
    padded = [table[:0] if each is None else pad_filters(each, tile.filters) for each in by_filter]
    return [table_rows * padded[0].shape[1], *padded]


def _permute_weights(conv: ConvSpec, tile: Tile) -> Ints:
    """Return the weights as 32-bit words, in the layout that the tile's kernel loads."""
    if conv.binary:
        words = conv.pack_weights()
    else:
        extra = -conv.weight.shape[-1] % IMAGE_CHANNELS
        fp16 = np.pad(conv.weight, [(0, 0)] * 3 + [(0, extra)]).astype(np.float16, order="C")
        words = fp16.reshape(conv.count, -1).view(np.int32)
    stage_words = 4 * tile.load_words
    words = np.pad(words, [(0, -conv.count % tile.filters), (0, -words.shape[1] % stage_words)])
    # The letters below are the einsum's axes. The GEMM's N is the filters, and K a filter's words.
    # Along N: in group g of block k, filter 8a + 2b + c becomes column 2a + c of 8-wide tile b.
    # Along K: in stage s, word 2u + h of lane t's load becomes word 4h + t of mma step u.
    stages, steps = words.shape[1] // stage_words, tile.load_words // 2
    split = words.reshape(-1, tile.n_groups, 4, 4, 2, stages, 4, steps, 2)
    order = "ksugbhact" if tile.wgmma else "kgsbactuh"
    return np.ascontiguousarray(np.einsum(f"kgabcstuh->{order}", split))
