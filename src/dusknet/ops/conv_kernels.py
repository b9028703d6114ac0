"""The convolution in a training block, run by whichever of our kernels and cuDNN is faster.

The choice depends only on the shapes and the GPU, and never on a timing, so runs repeat exactly.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.kernels.backend import Unavailable, get_backend
from dusknet.kernels.triton import first_layer, pointwise, strided_gradient
from dusknet.kernels.triton.batch_norm import Moments, Normalized, NormGradient
from dusknet.kernels.triton.hardware import describe_gpu
from dusknet.ops.convolve import (
    ConvBlock,
    Geometry,
    compute_input_gradient,
    compute_weight_gradient,
    fits_first_layer,
)

_AMPERE = 80  # Triton uses no tensor cores on older GPUs.
_ALIGNMENT = 16  # Triton loads whole vectors only if the channels are a multiple of this number.
# With more weights than this, cuDNN's faster 1x1 convolution makes up for a pass over its output.
_MAX_POINTWISE_WEIGHTS = 1 << 19
_PAIRED_CHANNELS = 32
_POINTWISE, _SAME_PADDING = Geometry((1, 1), 0), Geometry((1, 1), 1)
_STRIDED = Geometry((2, 2), 1)


def is_first_layer(block: ConvBlock, outputs: int) -> bool:
    """Whether `FirstLayer` can run this block, whose result goes to this many tensors."""
    fits = fits_first_layer(block.weight, block.geometry) and outputs <= first_layer.MAX_OUTPUTS
    is_plain = block.residual is None and not block.x.requires_grad
    return fits and is_plain and _has_tensor_cores(block.x)


def convolve_and_sum(block: ConvBlock, weight: Tensor) -> tuple[Tensor, Moments | None]:
    """Return the convolution, and its moments if the kernel has summed them on the way."""
    x, geometry = block.x, block.geometry
    if _suits_tma(weight, geometry):
        from dusknet.kernels.cuda import conv_training

        x, weight, z = _to_channels_last(x), _to_channels_last(weight), block.allocate(len(weight))
        partials = conv_training.convolve(x, weight, z, geometry.stride, geometry.padding)
        return z, Moments(partials, z.numel() // len(weight))
    if _matches(weight, geometry, 1, _POINTWISE) and weight.numel() <= _MAX_POINTWISE_WEIGHTS:
        return pointwise.convolve(x, weight)
    return _to_channels_last(F.conv2d(x, weight, None, *geometry)), None


def fuses_backward(weight: Tensor, geometry: Geometry) -> bool:
    """Whether one kernel computes both gradients. It takes only a single `dy`."""
    return _matches(weight, geometry, 1, _POINTWISE) and pointwise.can_compute_gradients(weight)


def convolve_backward(
    dz: NormGradient, x: Tensor | Normalized, weight: Tensor, geometry: Geometry, needs_dx: bool
) -> tuple[Tensor | None, Callable[[], Tensor]]:
    """Return the input's gradient, and a function that finishes computing the weights' gradient."""
    if needs_dx and fuses_backward(weight, geometry):
        dx, partials = pointwise.compute_gradients(x, weight, dz)
        return dx, partial(partials.sum, 0)
    x = x.materialize() if isinstance(x, Normalized) else x
    operands = dz.materialize(), x, weight, geometry
    return _input_gradient(*operands) if needs_dx else None, partial(_weight_gradient, *operands)


def _input_gradient(dz: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    filters, channels, *_ = weight.shape
    fits = channels <= strided_gradient.MAX_CHANNELS and filters <= strided_gradient.MAX_FILTERS
    has_even_sides = x.shape[2] % 2 == x.shape[3] % 2 == 0
    if fits and has_even_sides and _matches(weight, geometry, 3, _STRIDED):
        return strided_gradient.compute_input_gradient(dz, _to_channels_last(weight))
    return compute_input_gradient(dz, x, weight, geometry)


def _weight_gradient(dz: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    filters, channels, *_ = weight.shape
    can_pair = channels == _PAIRED_CHANNELS and x.shape[3] % 2 == 0
    if not (can_pair and _matches(weight, geometry, 3, _SAME_PADDING)):
        return compute_weight_gradient(dz, x, weight, geometry)
    # cuDNN is twice as fast if two neighbouring pixels are viewed as one with twice the channels,
    # although that doubles the arithmetic. The paired layer's window is six pixels wide, and each
    # of the pair's two outputs sees three of them.
    shape = weight.new_empty(2 * filters, 3, 3, 2 * channels).permute(0, 3, 1, 2)
    paired = compute_weight_gradient(_pair_pixels(dz), _pair_pixels(x), shape, geometry)
    left, right = paired.permute(0, 2, 3, 1).reshape(2, filters, 3, 6, channels)
    return (left[:, :, 1:4] + right[:, :, 2:5]).permute(0, 3, 1, 2)


def _pair_pixels(x: Tensor) -> Tensor:
    images, channels, height, _ = x.shape
    return x.permute(0, 2, 3, 1).reshape(images, height, -1, 2 * channels).permute(0, 3, 1, 2)


def _suits_tma(weight: Tensor, geometry: Geometry) -> bool:
    if not (geometry.dilation == geometry.groups == 1 and _has_cuda_kernels(weight.device)):
        return False
    from dusknet.kernels.cuda import conv_training

    return conv_training.can_convolve(weight, geometry.stride, geometry.padding)


@cache
def _has_cuda_kernels(device: torch.device) -> bool:
    try:
        return device.type == "cuda" and get_backend(device, torch.float16) is not None
    except Unavailable:
        return False


def _matches(weight: Tensor, geometry: Geometry, size: int, wanted: Geometry) -> bool:
    """Whether the layer has this size and geometry, and suits Triton's matrix products."""
    is_aligned = weight.shape[0] % _ALIGNMENT == weight.shape[1] % _ALIGNMENT == 0
    return (
        (weight.shape[2], geometry) == (size, wanted) and is_aligned and _has_tensor_cores(weight)
    )


def _has_tensor_cores(x: Tensor) -> bool:
    return x.element_size() == 2 and describe_gpu(x.device).capability >= _AMPERE


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
