"""Train the shipped generators, and measure how far their colours are from the real images'."""

from argparse import ArgumentParser
from contextlib import chdir
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

import dusknet
from dusknet.cli.cfg import copy_cfg
from dusknet.data.datasets import ClassifiedImages
from dusknet.data.loader import LoaderConfig, load_classification_batches
from dusknet.formats.lists import list_images
from dusknet.model.layers.base import INPUT
from dusknet.model.settings import Settings
from dusknet.tasks import adversarial
from dusknet.tasks.adversarial import AdversarialOptions, NetworkFiles, StyleOptions, sample_noise
from dusknet.training.callbacks.base import Callback
from dusknet.training.history import IterationStats

_SAMPLES, _CPU = 256, torch.device("cpu")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("photos", type=Path, help="to colour and to restyle")
    parser.add_argument("style", type=Path)
    parser.add_argument("small", type=Path, help="32 x 32 images for the GAN")
    parser.add_argument("out", type=Path, help="a new folder, for the weights and sample sheets")
    parser.add_argument("--iterations", type=int, help="in place of the cfgs' own")


class _Losses(Callback):
    def __init__(self) -> None:
        self.averages: list[float] = []

    def on_iteration(self, stats: IterationStats) -> None:
        self.averages.append(stats.average_loss)


def measure(photos: Path, style: Path, small: Path, out: Path, iterations: int | None) -> None:
    photos, style, small = photos.resolve(), style.resolve(), small.resolve()
    out.mkdir()
    names = "colorizer", "stylizer", "gan", "critic", "gan-critic", "features"
    colorizer, stylizer, gan, critic, gan_critic, features = (
        NetworkFiles(f"{n}.cfg", None) for n in names
    )
    on_photos = AdversarialOptions(file=str(photos), iterations=iterations, seed=0)
    on_small = AdversarialOptions(file=str(small), iterations=iterations, seed=0)
    styled = StyleOptions(file=str(photos), style=str(style), iterations=iterations, seed=0)
    crops = _load_crops(photos, 64, 160)
    runs = {
        colorizer: (adversarial.train_image_to_image, (colorizer, critic, on_photos), crops),
        stylizer: (
            adversarial.train_style,
            (features, stylizer, critic, styled),
            _load_crops(style, 64, 160),
        ),
        gan: (
            adversarial.train_from_noise,
            (gan, gan_critic, on_small),
            _load_crops(small, 32, 32),
        ),
    }
    with chdir(out):
        copy_cfg(*names)
        for (cfg, _), (train, arguments, real) in runs.items():
            losses, start = _Losses(), perf_counter()
            weights = train(*arguments, losses)  # type: ignore[operator]
            seconds, (first, *_, last) = perf_counter() - start, losses.averages
            before, after = (
                _colour_distance(_generate(cfg, w, crops), real) for w in (None, weights)
            )
            print(
                f"{cfg}: {len(losses.averages)} iterations in {seconds:.1f} s, loss {first:.4g} to "
                f"{last:.4g}, colour distance {before:.3f} to {after:.3f}",
                flush=True,
            )


def _load_crops(source: Path, side: int, most: int) -> Tensor:
    paths = list_images(source)
    settings = Settings(width=side, height=side, channels=3, batch=_SAMPLES, max_crop=most)
    data = ClassifiedImages(paths, np.zeros(len(paths), int))
    config = LoaderConfig(range(1), _CPU, torch.float32, 1)
    ((images, _),) = load_classification_batches(data, settings, 1, config)
    return images


def _generate(cfg: str, weights: Path | None, photos: Tensor) -> Tensor:
    shape = dusknet.Network.from_cfg(cfg).shapes[INPUT]
    inputs = {1: adversarial.to_grey(photos), 3: photos}.get(shape.channels)
    model = dusknet.load(cfg, weights)
    return model(sample_noise(_SAMPLES, shape, _CPU) if inputs is None else inputs)[0]


def _colour_distance(a: Tensor, b: Tensor) -> float:
    """The Fréchet distance between normal distributions fitted to the pixels' colours."""
    x, y = (images.cpu().double().transpose(0, 1).flatten(1) for images in (a, b))
    shared = torch.linalg.eigvals(x.cov() @ y.cov()).real.clamp(min=0).sqrt().sum()
    squared = (x.mean(1) - y.mean(1)).square().sum() + (x.cov() + y.cov()).trace() - 2 * shared
    return float(squared.clamp(min=0).sqrt())
