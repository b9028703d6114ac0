"""Time `model(x)` beside the float twin: in torch.compile on a GPU, in ONNX Runtime on a CPU."""

from argparse import ArgumentParser
from functools import partial
from itertools import product
from pathlib import Path

import torch

import dusknet
from benchmarks.peers import FloatTwin, Work, compiled_pytorch, onnx_runtime
from benchmarks.rounds import in_turns
from dusknet.layers.base import INPUT
from dusknet.timing import median_seconds


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("cfgs", type=Path, nargs="+")
    parser.add_argument("--batches", type=int, nargs="+", default=[1])
    parser.add_argument("--device")
    parser.add_argument("--alone", action="store_true", help="leave out the peer")


def measure(cfgs: list[Path], batches: list[int], device: str | None, alone: bool) -> None:
    """From the call until the device has finished, with the input on the device."""
    for cfg, batch in product(cfgs, batches):
        model, net = dusknet.load(cfg, device=device), dusknet.Network.from_cfg(cfg)
        x = torch.rand(batch, *net.shapes[INPUT], device=model.device)
        peer = compiled_pytorch if x.is_cuda else onnx_runtime
        rivals: list[Work] = [partial(model, x), *([] if alone else [peer(FloatTwin(net), x)])]
        ours, *theirs = in_turns(median_seconds, rivals, model.device)
        beside = (f", {peer.__name__} {1000 * t:.3f} ms: {t / ours:.2f}x" for t in theirs)
        print(f"{cfg.stem}, batch {batch}: {1000 * ours:.3f} ms", *beside, sep="", flush=True)
