"""Measuring dusknet and its peers on one network."""

import gc
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from time import perf_counter
from unittest.mock import patch

import cv2
import numpy as np
import psutil
import torch
from torch import Tensor

import dusknet
from benchmarks import peers
from benchmarks.commands import DetectorTest
from benchmarks.floors import estimate_floor_seconds
from benchmarks.iteration import time_iterations
from benchmarks.peers import Work, time_in_turns
from benchmarks.results import Measurement, Result
from benchmarks.stock import StockNetwork
from dusknet import Network
from dusknet.devices import time_on_host
from dusknet.model.layers.base import INPUT, Layer
from dusknet.model.layers.convolutional import Convolutional
from dusknet.tasks.base import TrainOptions

_CPU_PEERS = {
    "ONNX Runtime": peers.load_in_onnx_runtime,
    "OpenVINO": peers.load_in_openvino,
    f"OpenCV {cv2.__version__[0]}": peers.load_in_opencv,
}
_GPU_PEER, _DARKNET = "torch.compile", "Darknet without resizing and NMS"
_CANDIDATES = 50  # This many boxes pass the threshold, as in a busy photo.
_TOLERANCES = {"cpu": 1e-3, "cuda": 5e-2}
_TIMED_ITERATIONS = 300
_WARM_UP = 3
_PASSES_TO_TRAIN = 3  # One is forward, and two give the inputs' and the weights' gradients.


class Comparison:
    def __init__(self, cfg: Path, device: torch.device, folder: Path, alone: bool) -> None:
        self._cfg, self._device, self._alone = cfg, device, alone
        self._net, self._weights = make_random_network(cfg), folder / "net.weights"
        self._net.save_weights(self._weights)
        self._title = f"{'CPU' if device.type == 'cpu' else 'GPU'}, {cfg.stem}"
        self._is_binary = any(layer.options.xnor for layer in self._net.convolutions.values())

    def forward(self, batch: int, limit: str | None) -> Result:
        """Time `model(x)` from the call until the device has finished, with `x` on the device."""
        net, device = self._net, self._device
        x = torch.rand(batch, *net.shapes[INPUT], device=device)
        makers: dict[str, Callable[[], Work]] = {"dusknet": lambda: partial(self._load(), x)}
        if limit:
            makers[f"dusknet for {limit}"] = partial(self._load_limited, limit, x)
        count = len(makers)
        if x.is_cuda and not self._alone:
            makers[_GPU_PEER] = partial(peers.compile_inference, StockNetwork(net), x)
        elif not self._alone:
            onnx = peers.export_onnx(StockNetwork(net), x)
            makers |= {name: partial(load, onnx, x) for name, load in _CPU_PEERS.items()}
        measurements, works = zip(*(self._start(*each) for each in makers.items()), strict=True)
        for measurement, seconds in zip(
            measurements, time_in_turns(time_on_host, works, device), strict=True
        ):
            measurement.seconds = seconds

        result = Result(
            f"{self._title}, batch {batch}", measurements[0], list(measurements[count:])
        )
        if self._is_binary:  # The peers compute another function, so outputs cannot be compared.
            for peer in result.peers:
                peer.name += " on the float network"
        else:
            self._check_outputs(measurements, works, x)
            result.remarks.append(_format_floor(estimate_floor_seconds(net, batch, device), result))
        for limited in measurements[1:count]:
            ratios = (f"{peer.seconds / limited.seconds:.2f}x {peer.name}" for peer in result.peers)
            result.remarks.append("; ".join([str(limited), *ratios]))
        return result

    def detect(self, darknet: Path | None) -> Result:
        """Time `detect`, from a 640 x 480 array to a list of detections."""
        photo, model = (
            np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype="u1"),
            self._load(),
        )
        thresh = model.detect(photo, thresh=0, nms=0)[_CANDIDATES].confidence

        def work() -> list[dusknet.Detection]:
            return list(model.detect(photo, thresh))

        ours = Measurement("dusknet", time_in_turns(time_on_host, [work], self._device)[0])
        program = DetectorTest(self._cfg, self._weights, len(model.names), photo, thresh)
        others = [Measurement(_DARKNET, program.time_darknet(darknet))] if darknet else []
        remarks = [
            f"{len(model.detect(photo, thresh, 0))} boxes enter NMS and {len(work())} leave it",
            "detector test: {:.1f} s cold, {:.1f} s warm".format(
                *program.time_start_up(self._device)
            ),
        ]
        return Result(f"{self._title}, detect", ours, others, remarks)

    def train(self, data: Path) -> Result:
        """Time our whole iteration against the peer's network alone. Memory is the network's."""
        net, settings, device = self._net, self._net.settings, self._device
        ours = self._start("dusknet", self._steps)[0]
        options = TrainOptions(device=device, seed=0)
        ours.seconds = mean(time_iterations(data, self._cfg, _TIMED_ITERATIONS, options))
        result = Result(f"{self._title}, training", ours, [])
        if not self._alone:
            shape = settings.batch // settings.subdivisions, *net.shapes[INPUT]
            stock, x = StockNetwork(net, training=True), torch.rand(shape, device=device)
            make = partial(peers.compile_training, stock, x, settings.subdivisions)
            peer, work = self._start(_GPU_PEER, make)
            peer.seconds = time_on_host(work, device, 20)
            result.peers.append(peer)
        floor = _PASSES_TO_TRAIN * estimate_floor_seconds(net, settings.batch, device)
        result.remarks.append(_format_floor(floor, result))
        return result

    def _load(self) -> dusknet.Model:
        return dusknet.load(self._cfg, self._weights, device=self._device)

    def _load_limited(self, architecture: str, x: Tensor) -> Work:
        """The limit is read while the kernels are chosen, which the first run does."""
        with patch.dict(os.environ, DUSKNET_GPU_ARCH=architecture):
            work = partial(self._load(), x)
            work()
        return work

    def _steps(self) -> Work:
        net = Network.from_cfg(self._cfg).to(self._device)
        images = torch.rand(net.settings.batch, *net.shapes[INPUT], dtype=torch.float16)
        return partial(dusknet.Trainer(net).step, images, torch.zeros(len(images), 64, 5))

    def _start(self, name: str, make: Callable[[], Work]) -> tuple[Measurement, Work]:
        before, began = _measure_memory(self._device), perf_counter()
        work = make()
        work()
        torch.get_device_module(self._device.type).synchronize()
        start = perf_counter() - began
        for _ in range(_WARM_UP):
            work()
        return Measurement(name, 0, _measure_memory(self._device) - before, start), work

    @torch.no_grad()
    def _check_outputs(
        self, measurements: tuple[Measurement, ...], works: tuple[Work, ...], x: Tensor
    ) -> None:
        net = self._net
        wanted = net(x[-1:].cpu())
        for measurement, work in zip(measurements, works, strict=True):
            errors = []
            for index, output, want in zip(net.output_layers, work(), wanted, strict=True):
                got = torch.as_tensor(output)[-1:].float().cpu()
                if not measurement.name.startswith("dusknet") and index in net.heads:
                    got = net.layers[index](got)
                errors.append(float((got - want).abs().max() / want.abs().max()))
            measurement.error = float(np.max(errors))  # Unlike `max`, this keeps a NaN.
            if not measurement.error <= _TOLERANCES[x.device.type]:
                raise SystemExit(f"{self._title}: the outputs disagree. {measurement}")


def _format_floor(floor: float, result: Result) -> str:
    return f"floor: {1000 * floor:.3f} ms, {floor / result.ours.seconds:.0%} of dusknet's time"


def _measure_memory(device: torch.device) -> int:
    gc.collect()
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


@torch.no_grad()
def make_random_network(cfg: Path) -> Network:
    """Build a network whose batch norm keeps a random image's activations near 1 in size.

    No mean is subtracted, because in a deep random network that would amplify rounding errors.
    """

    def visit(_: int, layer: Layer, inputs: list[Tensor]) -> Tensor:
        if isinstance(layer, Convolutional) and layer.norm is not None:
            sums = layer.linear(inputs[0], layer.get_effective_weight(), None)
            layer.norm.variance.fill_(float(sums.square().mean()))
        return layer(*inputs)

    net = Network.from_cfg(cfg).eval()
    net.run_layers(torch.rand(1, *net.shapes[INPUT]), net.output_layers, visit)
    return net
