"""Score binary detectors on the packed kernels, and by the forward pass of a training step."""

from argparse import ArgumentParser
from pathlib import Path
from typing import cast

import torch

import dusknet
from dusknet.api.evaluate import DetectorReport
from dusknet.inference.detector import DetectOptions, Detector, make_decoder
from dusknet.inference.plan import Plan


class AsInTraining(Detector):
    """Runs the network on training's own kernels, with batch norm's running statistics."""

    def forward(self, plan: Plan, options: DetectOptions) -> list[torch.Tensor]:
        net, x = self._net, plan.input.clone(memory_format=torch.channels_last)
        with torch.no_grad():
            _, outputs = net.compute_loss_and_outputs(x, None, None, net.output_layers)
        return make_decoder(net, x.device, False)(outputs)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", help="the data set to score on")
    parser.add_argument("models", type=Path, nargs="+", help="the model files")


def measure(data: str, models: list[Path]) -> None:
    for path in models:
        model = dusknet.load(path)
        packed = _score(model, data)
        model.detector = AsInTraining(model.engine)
        print(f"{path}: AP {packed:.2f} packed, and {_score(model, data):.2f} as in training")


def _score(model: dusknet.Model, data: str) -> float:
    return 100 * cast(DetectorReport, model.evaluate(data)).ap
