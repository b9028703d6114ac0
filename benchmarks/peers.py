"""What a user who cares about speed would run instead: a float network in a good runtime."""

import os
import warnings
from collections.abc import Callable
from io import BytesIO
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from benchmarks.twin import FloatTwin
from dusknet.devices import capture_graph

Work = Callable[[], Any]


def compiled_pytorch(twin: FloatTwin, x: Tensor) -> Work:
    """In a CUDA graph, whose input is already in place, in fp16 and channels-last."""
    twin = twin.to(x.device, torch.float16).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    model = _compiled(twin)
    x = x.to(torch.float16, memory_format=torch.channels_last)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for _ in range(3):
            model(x)
        graph, outputs = capture_graph(lambda: model(x))

    def run() -> list[Tensor]:
        graph.replay()
        return outputs

    return keeping(run, model, x)


def compiled_training(twin: FloatTwin, x: Tensor, subdivisions: int) -> Work:
    """An iteration on `x` as each subdivision, with a loss of next to no cost, as a CUDA graph.

    It is spared even the adding up of the subdivisions' gradients.
    """
    twin = twin.to(x.device).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    model = _compiled(twin)
    x = x.contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(twin.parameters(), 1e-4, 0.9, weight_decay=5e-4, fused=True)

    def iterate() -> None:
        for _ in range(subdivisions):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                heads = model(x)
            sum(head.float().square().mean() for head in heads).backward()  # type: ignore[union-attr]
        optimizer.step()

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            iterate()
        graph, _ = capture_graph(iterate)
    return keeping(graph.replay, model, x, optimizer)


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
    options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    model = core.read_model(BytesIO(_as_onnx(twin, x)))
    compiled = core.compile_model(model, "CPU", options | {"INFERENCE_NUM_THREADS": threads})
    request = compiled.create_infer_request()
    return lambda: list(request.infer([x.numpy()], share_inputs=True, share_outputs=True).values())


def opencv(twin: FloatTwin, x: Tensor) -> Work:
    net = cv2.dnn.readNetFromONNX(np.frombuffer(_as_onnx(twin, x), np.uint8))
    names = _output_names(twin)

    def run() -> object:
        net.setInput(x.numpy())
        return net.forward(names)

    return run


def _compiled(twin: FloatTwin) -> Callable[[Tensor], list[Tensor]]:
    torch.compiler.reset()  # the twins share their code, which may be compiled only eight times
    return torch.compile(twin, dynamic=False, fullgraph=True)


def _output_names(twin: FloatTwin) -> list[str]:
    return [f"layer{index}" for index in twin.outputs]


def _as_onnx(twin: FloatTwin, x: Tensor) -> bytes:
    file, outputs = BytesIO(), _output_names(twin)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(twin, (x,), file, input_names=["x"], output_names=outputs, dynamo=False)  # type: ignore[arg-type]
    return file.getvalue()
