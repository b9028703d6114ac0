"""Time the cfgs' 3x3 XNOR layers on packed bits, against PyTorch's bare float convolution."""

from argparse import ArgumentParser
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.peers import Work, keep_alive, time_in_turns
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
    target = Target.from_options(device)
    torch.backends.cudnn.benchmark = True
    print("channels   input  filters  stride  packed us   float us   ratio    TOP/s")
    for problem in sorted({problem for cfg in cfgs for problem in _list_problems(cfg)}):
        *candidates, operations = _make_candidates(problem, batch, target)
        packed, floats = time_in_turns(time_on_device, candidates, target.device)
        channels, height, width, filters, stride = problem
        print(
            f"{channels:8} {f'{width}x{height}':>7} {filters:8} {stride:7} {1e6 * packed:10.1f} "
            f"{1e6 * floats:10.1f} {floats / packed:7.1f} {operations / packed / 1e12:8.1f}",
            flush=True,
        )


def _list_problems(cfg: Path) -> list[Problem]:
    net = Network.from_cfg(cfg)
    return [
        Problem(*net.shapes[layer.sources[0]], o.filters, o.stride)
        for layer in net.layers
        if isinstance(layer, Convolutional) and (o := layer.options).xnor and o.size == 3
    ]


def _make_candidates(problem: Problem, batch: int, target: Target) -> tuple[Work, Work, int]:
    """Return the packed layer, the float layer, and the number of operations in each."""
    channels, height, width, filters, stride = problem
    randn = partial(torch.randn, device=target.device, dtype=target.dtype)
    x, weight = randn(batch, height, width, channels), randn(filters, 3, 3, channels)
    scale, bias = np.random.default_rng(0).random((2, filters), np.float32)
    conv = ConvSpec((weight > 0).numpy(force=True), scale, bias, (stride, stride), 1, slope=0.1)
    x, weight = x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2)

    allocate_bits = partial(allocate_buffer, dtype=torch.int32, device=target.device, halo=1)
    bits = allocate_bits((batch, count_words(channels), height, width)).copy_(pack_bits(x))
    output = allocate_bits((batch, count_words(filters), *conv.infer_output_size(height, width)))
    launch = get_backend(target.device, target.dtype).conv(conv, bits, None, None, output)
    return (
        keep_alive(launch.run, bits, output),
        partial(F.conv2d, x, weight, None, stride, 1),
        2 * weight.numel() * output[:, 0].numel(),
    )
