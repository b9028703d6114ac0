"""Time `model(x)` beside the float twin: in torch.compile on a GPU, in three runtimes on a CPU."""

from argparse import ArgumentParser
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

import dusknet
from benchmarks import peers
from benchmarks.rounds import in_turns
from dusknet import Network
from dusknet.layers.base import INPUT, Layer
from dusknet.layers.convolutional import Convolutional
from dusknet.timing import median_seconds


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("cfgs", type=Path, nargs="+")
    parser.add_argument("--batches", type=int, nargs="+", default=[1])
    parser.add_argument("--device")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")


def measure(cfgs: list[Path], batches: list[int], device: str | None, alone: bool) -> None:
    """From the call until the device has finished, with the input on the device."""
    for cfg, batch in product(cfgs, batches):
        net = _calibrated(Network.from_cfg(cfg))
        with TemporaryDirectory() as folder:
            net.save_weights(weights := Path(folder, "weights"))
            model = dusknet.load(cfg, weights, device=device)
        x = torch.rand(batch, *net.shapes[INPUT], device=model.device)
        on_cpu = peers.onnx_runtime, peers.openvino, peers.opencv
        chosen = () if alone else (peers.compiled_pytorch,) if x.is_cuda else on_cpu
        rivals = {peer.__name__: peer(peers.FloatTwin(net), x) for peer in chosen}
        ours, *theirs = in_turns(median_seconds, [partial(model, x), *rivals.values()], x.device)
        print(f"{cfg.stem}, batch {batch}: {1000 * ours:.3f} ms")
        for (name, rival), seconds in zip(rivals.items(), theirs, strict=True):
            agreement = _agreement(net, model(x), rival())
            print(
                f"  {name}: {1000 * seconds:.3f} ms, {seconds / ours:.2f}x{agreement}", flush=True
            )


@torch.no_grad()
def _calibrated(net: Network) -> Network:
    """Batch norm gets the statistics of a random image, so that no layer's values fade away."""

    def visit(_: int, layer: Layer, inputs: list[Tensor]) -> Tensor:
        if isinstance(layer, Convolutional) and layer.norm is not None:
            sums = layer.linear(inputs[0], layer.effective_weight(), None)
            layer.norm.mean.copy_(sums.mean((0, 2, 3)))
            layer.norm.variance.fill_(float(sums.var()))
        return layer(*inputs)

    net.eval().walk(torch.rand(1, *net.shapes[INPUT]), net.output_layers, visit)
    return net


def _agreement(net: Network, ours: list[Tensor], theirs: list[Tensor]) -> str:
    if any(isinstance(each, Convolutional) and each.options.xnor for each in net.layers):
        return ""  # the twin is another function
    differences = []
    for index, got, raw in zip(net.output_layers, ours, theirs, strict=True):
        want = torch.as_tensor(raw).float().cpu()
        if index in net.heads:
            want = net.layers[index](want)
        differences.append(float((got.cpu() - want).abs().max() / want.abs().max()))
    return f", outputs within {max(differences):.0e}"
