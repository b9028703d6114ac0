"""Building a network from its cfg and weights, or from a model file."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.cfg import CfgText, parse_cfg, read_cfg_text
from dusknet.formats.model_file import ModelFile, is_model_file, read_model_file, read_weights_bytes
from dusknet.formats.weights import serialize_weights
from dusknet.formats.zoo import resolve_model
from dusknet.log import silence_log
from dusknet.model.dialect import choose_dialect
from dusknet.model.layers.class_tree import ClassTree
from dusknet.model.network import Network


def load_network(
    cfg: StrPath, weights: StrPath | None = None, dialect: str | None = None
) -> Network:
    """Build the network that a cfg describes, and load its weights if there are any.

    Loading a weights file leaves PyTorch's random number generator untouched.
    """
    with nullcontext() if weights is None else _SkipRandomWeights():
        net = Network.from_cfg(cfg, dialect)
    if weights is not None:
        net.load_weights(weights)
    return net


def load_with_contents(
    path: StrPath,
    weights: StrPath | None = None,
    dialect: str | None = None,
    device: torch.device | None = None,
) -> tuple[Network, ModelFile]:
    """Load a model file, a published model, or a cfg and its weights.

    Return the network and the files' contents. The contents are kept as they were read, so that
    saving them again loses nothing. A file's weights go straight to `device`, with no copy in host
    memory, but the caller must still move the rest of the network there.
    """
    path = resolve_model(path)
    if not is_model_file(path):
        return _load_darknet_files(path, weights, dialect, device)
    if weights is not None:
        raise DusknetError(f"is a model file with its own weights, so leave out {weights}", path)
    contents = read_model_file(path)
    return load_contents(contents, path, dialect, device), contents


def load_contents(
    contents: ModelFile,
    path: StrPath,
    dialect: str | None = None,
    device: torch.device | None = None,
) -> Network:
    """Build the network of a model file that has been read already. Messages name `path`."""
    sections = parse_cfg(contents.cfg, path, contents.trees)
    with _SkipRandomWeights():
        net = Network(sections, choose_dialect(dialect or contents.dialect, sections))
    _load_onto(device, net, contents.weights, path)
    return net


def resize_network(
    net: Network, contents: ModelFile, size: int | tuple[int, int]
) -> tuple[Network, ModelFile]:
    """Return the network and its contents with another input (width, height) in the cfg."""
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, Integral) and int(side) > 0 for side in sides):
        raise DusknetError(f"size is a width and a height in pixels, not {size}")
    path, text = net.net_section.path, CfgText(contents.cfg)
    text.set(net.net_section, width=sides[0], height=sides[1])
    contents = replace(contents, cfg=str(text))
    resized = _build_edited(net, contents.cfg)
    if [x.shape for x in resized.parameters()] != [x.shape for x in net.parameters()]:
        raise DusknetError("has weights that depend on its input size, so it takes no other", path)
    with silence_log():
        resized.load_weights_from_bytes(contents.weights, path)
    return resized, contents


def copy_network(net: Network, cfg: str) -> Network:
    """Build an edited cfg on the CPU with the weights of `net`, in evaluation mode and frozen."""
    copy = _build_edited(net, cfg)
    copy.load_state_dict(net.state_dict())
    copy.seen = net.seen
    return copy.eval().requires_grad_(False)


def _build_edited(net: Network, cfg: str) -> Network:
    with _SkipRandomWeights(), silence_log():  # The cfg's warnings have been given already.
        return Network(parse_cfg(cfg, net.net_section.path, net.net_section.trees), net.dialect)


def _load_darknet_files(
    cfg: StrPath, weights: StrPath | None, dialect: str | None, device: torch.device | None
) -> tuple[Network, ModelFile]:
    text = read_cfg_text(cfg, keep_bom=True)
    sections = parse_cfg(text, cfg)
    with nullcontext() if weights is None else _SkipRandomWeights():
        net = Network(sections, choose_dialect(dialect, sections))
    if weights is None:
        data = b"".join(serialize_weights(net.take_snapshot()))
    else:
        _load_onto(device, net, data := read_weights_bytes(weights), weights)
    trees = {each.filename: each.text for each in net.modules() if isinstance(each, ClassTree)}
    return net, ModelFile(cfg=text, weights=data, names=[], trees=trees, dialect=net.dialect.name)


def _load_onto(device: torch.device | None, net: Network, weights: bytes, path: StrPath) -> None:
    """Load all the weights, channels-last as the inference kernels take them, in one pass."""
    for parameter in net.parameters():
        layout = torch.channels_last if parameter.dim() == 4 else torch.contiguous_format
        parameter.data = torch.empty_like(parameter, device=device, memory_format=layout)
    net.load_weights_from_bytes(weights, path)


class _SkipRandomWeights(TorchFunctionMode):
    """Makes new layers leave their weights uninitialised, for a weights file to fill.

    Saving and restoring the random generator's state would be slower, and would not work: if
    another thread drew numbers in between, it would draw the same ones again afterwards.
    """

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is torch.Tensor.uniform_:
            return arguments[0]
        return function(*arguments, **keywords or {})
