"""Turning a PyTorch backbone into cfg sections that AlexeyAB's Darknet can run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from dusknet.errors import DusknetError
from dusknet.model.layers.base import INPUT
from dusknet.ops.batch_norm import EPSILON

_EXAMPLE_SIZE = 256
_IDENTITIES = "dropout", "clone", "contiguous"
_ACTIVATIONS = {
    "relu": "relu", "relu6": "relu6", "silu": "swish", "mish": "mish", "sigmoid": "logistic",
    "tanh": "tanh",
}  # fmt: skip
# These activations exist in Darknet only for certain values of their arguments.
_PARAMETRIC_ACTIVATIONS: dict[str, dict[tuple[object, ...], str]] = {
    "leaky_relu": {(0.1,): "leaky", (0.01,): "relie"},
    "hardtanh": {(0, 6): "relu6", (-1, 1): "hardtan"},
    "gelu": {("tanh",): "gelu"},
}


@dataclass
class CfgBuilder:
    """The layers of a cfg that is being written. Each method returns the new layer's index."""

    layers: list[tuple[str, dict[str, object]]] = field(default_factory=list)

    def add(self, name: str, source: int | None = None, /, **options: object) -> int:
        """Append a layer. If its input `source` is not the last layer, a [route] comes first."""
        if source is not None and source != len(self.layers) - 1:
            self.route(source)
        self.layers.append((name, options))
        return len(self.layers) - 1

    def route(self, *sources: int, **options: object) -> int:
        return self.add("route", layers=sources, **options)

    def __str__(self) -> str:
        return "\n".join(format_section(name, options) for name, options in self.layers)


def format_section(name: str, options: dict[str, object]) -> str:
    """Return a section's text. An option whose value is None is left out."""
    lines = [f"[{name}]"]
    for key, value in options.items():
        if value is not None:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else value
            lines.append(f"{key}={text}")
    return "\n".join(lines) + "\n"


def import_backbone(
    backbone: nn.Module, tensor_names: Iterable[str]
) -> tuple[CfgBuilder, dict[int, int]]:
    """Return a backbone's layers, and a map from the stride of each of its outputs to its layer.

    `backbone` takes RGB images and returns a list of feature maps. `tensor_names` are the names in
    its checkpoint, to which the layers' `pretrained=` options will refer.
    """
    example = torch.zeros(1, 3, _EXAMPLE_SIZE, _EXAMPLE_SIZE)
    try:
        program = torch.export.export(backbone.eval(), (example,))
    except Exception as error:  # Tracing runs the model's own code, which may raise anything.
        reason = str(error).strip().partition("\n")[0]
        raise DusknetError(f"cannot be traced: {reason}") from error
    importer = _Importer(program, tensor_names)
    (outputs,) = program.graph.output_node().args
    features = {}
    for node in outputs:
        assert isinstance(node, Node)
        layer, side = importer.convert(node), _get_shape(node)[2]
        if _EXAMPLE_SIZE % side:
            raise _refuse(node, "a feature map whose size does not divide the image's")
        features[_EXAMPLE_SIZE // side] = layer
    return importer.cfg, features


class _Importer:
    """Converts the nodes of a graph of ATen operations. Each converter returns a layer's index."""

    def __init__(self, program: torch.export.ExportedProgram, tensor_names: Iterable[str]) -> None:
        self.cfg = CfgBuilder()
        signature = program.graph_signature
        self._paths = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
        # timm's feature extractors rename modules such as `stages.0` to `stages_0`.
        self._tensor_names = {name.replace(".", "_"): name for name in tensor_names}
        self._converters: dict[str, Callable[..., int]] = {
            "conv2d": self._convolve,
            "batch_norm": self._normalize,
            "max_pool2d": self._max_pool,
            "avg_pool2d": self._average_pool,
            "adaptive_avg_pool2d": self._pool_globally,
            "mean": self._pool_globally,
            "add": self._add,
            "mul": self._multiply,
            "cat": self._concatenate,
            **dict.fromkeys([*_ACTIVATIONS, *_PARAMETRIC_ACTIVATIONS], self._activate),
        }
        # Check every node, because one that works in place can matter without having a user.
        for node in [each for each in program.graph.nodes if each.op == "call_function"]:
            operation = _get_operation(node)
            if operation in _IDENTITIES:
                node.replace_all_uses_with(node.all_input_nodes[0])
                program.graph.erase_node(node)
            elif operation not in self._converters:
                raise _refuse(node, f"the operation {operation}")
        (image,) = (each for each in program.graph.nodes if each.name in signature.user_inputs)
        if [_get_operation(user) for user in image.users] != ["conv2d"]:
            raise DusknetError("must begin with one convolution, the only reader of the image")
        self._layers = {image: INPUT}

    def convert(self, node: Node) -> int:
        """Add the layers that compute `node`, unless they are there already."""
        if node not in self._layers:
            if node.op != "call_function":
                raise _refuse(next(iter(node.users)), f"{node.name} as a constant operand")
            self._layers[node] = self._converters[_get_operation(node)](node, *_bind(node))
        return self._layers[node]

    def _convolve(self, node: Node, x: Node, weight: Node, *arguments: Any) -> int:
        filters, _, *kernel = _get_shape(weight)
        _, *pairs, groups = arguments
        if isinstance(pairs[1], str):
            raise _refuse(node, f'a convolution with padding="{pairs[1]}"')
        size, stride, padding, dilation = (_to_scalar(node, pair) for pair in (kernel, *pairs))
        if padding % dilation or (groups > 1 and self.convert(x) == INPUT):
            raise _refuse(node, "a convolution with this padding, dilation or number of groups")
        is_half = padding == dilation * (size // 2)
        return self.cfg.add(
            "convolutional",
            self.convert(x),
            batch_normalize=None,
            filters=filters,
            groups=groups if groups > 1 else None,
            size=size,
            stride=stride,
            dilation=dilation if dilation > 1 else None,
            **({"pad": 1} if is_half else {"padding": padding // dilation}),
            activation="linear",
            pretrained=self._find_module(node, weight),
        )

    def _normalize(self, node: Node, x: Node, scale: Node | None, *rest: Any) -> int:
        _, mean, _, _, _, eps, *_ = rest
        if scale is None or mean is None:
            raise _refuse(node, "batch norm without a scale or without running statistics")
        index, module = self.convert(x), self._find_module(node, scale)
        own_eps = None if eps == EPSILON else eps
        if _get_operation(x) != "conv2d" or len(x.users) > 1:
            return self.cfg.add("batchnorm", index, pretrained=module, pretrained_eps=own_eps)
        _, options = self.cfg.layers[index]
        modules = options["pretrained"], module
        options.update(batch_normalize=1, pretrained=modules, pretrained_eps=own_eps)
        return index

    def _activate(self, node: Node, x: Node, *arguments: object) -> int:
        operation = _get_operation(node)
        name = _ACTIVATIONS.get(operation) or _PARAMETRIC_ACTIVATIONS[operation].get(arguments)
        if name is None:
            raise _refuse(node, f"the operation {operation}({', '.join(map(repr, arguments))})")
        index = self.convert(x)
        _, options = self.cfg.layers[index]
        if options.get("activation") == "linear" and len(x.users) == 1:
            options["activation"] = name
            return index
        if name in ("swish", "mish"):  # Darknet's [activation] layer outputs zeros for these.
            raise _refuse(node, f"{operation} anywhere but directly after a convolution or a sum")
        return self.cfg.add("activation", index, activation=name)

    def _max_pool(self, node: Node, x: Node, *arguments: Any) -> int:
        *window, dilation, ceil_mode = arguments
        if _to_scalar(node, dilation) > 1:
            raise _refuse(node, "max pooling with dilation")
        return self._pool("maxpool", node, x, window, ceil_mode)

    def _average_pool(self, node: Node, x: Node, *arguments: Any) -> int:
        *window, ceil_mode, counts_padding, divisor = arguments
        if divisor or (counts_padding and _to_scalar(node, window[2])):
            raise _refuse(node, "average pooling that counts the padding or has its own divisor")
        return self._pool("local_avgpool", node, x, window, ceil_mode)

    def _pool(self, name: str, node: Node, x: Node, window: list[Any], ceil_mode: bool) -> int:
        kernel, strides, paddings = window
        size, stride, padding = (_to_scalar(node, v) for v in (kernel, strides or kernel, paddings))
        if ceil_mode and stride > 1 and (stride > 2 or padding):
            raise _refuse(node, "pooling with ceil_mode and either padding or a stride above 2")
        # Darknet's padding is the total of both sides, and an odd pixel goes after the image.
        total = 2 * padding + (stride - 1 if ceil_mode else 0)
        return self.cfg.add(name, self.convert(x), size=size, stride=stride, padding=total)

    def _pool_globally(self, node: Node, x: Node, *_: object) -> int:
        if _get_shape(node) != (*_get_shape(x)[:2], 1, 1):
            raise _refuse(node, f"{_get_operation(node)} other than over each whole channel")
        return self.cfg.add("avgpool", self.convert(x))

    def _add(self, node: Node, x: Node, other: object, alpha: float) -> int:
        if not isinstance(other, Node) or _get_shape(x) != _get_shape(other) or alpha != 1:
            raise _refuse(node, "add, except of two feature maps of one shape")
        options = {"from": self.convert(other), "activation": "linear"}
        return self.cfg.add("shortcut", self.convert(x), **options)

    def _multiply(self, node: Node, x: Node, gate: object) -> int:
        """Convert the multiplication at the end of a squeeze-and-excitation block."""
        if isinstance(gate, Node) and _get_shape(x)[2:] == (1, 1):
            x, gate = gate, x
        if not isinstance(gate, Node) or _get_shape(gate) != (*_get_shape(x)[:2], 1, 1):
            raise _refuse(node, "mul, except by one gate for each channel")
        options = {"from": self.convert(x)}
        return self.cfg.add("scale_channels", self.convert(gate), **options)

    def _concatenate(self, node: Node, parts: list[Node], dim: int) -> int:
        if dim % 4 != 1:
            raise _refuse(node, "cat, except along the channels")
        return self.cfg.route(*map(self.convert, parts))

    def _find_module(self, node: Node, weight: Node) -> str:
        """Return the checkpoint's name for the module that owns `weight`."""
        path = self._paths.get(weight.name, "")
        if not path.endswith(".weight"):
            raise _refuse(node, "weights that are computed or are not a module's `weight`")
        if (name := self._tensor_names.get(path.replace(".", "_"))) is None:
            raise DusknetError(f"has no tensor called {path} in its checkpoint")
        return name.removesuffix(".weight")


def _get_operation(node: Node) -> str:
    """Return "relu" for `aten.relu.default`, and also for the in-place `aten.relu_.default`."""
    return getattr(node.target, "__name__", "").partition(".")[0].removesuffix("_")


def _get_shape(node: Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def _bind(node: Node) -> list[Any]:
    """Return all of a call's arguments in order, including those left at their defaults."""
    rest = node.target._schema.arguments[len(node.args) :]  # type: ignore[union-attr]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


def _to_scalar(node: Node, pair: list[int]) -> int:
    if len(set(pair)) > 1:
        raise _refuse(node, f"{_get_operation(node)} with a window that is not square")
    return pair[0]


def _refuse(node: Node, what: str) -> DusknetError:
    path, class_name = list(node.meta.get("nn_module_stack", {"": ("", "")}).values())[-1]
    where = f", in {path} ({class_name.rpartition('.')[2]})" if path else ""
    return DusknetError(f"cannot be imported as Darknet's layers, because it uses {what}{where}")
