"""Fusing a convolution's activation and shortcut into the epilogue of its kernel.

`fuse_epilogue` does the fusing. The epilogues are in kernels/cuda/epilogue.cuh and cpu/epilogue.py.
"""

from dataclasses import replace
from operator import getitem

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dusknet.graph.edit import (
    FLOATS,
    add_after,
    find_calls,
    find_sole_user,
    get_args,
    is_image,
    is_kernel_output,
    replace_node,
)
from dusknet.kernels.backend import Backend
from dusknet.kernels.specs import ConvSpec
from dusknet.ops.activations import SLOPES, activate, activate_head, to_head_coefficients
from dusknet.ops.convolve import Geometry, convolve
from dusknet.ops.fused import fused_convolve
from dusknet.ops.int8 import fake_quantize

_SMOOTH_ACTIVATIONS = "logistic", "swish", "mish"


def fuse_convolutions(graph: Graph, backend: Backend) -> None:
    for node in find_calls(graph, convolve):
        x, weight, bias, geometry = get_args(node)
        conv = make_conv_spec(weight, torch.ones(len(weight)), bias, geometry)
        is_int8 = backend.has_int8 and x.target is fake_quantize
        if reason := backend.unsupported(conv, "int8" if is_int8 else "float"):
            node.meta.setdefault("fallback", reason)
            continue
        fused = fuse_epilogue(node, x, conv, allow_smooth=True)
        if backend.activates_after_add:
            _fuse_activation_after_add(fused)


def fuse_epilogue(node: Node, x: Node, conv: ConvSpec, allow_smooth: bool = False) -> Node:
    """Replace a convolution with one kernel that also does any activation and shortcut after it."""
    fused = add_after(node, fused_convolve, x, conv, None)
    floats = add_after(fused, getitem, fused, FLOATS)
    replace_node(node, floats)
    if activation := find_sole_user(floats, activate):
        _, name = get_args(activation)
        if name in SLOPES:
            fused.update_arg(1, replace(conv, slope=SLOPES[name]))  # type: ignore[arg-type]
            replace_node(activation, floats)
        elif allow_smooth and name in _SMOOTH_ACTIVATIONS:
            fused.update_arg(1, replace(conv, activation=name))  # type: ignore[arg-type]
            replace_node(activation, floats)
    shortcut = find_sole_user(floats, torch.add)
    if shortcut and shortcut.kwargs == {"alpha": 1} and len(shortcut.all_input_nodes) == 2:
        (residual,) = (term for term in shortcut.all_input_nodes if term is not floats)
        # Move the convolution to just before the add, where the residual is available.
        shortcut.prepend(fused)
        shortcut.prepend(floats)
        fused.update_arg(2, residual)
        fused.meta["layers"] = fused.meta["layers"] | shortcut.meta["layers"]
        replace_node(shortcut, floats)
    return fused


def _fuse_activation_after_add(fused: Node) -> None:
    """Fuse the activation of a shortcut that is already part of the epilogue, as in a ResNet."""
    (floats,), (_, conv, residual) = fused.users, get_args(fused)
    activation = find_sole_user(floats, activate)
    if residual and activation and (name := get_args(activation)[1]) in SLOPES:
        fused.update_arg(1, replace(conv, slope_after_add=SLOPES[name]))
        replace_node(activation, floats)


def fuse_head_activations(graph: Graph, alignment: int) -> None:
    """Fuse each detection head's activation into the epilogue of the convolutions before it.

    A head may read a concat of convolutions, if they can write to slices at any channel. The fused
    kernel always writes fp32, so skip a head whose output a later layer reads.
    """
    for node in find_calls(graph, activate_head):
        x, *options = get_args(node)
        is_output = all(user.op == "output" for user in node.users)
        is_concat = x.target is torch.cat and x.args[1:] == (1,) and alignment == 1
        parts = get_args(x)[0] if is_concat else [x]
        is_private = all(len(each.users) == 1 for each in (x, *parts)) and len({*parts}) == len(
            parts
        )
        if not (is_output and is_private and all(map(is_kernel_output, parts))):
            continue
        widths = [part.meta["shape"][0] for part in parts]
        coefficients = to_head_coefficients(*options).split(widths, 1)
        kernels = [get_args(part)[0] for part in parts]
        if all(convs := [*map(_add_head_activation, kernels, coefficients)]):
            for fused, conv in zip(kernels, convs, strict=True):
                fused.update_arg(1, conv)
                fused.meta["layers"] = fused.meta["layers"] | node.meta["layers"]
            replace_node(node, x)


def _add_head_activation(fused: Node, coefficients: Tensor) -> ConvSpec | None:
    """Return the node's convolution with a head's activation, or None if it cannot take one."""
    source, conv, residual = get_args(fused)
    if conv.activation == "logistic" and not coefficients[0].any():
        # With new_coords, the convolution applies the sigmoid and the head only scales it.
        coefficients = coefficients[[1, 0, 2]]
        conv = replace(conv, activation=None)
    if conv.slope != 1 or conv.binary or conv.activation or residual or is_image(source):
        return None
    return replace(conv, head_activation=coefficients.contiguous().numpy(force=True))


def make_conv_spec(weight: Tensor, scale: Tensor, bias: Tensor, geometry: Geometry) -> ConvSpec:
    weights, scales, biases = (
        (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
        for tensor in (weight.permute(0, 2, 3, 1).contiguous(), scale, bias)
    )
    depthwise = 1 < geometry.groups == len(weight) * weight.shape[1]
    return ConvSpec(weights, scales, biases, depthwise=depthwise, **geometry._asdict())
