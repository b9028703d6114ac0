"""From the heads' outputs to every box, and its score for each class."""

from collections.abc import Callable

import torch
from torch import Tensor

from dusknet.compiler.trace import fold_constants
from dusknet.kernels.inference import YoloKernel
from dusknet.layers.base import INPUT
from dusknet.layers.yolo import Yolo
from dusknet.network import Network
from dusknet.ops.grid import normalize_anchors

Decoder = Callable[[list[Tensor]], list[Tensor]]


def make_decoder(
    net: Network, device: torch.device, proposals: bool, kernel: YoloKernel | None = None
) -> Decoder:
    """With `proposals`, a box's one score is its objectness."""
    yolos = [head for head in net.heads.values() if type(head) is Yolo]
    if kernel and not proposals and len(yolos) == len(net.heads):
        decode = _by_kernel(yolos, net.shapes[INPUT][1:], kernel)
    else:
        decode = _by_pytorch(net, device, proposals)
    return lambda outputs: decode([output.float() for output in outputs])


def _by_pytorch(net: Network, device: torch.device, proposals: bool) -> Decoder:
    def decode(outputs: list[Tensor]) -> list[Tensor]:
        boxes, objectness, probabilities = net.predictions(outputs)
        scores = objectness[..., None]
        return [boxes, scores if proposals else scores * probabilities]

    nothings = [torch.empty(0, *net.shapes[index], device=device) for index in net.heads]
    return fold_constants(decode, nothings)


def _by_kernel(heads: list[Yolo], input_size: tuple[int, int], kernel: YoloKernel) -> Decoder:
    """One launch a head, where PyTorch takes ten."""
    anchors = [normalize_anchors(head.anchors.float(), input_size)[head.mask] for head in heads]

    def decode(outputs: list[Tensor]) -> list[Tensor]:
        slots = [len(own) * x.shape[2:].numel() for own, x in zip(anchors, outputs, strict=True)]
        whole = len(outputs[0]), sum(slots)
        boxes, scores = (outputs[0].new_empty(*whole, n) for n in (4, heads[0].options.classes))
        parts = boxes.split(slots, 1), scores.split(slots, 1)
        for head, own, output, *results in zip(heads, anchors, outputs, *parts, strict=True):
            kernel(output, own, head.options.new_coords, *results)
        return [boxes, scores]

    return decode
