"""Networks that make images: `lsd test`, `lsd gan`, `lsd inter` and `super test`."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from dusknet.cli.project import ModelFlags, open_engine, open_network
from dusknet.cli.prompting import Pictures, given_images, reporting_time
from dusknet.compiler.engine import Engine
from dusknet.data.fitting import as_input, check_takes_images
from dusknet.drawing.sheets import tiled
from dusknet.drawing.tensors import as_picture
from dusknet.formats.images import write_image
from dusknet.layers.base import INPUT
from dusknet.tasks.adversarial.generating import round_trip, unit_noise
from dusknet.tasks.classifier.views import centre
from dusknet.training.adversarial import image_layer

_OUT = "out"
_STOPS, _STEPS_BETWEEN_STOPS = 21, 15


def test(
    cfg: str,
    weights: str | None = None,
    image: str | None = None,
    *,
    out: str = _OUT,
    **model: Unpack[ModelFlags],
) -> None:
    engine = _generator(cfg, weights, model)
    check_takes_images(engine.net)
    s = engine.net.settings
    _transform(engine, lambda x: centre(x, (s.width, s.height))[0], image, out)


def gan(
    cfg: str,
    weights: str | None = None,
    *,
    count: int = 1,
    out: str = _OUT,
    seed: int | None = None,
    **model: Unpack[ModelFlags],
) -> None:
    engine = _generator(cfg, weights, model)
    pictures = [*map(as_picture, engine(_noise(engine, count, seed))[0])]
    write_image(f"{out}.jpg", tiled(pictures, round(count**0.5)) if count > 1 else pictures[0])
    print(f"Wrote {out}.jpg")


def inter(
    cfg: str,
    weights: str | None = None,
    *,
    out: str = _OUT,
    seed: int | None = None,
    **model: Unpack[ModelFlags],
) -> None:
    engine = _generator(cfg, weights, model)
    legs = round_trip(_noise(engine, _STOPS, seed), _STEPS_BETWEEN_STOPS)
    for number, image in enumerate(chain.from_iterable(engine(leg)[0] for leg in legs), 1):
        write_image(f"{out}{number:05}.jpg", as_picture(image))
    print(f"Wrote {out}00001.jpg to {out}{number:05}.jpg")


def enlarge(
    cfg: str,
    weights: str | None = None,
    image: str | None = None,
    *,
    out: str = _OUT,
    **model: Unpack[ModelFlags],
) -> None:
    net = open_network(cfg, weights, model.get("dialect"))
    check_takes_images(net)
    if (last := net.shapes[len(net.layers) - 1]).channels not in (1, 3):
        raise net.layers[-1].section.error(f"the last layer makes {last}, which is no image")
    _transform(open_engine(net, model).for_still_images(), lambda x: x, image, out)


def _transform(
    engine: Engine, prepare: Callable[[Tensor], Tensor], source: str | None, out: str
) -> None:
    """Run each of the command's images through the network, and save what comes out."""
    pictures = Pictures(out, source, named_by_user=out != _OUT)
    for name, path, pixels in given_images(source, pictures):
        with reporting_time(name):
            x = prepare(as_input(pixels, engine.net.settings.channels, engine.device))
            picture = as_picture(engine(x)[0][0])
        pictures.save(picture, path)
        if source is None:  # The next path on standard input will replace that picture.
            pictures.save_in_folder(picture, Path(path.name))


def _generator(cfg: str, weights: str | None, model: ModelFlags) -> Engine:
    net = open_network(cfg, weights, model.get("dialect"))
    return open_engine(net, model, [image_layer(net)]).for_still_images()


def _noise(engine: Engine, count: int, seed: int | None) -> Tensor:
    if seed is not None:
        torch.manual_seed(seed)
    return unit_noise(count, engine.net.shapes[INPUT], torch.device("cpu"))
