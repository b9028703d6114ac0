"""`nightmare`."""

import random
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from dusknet.cli.project import layer_number, open_network
from dusknet.cli.prompting import given_images
from dusknet.data.fitting import as_input, check_takes_images
from dusknet.devices import choose_device, computing_on
from dusknet.drawing.tensors import as_picture
from dusknet.formats.files import make_folder
from dusknet.formats.images import write_image
from dusknet.tasks.dreaming import Dream, exciting, matching
from dusknet.training.checkpoints import base_name


def nightmare(
    cfg: str,
    weights: str,
    image: str,
    layer: str,
    *,
    rounds: int = 1,
    reconstruct: bool = False,
    prefix: str = ".",
    seed: int = 0,
    device: str | None = None,
    dialect: str | None = None,
    **recipe: Any,
) -> None:
    net, where = open_network(cfg, weights, dialect), choose_device(device)
    check_takes_images(net)
    net.eval().requires_grad_(False).to(where).set_time_steps(1)
    dream = Dream(layer=layer_number(layer, net), **recipe)
    _, path, pixels = next(given_images(image))
    make_folder(Path(prefix))
    random.seed(seed)
    torch.manual_seed(seed)
    x = as_input(pixels, net.settings.channels, where)
    results = (matching if reconstruct else exciting)(net, x, dream)
    with computing_on(where):
        for number, result in enumerate(islice(results, rounds)):
            stem = f"{path.name.partition('.')[0]}_{base_name(net)}_{dream.layer}_{number:06}"
            write_image(Path(prefix, f"{stem}.jpg"), as_picture(result[0]))
            print(number, Path(prefix, stem), flush=True)
