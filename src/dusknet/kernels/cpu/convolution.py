"""The choice of a CPU kernel for a convolution."""

from torch import Tensor

from dusknet.kernels.buffers import Launch
from dusknet.kernels.cpu import amx, depthwise, direct, winograd, xnor
from dusknet.kernels.cpu.layer import BoundConv, Prepared
from dusknet.kernels.cpu.threads import Calls
from dusknet.kernels.specs import ConvSpec


def convolve(
    conv: ConvSpec, x: Tensor, residual: Tensor | None, out: Tensor | None, bits: Tensor | None
) -> Launch:
    """Prepare a convolution that writes floats or bytes to `out`, bits to `bits`, or both."""
    layer = BoundConv(conv, x, residual, out, bits)
    name, kernel, job, parts = prepare(layer)
    return Launch(f"Numba {name}", Calls.of(kernel, job, parts), layer.constants)


def prepare(layer: BoundConv) -> Prepared:
    if layer.conv.binary:
        return xnor.prepare(layer)
    if layer.conv.depthwise:
        return depthwise.prepare(layer)
    if amx.is_faster(layer):
        return amx.prepare(layer)
    if layer.bits is None and winograd.is_faster(layer.conv, layer.height, layer.width):
        return winograd.prepare(layer)
    return direct.prepare(layer)
