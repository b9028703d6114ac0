"""Turning a convolution and what follows it into one call of a kernel."""

from dataclasses import replace as changed
from operator import getitem

import torch
from torch import Tensor
from torch.fx import Node

from dusknet.compiler.editing import add_after, find_sole_user, get_args, replace_node
from dusknet.kernels.filters import ConvSpec
from dusknet.ops.activations import SLOPES, activate
from dusknet.ops.convolve import Geometry
from dusknet.ops.signs import fused_convolve

FLOATS, BITS = 0, 1  # the results of `fused_convolve`
_MOST_IMAGE_CHANNELS = 4
_CURVES = "logistic", "swish", "mish"


def is_kernel_output(node: Node) -> bool:
    return node.target is getitem and get_args(node)[0].target is fused_convolve


def is_image(node: Node) -> bool:
    return node.op == "placeholder" and node.meta["shape"][0] <= _MOST_IMAGE_CHANNELS


def make_float_spec(weight: Tensor, bias: Tensor, geometry: Geometry) -> ConvSpec:
    return make_conv_spec(weight, torch.ones(len(weight)), bias, geometry)


def make_conv_spec(weight: Tensor, gain: Tensor, bias: Tensor, geometry: Geometry) -> ConvSpec:
    taps_last = weight.permute(0, 2, 3, 1).contiguous()
    taps, gains, biases = (
        (each.float() if each.is_floating_point() else each).numpy(force=True)
        for each in (taps_last, gain, bias)
    )
    return ConvSpec(
        taps, gains, biases, geometry.stride, geometry.padding, depthwise=geometry.groups > 1
    )


def fuse(node: Node, x: Node, filters: ConvSpec, curves: bool = False) -> None:
    """One kernel for the convolution, the activation after it, and the shortcut after that."""
    fused = add_after(node, fused_convolve, x, filters, None)
    replace_node(node, floats := add_after(fused, getitem, fused, FLOATS))
    if activation := find_sole_user(floats, activate):
        _, name = get_args(activation)
        if name in SLOPES or (curves and name in _CURVES):
            ending = {"slope": SLOPES[name]} if name in SLOPES else {"curve": name}
            fused.update_arg(1, changed(filters, **ending))  # type: ignore[arg-type]
            replace_node(activation, floats)
    total = find_sole_user(floats, torch.add)
    if total and total.kwargs == {"alpha": 1} and len(total.all_input_nodes) == 2:
        (residual,) = (term for term in total.all_input_nodes if term is not floats)
        total.prepend(fused)  # by when the residual exists
        total.prepend(floats)
        fused.update_arg(2, residual)
        fused.meta["layers"] = fused.meta["layers"] | total.meta["layers"]
        replace_node(total, floats)
