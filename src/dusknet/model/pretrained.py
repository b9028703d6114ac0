"""Loading the pretrained backbone that a cfg names with `pretrained=`."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dusknet.errors import DusknetError
from dusknet.formats.cfg import Section
from dusknet.model.layers.base import Layer, WeightsLayout
from dusknet.model.layers.batchnorm import BatchNorm
from dusknet.model.layers.convolutional import Convolutional
from dusknet.model.settings import Settings
from dusknet.ops.batch_norm import EPSILON

_HUB_FILE = "model.safetensors"
_PINNED_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+@[0-9a-f]{40}")
_NORM_TENSORS = "bias", "weight", "running_mean", "running_var"

Checkpoint = dict[str, Tensor]


@torch.no_grad()
def load_pretrained(
    layers: Sequence[Layer], settings: Settings, net_section: Section, first: int = 0
) -> None:
    """From layer `first` on, fill each layer that has `pretrained=` from [net]'s checkpoint."""
    if not any(layer.common.pretrained for layer in layers):
        cause = "pretrained= names a checkpoint, but no layer has a pretrained= of its own"
        raise net_section.make_error(cause, "pretrained")
    wanted = {i: layer for i, layer in enumerate(layers) if i >= first and layer.common.pretrained}
    if not wanted:
        return
    local = find_local_checkpoint(settings, net_section)
    checkpoint = read_checkpoint(local or _download_pinned(settings.pretrained or "", net_section))
    for index, layer in wanted.items():
        try:
            tensors = _take_tensors(layer, checkpoint)
        except KeyError as error:
            cause = f"{settings.pretrained} has no tensor called {error.args[0]}"
            raise layer.section.make_error(cause, "pretrained") from None
        if index == 0:
            _fold_normalization(tensors, settings, net_section)
        targets = layer.list_stored(WeightsLayout())
        for target, tensor in zip(targets, tensors.values(), strict=True):
            if tensor.shape != target.shape:
                cause = (
                    f"this layer needs a tensor of shape {tuple(target.shape)}, but the pretrained "
                    f"one has the shape {tuple(tensor.shape)}"
                )
                raise layer.section.make_error(cause, "pretrained")
            target.copy_(tensor)


def download_checkpoint(repository: str, revision: str = "main") -> Path:
    """Return the checkpoint's path in Hugging Face's cache. A cached commit needs no network."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, _HUB_FILE, revision=revision))
    # The errors come from several libraries, which differ between huggingface_hub's releases.
    except Exception as error:
        url = f"https://huggingface.co/{repository}/resolve/{revision}/{_HUB_FILE}"
        raise DusknetError(f"cannot download {url} ({type(error).__name__})") from error


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        return {name: tensor.float() for name, tensor in load_file(path).items()}
    except (SafetensorError, OSError) as error:
        raise DusknetError(f"cannot be read as a safetensors file: {error}", path) from None


def find_local_checkpoint(settings: Settings, net_section: Section) -> Path | None:
    """Return the file that `pretrained=` names. Return None if it is unset or on Hugging Face."""
    source = settings.pretrained
    if not source or _PINNED_REPOSITORY.fullmatch(source):
        return None
    if not (path := net_section.find_file(source)).is_file():
        cause = (
            f"pretrained={source} is neither a file nor a Hugging Face repository, written as "
            "OWNER/NAME@COMMIT with all 40 digits of the commit"
        )
        raise net_section.make_error(cause, "pretrained")
    return path


def _download_pinned(source: str, section: Section) -> Path:
    """Download the checkpoint, unless the user has supplied it as NAME.safetensors."""
    repository, commit = source.split("@")
    name = f"{repository.partition('/')[2]}.safetensors"
    if (supplied := section.find_file(name)).is_file():
        return supplied
    try:
        return download_checkpoint(repository, commit)
    except DusknetError as error:
        cause = (
            f"{error}, and there is no cached copy. Download it on another machine, and save it "
            f"in the working directory as {name}. The preset `tiny` needs no download"
        )
        raise section.make_error(cause, "pretrained") from error


def _take_tensors(layer: Layer, checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint's tensors for a layer, in the order of `Layer.list_stored`."""
    is_plain = isinstance(layer, Convolutional) and not (
        layer.options.flipped or layer.options.share_index is not None
    )
    match layer.common.pretrained:
        case [norm] if isinstance(layer, BatchNorm):
            return _take_norm(checkpoint, norm, layer.common.pretrained_eps)
        case [conv] if is_plain and layer.norm is None:
            weight = checkpoint[f"{conv}.weight"]
            bias = checkpoint.get(f"{conv}.bias", torch.zeros(len(weight)))
            return {"bias": bias, "filters": weight}
        case [conv, norm] if is_plain and layer.norm is not None:
            tensors = _take_norm(checkpoint, norm, layer.common.pretrained_eps)
            # Darknet adds no bias before batch norm, so the bias moves into the mean.
            tensors["running_mean"] = tensors["running_mean"] - checkpoint.get(f"{conv}.bias", 0)
            return tensors | {"filters": checkpoint[f"{conv}.weight"]}
    cause = (
        "pretrained= takes one name in [batchnorm] or in a plain [convolutional], and two names "
        "in a [convolutional] with batch_normalize=1"
    )
    raise layer.section.make_error(cause, "pretrained")


def _take_norm(checkpoint: Checkpoint, module: str, eps: float) -> Checkpoint:
    tensors = {name: checkpoint[f"{module}.{name}"] for name in _NORM_TENSORS}
    # Darknet's epsilon is fixed, so the variance makes up the difference.
    return tensors | {"running_var": tensors["running_var"] + (eps - EPSILON)}


def _fold_normalization(tensors: Checkpoint, settings: Settings, section: Section) -> None:
    """Change the first layer's tensors so that it takes pixels, instead of (pixels - mean) / std.

    The result is exact except at the border, where the padding now stands for black and not for
    the mean colour.
    """
    filters = tensors.get("filters")
    if filters is None or filters.dim() != 4:
        raise section.make_error("the first pretrained layer must be a convolution", "pretrained")
    mean, std = settings.pretrained_mean, settings.pretrained_std
    for key, values in ("pretrained_mean", mean), ("pretrained_std", std):
        if len(values) not in (0, 1, filters.shape[1]):
            raise section.make_error(f"{key} needs one number or {filters.shape[1]}", key)
    filters = filters / torch.tensor(std or [1.0]).view(-1, 1, 1)
    offset = (filters * torch.tensor(mean or [0.0]).view(-1, 1, 1)).sum((1, 2, 3))
    if "running_mean" in tensors:
        tensors["running_mean"] = tensors["running_mean"] + offset
    else:
        tensors["bias"] = tensors["bias"] - offset
    # A gray image is a colour image whose channels are equal.
    tensors["filters"] = filters.sum(1, keepdim=True) if settings.channels == 1 else filters
