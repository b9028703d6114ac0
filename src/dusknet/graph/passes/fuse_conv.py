"""Fusing a convolution and what follows it into one kernel call with an epilogue."""

from dataclasses import replace as changed
from operator import getitem

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dusknet.graph.edit import add_after, find_calls, find_sole_user, get_args, replace_node
from dusknet.kernels.specs import ConvSpec
from dusknet.ops.activations import SLOPES, activate, activate_head, to_head_coefficients
from dusknet.ops.convolve import Geometry, convolve
from dusknet.ops.fused import fused_convolve

FLOATS, BITS = 0, 1  # the results of `fused_convolve`
_MOST_IMAGE_CHANNELS = 4
_CURVES = "logistic", "swish", "mish"
_SMALL_WINDOW = 72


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
            ending = {"slope": SLOPES[name]} if name in SLOPES else {"activation": name}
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


def fuse_convolutions(graph: Graph, fewest_filters: int) -> None:
    for node in find_calls(graph, convolve):
        x, weight, bias, geometry = get_args(node)
        if obstacle := _explain_float_fallback(weight, geometry, fewest_filters):
            node.meta.setdefault("fallback", obstacle)
        else:
            fuse(node, x, make_float_spec(weight, bias, geometry), curves=True)


def fuse_head_activations(graph: Graph) -> None:
    """The result is fp32 whatever the other maps are, so it must be an output and nothing else."""
    for node in find_calls(graph, activate_head):
        x, *options = get_args(node)
        is_output = all(user.op == "output" for user in node.users)
        if not (is_output and is_kernel_output(x) and find_sole_user(x, activate_head)):
            continue
        (fused, _), head_activation = get_args(x), to_head_coefficients(*options).numpy(force=True)
        source, filters, residual = get_args(fused)
        if (
            filters.activation == "logistic" and not head_activation[0].any()
        ):  # the sigmoid came before
            head_activation, filters = head_activation[[1, 0, 2]], changed(filters, activation=None)
        if (
            not (filters.binary or filters.activation or residual or is_image(source))
            and filters.slope == 1
        ):
            fused.update_arg(1, changed(filters, head_activation=head_activation))
            fused.meta["layers"] = fused.meta["layers"] | node.meta["layers"]
            replace_node(node, x)


def _explain_float_fallback(weight: Tensor, geometry: Geometry, fewest_filters: int) -> str | None:
    filters, window = len(weight), weight[0].numel()
    if geometry.groups > 1 and geometry.groups != filters * weight.shape[1]:
        return "our kernels take no groups of several channels"
    if geometry.dilation > 1:
        return "our kernels take no dilation"
    if filters < fewest_filters and window > _SMALL_WINDOW:
        return "so few filters would leave our vectors nearly empty"
    return None
