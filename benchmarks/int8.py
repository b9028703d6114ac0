"""Quantise models, and compare each with its float self and, on a CPU, with the runtimes' int8."""

from argparse import ArgumentParser
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch

import dusknet
from benchmarks import peers
from benchmarks.comparison import make_random_network
from benchmarks.results import Measurement, Result
from dusknet.api.quantize import prepare_input
from dusknet.devices import time_on_host
from dusknet.formats.images import read_image
from dusknet.formats.model_file import is_model_file
from dusknet.project.presets import open_template
from dusknet.project.quantize.images import find_images

_PEERS = {"ONNX Runtime": peers.load_in_onnx_runtime, "OpenVINO": peers.load_in_openvino}
_MAX_SPREAD = 4  # The runtimes round in more places, so their errors may be this many times ours.


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", help="the images to calibrate on")
    parser.add_argument(
        "models", nargs="+", help="model files, or cfgs or presets for random weights"
    )
    parser.add_argument("--score", metavar="DATA", help="labelled images to score both models on")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=1)


def measure(data: str, models: list[str], score: str | None, device: str, batch: int) -> None:
    for name in models:
        with TemporaryDirectory() as scratch:
            folder = Path(scratch)
            model, began = _load(name, device, folder), perf_counter()
            int8_model = model.quantize(data)
            remarks = [
                f"quantised in {perf_counter() - began:.1f} s",
                _count_int8_layers(int8_model),
            ]
            for kind, each in ("float", model), ("int8", int8_model):
                each.save(path := folder / f"{kind}.safetensors")
                remarks.append(f"{kind}: {path.stat().st_size / 1e6:.2f} MB")
                if score:
                    remarks[-1] += f", {str(each.evaluate(score)).splitlines()[-1]}"
            ours, *others = _time(model, int8_model, data, batch, folder)
            print(Result(f"{device}, {name}, batch {batch}", ours, others, remarks), flush=True)


def _load(name: str, device: str, folder: Path) -> dusknet.Model:
    if is_model_file(name):
        return dusknet.load(name, device=device)
    with open_template(name) as cfg:
        make_random_network(cfg).save_weights(weights := folder / "net.weights")
        return dusknet.load(cfg, weights, device=device)


def _count_int8_layers(model: dusknet.Model) -> str:
    convs = model.engine.net.convolutions.values()
    return (
        f"{sum(bool(x.options.quantization) for x in convs)} of {len(convs)} convolutions in int8"
    )


def _time(
    model: dusknet.Model, int8_model: dusknet.Model, data: str, batch: int, folder: Path
) -> list[Measurement]:
    """Time one batch. An error here is the root mean square difference from the float model."""
    images = map(read_image, islice(cycle(find_images(data)), batch))
    x = torch.cat([prepare_input(each, model.engine.net) for each in images]).to(
        model.engine.device
    )
    works: dict[str, peers.Work] = {
        "dusknet int8": partial(int8_model, x),
        "dusknet float": partial(model, x),
    }
    if x.is_cpu:
        (path,) = int8_model.export(folder / "int8.onnx", raw=True)
        works |= {f"{name} int8": load(path.read_bytes(), x) for name, load in _PEERS.items()}
    outputs = [torch.cat([torch.as_tensor(y).flatten() for y in work()]) for work in works.values()]
    errors = [float((y - outputs[1]).norm() / outputs[1].norm()) for y in outputs]
    if not all(error <= _MAX_SPREAD * errors[0] for error in errors):
        raise SystemExit(f"the outputs disagree: {dict(zip(works, errors, strict=True))}")
    seconds = peers.time_in_turns(time_on_host, [*works.values()], x.device)
    return [
        Measurement(name, time, error=error)
        for name, time, error in zip(works, seconds, errors, strict=True)
    ]
