"""`nightmare`."""

import random
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from dusknet.cli.project import open_network, parse_layer_number
from dusknet.cli.prompting import read_given_images
from dusknet.data.fitting import check_takes_images, to_input
from dusknet.devices import choose_device, compute_on
from dusknet.drawing.tensors import to_picture
from dusknet.formats.files import make_folder
from dusknet.formats.images import write_image
from dusknet.tasks.dreaming import NightmareOptions, amplify_features, reconstruct_image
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
    dream = NightmareOptions(layer=parse_layer_number(layer, net), **recipe)
    _, path, pixels = next(read_given_images(image))
    make_folder(Path(prefix))
    random.seed(seed)
    torch.manual_seed(seed)
    x = to_input(pixels, net.settings.channels, where)
    results = (reconstruct_image if reconstruct else amplify_features)(net, x, dream)
    with compute_on(where):
        for number, result in enumerate(islice(results, rounds)):
            stem = f"{path.name.partition('.')[0]}_{base_name(net)}_{dream.layer}_{number:06}"
            write_image(Path(prefix, f"{stem}.jpg"), to_picture(result[0]))
            print(number, Path(prefix, stem), flush=True)
