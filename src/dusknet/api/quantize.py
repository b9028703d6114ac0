"""Feeding a user's images to the int8 conversion, as inference would prepare them."""

import random
from contextlib import closing

import torch
from torch import Tensor

from dusknet.data.resize import Resize, check_takes_images, get_size, to_input
from dusknet.errors import StrPath
from dusknet.formats.images import Pixels
from dusknet.formats.model_file import ModelFile
from dusknet.model.network import Network
from dusknet.project.quantize.convert import convert_to_int8
from dusknet.project.quantize.images import find_images, read_usable_images


def quantize(net: Network, contents: ModelFile, data: StrPath) -> ModelFile:
    check_takes_images(net)
    images = find_images(data, contents.held_out)
    random.Random(0).shuffle(images)  # A set's first files are often all of one scene or class.
    with (
        closing(read_usable_images(images, data)) as usable,
        torch.inference_mode(False),  # The estimate of the errors needs gradients, and fp32.
        torch.autocast("cpu", enabled=False),
    ):
        return convert_to_int8(net, contents, (prepare_input(each, net) for each in usable))


def prepare_input(image: Pixels, net: Network) -> Tensor:
    """Resize an image as `detect` or `classify` does by default."""
    settings = net.settings
    x = to_input(image, settings.channels, torch.device("cpu"))
    sizes = get_size(x), (settings.width, settings.height)
    letter_box = net.dialect.letter_box or (settings.letter_box and bool(net.heads))
    resize = (
        Resize.from_sizes(*sizes, letter_box) if letter_box or net.heads else Resize.cover(*sizes)
    )
    return resize.apply(x)
