"""What a user who cares about speed would run instead: a float network in a good runtime."""

import os
import warnings
from collections.abc import Callable, Sequence
from io import BytesIO
from statistics import median
from time import sleep
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from benchmarks.stock import StockNetwork
from dusknet.devices import capture_graph

Work = Callable[[], Any]
Timer = Callable[[Work, torch.device, int], float]

_ROUNDS, _RUNS = 7, 9
_SECONDS_TO_SETTLE = 0.05  # An idle thread pool may keep spinning for this long.


def time_in_turns(timer: Timer, works: Sequence[Work], device: torch.device) -> list[float]:
    """Return each work's median seconds. Taking turns spreads a machine's slow spells evenly."""

    def take_turn(work: Work) -> float:
        if device.type == "cpu":
            sleep(_SECONDS_TO_SETTLE)
        return timer(work, device, _RUNS)

    rounds = [[take_turn(work) for work in works] for _ in range(_ROUNDS)]
    return [median(turns) for turns in zip(*rounds, strict=True)]


def compile_inference(stock: StockNetwork, x: Tensor) -> Work:
    """Compile in fp16 and channels-last, and capture a CUDA graph whose input is in place."""
    stock = stock.to(x.device, torch.float16).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    model = _compile(stock)
    x = x.to(torch.float16, memory_format=torch.channels_last)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for _ in range(3):
            model(x)
        graph, outputs = capture_graph(lambda: model(x))

    def run() -> list[Tensor]:
        graph.replay()
        return outputs

    return keep_alive(run, model, x)


def compile_training(stock: StockNetwork, x: Tensor, subdivisions: int) -> Work:
    """Capture a training iteration as a CUDA graph, with `x` as every subdivision.

    Its loss costs next to nothing, and it does not even accumulate the subdivisions' gradients.
    """
    stock = stock.to(x.device).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    model = _compile(stock)
    x = x.contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(stock.parameters(), 1e-4, 0.9, weight_decay=5e-4, fused=True)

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
    return keep_alive(graph.replay, model, x, optimizer)


def keep_alive(work: Work, *addressed: object) -> Work:
    """Return `work`, holding references to the objects whose addresses a CUDA graph has kept."""
    return lambda: (work(), addressed)[0]


def load_in_onnx_runtime(onnx: bytes, x: Tensor) -> Work:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(onnx, options)
    inputs = {session.get_inputs()[0].name: x.numpy()}
    return lambda: session.run(None, inputs)


def load_in_openvino(onnx: bytes, x: Tensor) -> Work:
    os.environ.setdefault("CI", "true")  # This turns OpenVINO's telemetry off.
    from openvino import Core

    core, threads = Core(), torch.get_num_threads()
    options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    model = core.read_model(BytesIO(onnx))
    compiled = core.compile_model(model, "CPU", options | {"INFERENCE_NUM_THREADS": threads})
    request = compiled.create_infer_request()
    return lambda: list(request.infer([x.numpy()], share_inputs=True, share_outputs=True).values())


def load_in_opencv(onnx: bytes, x: Tensor) -> Work:
    from onnx import load_from_string

    net = cv2.dnn.readNetFromONNX(np.frombuffer(onnx, np.uint8))
    names = [output.name for output in load_from_string(onnx).graph.output]

    def run() -> object:
        net.setInput(x.numpy())
        return net.forward(names)

    return run


def _compile(stock: StockNetwork) -> Callable[[Tensor], list[Tensor]]:
    torch.compiler.reset()  # Dynamo compiles one `forward` at most eight times, for all networks.
    return torch.compile(stock, dynamic=False, fullgraph=True)


def export_onnx(stock: StockNetwork, x: Tensor) -> bytes:
    file, outputs = BytesIO(), [f"layer{index}" for index in stock.outputs]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(stock, (x,), file, input_names=["x"], output_names=outputs, dynamo=False)  # type: ignore[arg-type]
    return file.getvalue()
