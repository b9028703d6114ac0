"""What a user who cares about speed would run instead: a float network in a good runtime."""

import warnings
from collections.abc import Callable
from io import BytesIO

import torch
from torch import Tensor, nn

from dusknet import Network
from dusknet.devices import capture
from dusknet.layers.base import INPUT, LossLayer
from dusknet.layers.convolutional import Convolutional
from dusknet.ops.activations import activate

Work = Callable[[], object]


class FloatTwin(nn.Module):
    """Stock convolutions, as if batch norm were folded. It stops short of the heads' decoding."""

    def __init__(self, net: Network) -> None:
        super().__init__()
        self._sources, self._outputs = [layer.sources for layer in net.layers], net.output_layers
        self.layers = nn.ModuleList(map(_stock, net.layers))

    def forward(self, x: Tensor) -> list[Tensor]:
        made = {INPUT: x}
        for index, layer in enumerate(self.layers):
            made[index] = layer(*(made[source] for source in self._sources[index]))
        return [made[index] for index in self._outputs]


class _Convolution(nn.Conv2d):
    def __init__(self, layer: Convolutional) -> None:
        o, self.activation = layer.options, layer.activation
        padding = o.dilation * (o.size // 2 if o.pad else o.padding)
        channels = layer.weight.shape[1] * o.groups
        super().__init__(channels, o.filters, o.size, o.own_stride, padding, o.dilation, o.groups)

    def forward(self, x: Tensor) -> Tensor:
        return activate(super().forward(x), self.activation)


def _stock(layer: nn.Module) -> nn.Module:
    if isinstance(layer, Convolutional):
        return _Convolution(layer)
    return nn.Identity() if isinstance(layer, LossLayer) else layer


def compiled_pytorch(twin: FloatTwin, x: Tensor) -> Work:
    """In a CUDA graph, whose input is already in place, in fp16 and channels-last."""
    twin = twin.to(x.device, torch.float16).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    model = torch.compile(twin.eval().requires_grad_(False), dynamic=False, fullgraph=True)
    x = x.to(torch.float16, memory_format=torch.channels_last)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for _ in range(3):
            model(x)
        graph, outputs = capture(lambda: model(x))
    return keeping(graph.replay, model, x, outputs)


def keeping(work: Work, *addressed: object) -> Work:
    """`work`, with a hold on what it knows only the addresses of."""
    return lambda: (work(), addressed)


def onnx_runtime(twin: FloatTwin, x: Tensor) -> Work:
    import onnxruntime

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(twin.eval(), (x,), file := BytesIO(), input_names=["x"], dynamo=False)  # type: ignore[arg-type]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    return lambda: session.run(None, {"x": x.numpy()})
