"""Networks that make images: `lsd test`, `lsd gan`, `lsd inter` and `super test`."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from dusknet.cli.project import ModelFlags, open_engine, open_network
from dusknet.cli.prompting import Pictures, read_given_images, report_time
from dusknet.compiler.engine import Engine
from dusknet.data.fitting import check_takes_images, to_input
from dusknet.drawing.sheets import tile_pictures
from dusknet.drawing.tensors import to_picture
from dusknet.formats.images import write_image
from dusknet.layers.base import INPUT
from dusknet.tasks.adversarial.generating import interpolate_noise, sample_noise
from dusknet.tasks.classifier.views import crop_centre
from dusknet.training.adversarial import find_image_layer

_OUT = "out"
_STOPS, _STEPS_BETWEEN_STOPS = 21, 15


def apply_generator(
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
    _transform(engine, lambda x: crop_centre(x, (s.width, s.height))[0], image, out)


def sample_generator(
    cfg: str,
    weights: str | None = None,
    *,
    count: int = 1,
    out: str = _OUT,
    seed: int | None = None,
    **model: Unpack[ModelFlags],
) -> None:
    engine = _generator(cfg, weights, model)
    pictures = [*map(to_picture, engine(_noise(engine, count, seed))[0])]
    write_image(
        f"{out}.jpg", tile_pictures(pictures, round(count**0.5)) if count > 1 else pictures[0]
    )
    print(f"Wrote {out}.jpg")


def interpolate(
    cfg: str,
    weights: str | None = None,
    *,
    out: str = _OUT,
    seed: int | None = None,
    **model: Unpack[ModelFlags],
) -> None:
    engine = _generator(cfg, weights, model)
    legs = interpolate_noise(_noise(engine, _STOPS, seed), _STEPS_BETWEEN_STOPS)
    for number, image in enumerate(chain.from_iterable(engine(leg)[0] for leg in legs), 1):
        write_image(f"{out}{number:05}.jpg", to_picture(image))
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
    for name, path, pixels in read_given_images(source, pictures):
        with report_time(name):
            x = prepare(to_input(pixels, engine.net.settings.channels, engine.device))
            picture = to_picture(engine(x)[0][0])
        pictures.save(picture, path)
        if source is None:  # The next path on standard input will replace that picture.
            pictures.save_in_folder(picture, Path(path.name))


def _generator(cfg: str, weights: str | None, model: ModelFlags) -> Engine:
    net = open_network(cfg, weights, model.get("dialect"))
    return open_engine(net, model, [find_image_layer(net)]).for_still_images()


def _noise(engine: Engine, count: int, seed: int | None) -> Tensor:
    if seed is not None:
        torch.manual_seed(seed)
    return sample_noise(count, engine.net.shapes[INPUT], torch.device("cpu"))
