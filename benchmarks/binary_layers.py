"""Time the cfgs' 3x3 xnor layers, bits in and out, beside PyTorch's bare float convolution."""

from argparse import ArgumentParser
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.peers import Work, keeping
from benchmarks.rounds import in_turns
from dusknet import Network
from dusknet.devices import time_on_device
from dusknet.graph.compile import Target
from dusknet.kernels.backend import get_backend
from dusknet.kernels.buffers import allocate_buffer, count_words
from dusknet.kernels.specs import ConvSpec
from dusknet.model.layers.convolutional import Convolutional
from dusknet.ops.binary import pack_bits


class Problem(NamedTuple):
    channels: int
    height: int
    width: int
    filters: int
    stride: int


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("cfgs", type=Path, nargs="+")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--device")


def measure(cfgs: list[Path], batch: int, device: str | None) -> None:
    target = Target.chosen(device)
    torch.backends.cudnn.benchmark = True
    print("channels   input  filters  stride  packed us   float us   ratio    TOP/s")
    for problem in sorted({problem for cfg in cfgs for problem in _problems(cfg)}):
        *rivals, operations = _rivals(problem, batch, target)
        ours, theirs = in_turns(time_on_device, rivals, target.device)
        channels, height, width, filters, stride = problem
        print(
            f"{channels:8} {f'{width}x{height}':>7} {filters:8} {stride:7} {1e6 * ours:10.1f} "
            f"{1e6 * theirs:10.1f} {theirs / ours:7.1f} {operations / ours / 1e12:8.1f}",
            flush=True,
        )


def _problems(cfg: Path) -> list[Problem]:
    net = Network.from_cfg(cfg)
    return [
        Problem(*net.shapes[layer.sources[0]], o.filters, o.stride)
        for layer in net.layers
        if isinstance(layer, Convolutional) and (o := layer.options).xnor and o.size == 3
    ]


def _rivals(problem: Problem, batch: int, target: Target) -> tuple[Work, Work, int]:
    """The packed layer, the float one, and the operations in either."""
    channels, height, width, count, stride = problem
    on_device = partial(torch.randn, device=target.device, dtype=target.dtype)
    x, weight = on_device(batch, height, width, channels), on_device(count, 3, 3, channels)
    gain, bias = np.random.default_rng(0).random((2, count), np.float32)
    filters = ConvSpec((weight > 0).numpy(force=True), gain, bias, (stride, stride), 1, slope=0.1)
    x, weight = x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2)

    new_signs = partial(allocate_buffer, dtype=torch.int32, device=target.device, margin=1)
    signs = new_signs((batch, count_words(channels), height, width)).copy_(pack_bits(x))
    output = new_signs((batch, count_words(count), *filters.output_size(height, width)))
    launch = get_backend(target.device, target.dtype).convolve(filters, signs, None, None, output)
    return (
        keeping(launch.run, signs, output),
        partial(F.conv2d, x, weight, None, stride, 1),
        2 * weight.numel() * output[:, 0].numel(),
    )
