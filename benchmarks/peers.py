"""What a user who cares about speed would run instead: a float network in a good runtime."""

import os
import warnings
from collections.abc import Callable
from io import BytesIO
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from dusknet import Network
from dusknet.devices import capture
from dusknet.layers.base import INPUT
from dusknet.layers.convolutional import Convolutional
from dusknet.layers.head import Head
from dusknet.ops.activations import activate
from dusknet.ops.batch_norm import EPSILON

Work = Callable[[], Any]


class FloatTwin(nn.Module):
    """Stock convolutions, with batch norm folded. It stops short of the heads' decoding."""

    def __init__(self, net: Network) -> None:
        super().__init__()
        self._sources, self.outputs = [layer.sources for layer in net.layers], net.output_layers
        self.layers = nn.ModuleList(map(_stock, net.layers))
        self.eval().requires_grad_(False)

    def forward(self, x: Tensor) -> list[Tensor]:
        made = {INPUT: x}
        for index, layer in enumerate(self.layers):
            made[index] = layer(*(made[source] for source in self._sources[index]))
        return [made[index] for index in self.outputs]


class _Convolution(nn.Conv2d):
    def __init__(self, layer: Convolutional) -> None:
        o, self.activation = layer.options, layer.activation
        padding = o.dilation * (o.size // 2 if o.pad else o.padding)
        channels = layer.weight.shape[1] * o.groups
        super().__init__(channels, o.filters, o.size, o.own_stride, padding, o.dilation, o.groups)
        gain, shift = torch.ones(o.filters), layer.bias.detach()
        if layer.norm is not None:
            gain = layer.norm.scale * (layer.norm.variance + EPSILON).rsqrt()
            shift = shift - gain * layer.norm.mean
        self.load_state_dict({"weight": layer.weight * gain.view(-1, 1, 1, 1), "bias": shift})

    def forward(self, x: Tensor) -> Tensor:
        return activate(super().forward(x), self.activation)


def _stock(layer: nn.Module) -> nn.Module:
    if isinstance(layer, Convolutional):
        return _Convolution(layer)
    return nn.Identity() if isinstance(layer, Head) else layer


def compiled_pytorch(twin: FloatTwin, x: Tensor) -> Work:
    """In a CUDA graph, whose input is already in place, in fp16 and channels-last."""
    twin = twin.to(x.device, torch.float16).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    model = torch.compile(twin, dynamic=False, fullgraph=True)
    x = x.to(torch.float16, memory_format=torch.channels_last)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for _ in range(3):
            model(x)
        graph, outputs = capture(lambda: model(x))

    def run() -> list[Tensor]:
        graph.replay()
        return outputs

    return keeping(run, model, x)


def keeping(work: Work, *addressed: object) -> Work:
    """`work`, with a hold on what it knows only the addresses of."""
    return lambda: (work(), addressed)[0]


def onnx_runtime(twin: FloatTwin, x: Tensor) -> Work:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(_as_onnx(twin, x), options)
    return lambda: session.run(None, {"x": x.numpy()})


def openvino(twin: FloatTwin, x: Tensor) -> Work:
    os.environ.setdefault("CI", "true")  # which turns its telemetry off
    from openvino import Core

    core, threads = Core(), torch.get_num_threads()
    wishes = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    model = core.read_model(BytesIO(_as_onnx(twin, x)))
    compiled = core.compile_model(model, "CPU", wishes | {"INFERENCE_NUM_THREADS": threads})
    request = compiled.create_infer_request()
    return lambda: list(request.infer([x.numpy()], share_inputs=True, share_outputs=True).values())


def opencv(twin: FloatTwin, x: Tensor) -> Work:
    net = cv2.dnn.readNetFromONNX(np.frombuffer(_as_onnx(twin, x), np.uint8))
    names = _output_names(twin)

    def run() -> object:
        net.setInput(x.numpy())
        return net.forward(names)

    return run


def _output_names(twin: FloatTwin) -> list[str]:
    return [f"layer{index}" for index in twin.outputs]


def _as_onnx(twin: FloatTwin, x: Tensor) -> bytes:
    file, outputs = BytesIO(), _output_names(twin)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(twin, (x,), file, input_names=["x"], output_names=outputs, dynamo=False)  # type: ignore[arg-type]
    return file.getvalue()
