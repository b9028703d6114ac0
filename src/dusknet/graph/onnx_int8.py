"""Exporting int8 layers in ONNX's QDQ form, from which a runtime builds its own int8 kernels.

In that form each operator still takes floats. A `QuantizeLinear` and a `DequantizeLinear` before it
say how its input is rounded, and its weights are int8 constants behind a `DequantizeLinear`.
"""

import torch
from torch import Tensor
from torch.fx import Graph
from torch.onnx.ops import symbolic

from dusknet.graph.edit import find_calls, get_args
from dusknet.graph.passes.int8 import spread_fake_quantizers
from dusknet.kernels.specs import Quantization
from dusknet.ops.convolve import convolve
from dusknet.ops.int8 import fake_quantize, quantize_weights


def convert_to_qdq(graph: Graph) -> None:
    for node in find_calls(graph, convolve):
        x, weight, _, _ = get_args(node)
        if x.target is fake_quantize:
            with graph.inserting_before(node):
                node.update_arg(
                    1, graph.call_function(_dequantize_weights, quantize_weights(weight))
                )
    spread_fake_quantizers(graph)
    for node in graph.nodes:
        if node.target is fake_quantize:
            x, quantization = get_args(node)
            node.target, node.args = _quantize_dequantize, (x, *_to_tensors(quantization))


def _to_tensors(quantization: Quantization) -> tuple[Tensor, Tensor]:
    scale, zero_point = quantization
    return torch.tensor(scale, dtype=torch.float32), torch.tensor(zero_point, dtype=torch.uint8)


def _quantize_dequantize(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    levels = symbolic("QuantizeLinear", (x, scale, zero_point), dtype=torch.uint8, shape=x.shape)
    return symbolic("DequantizeLinear", (levels, scale, zero_point), dtype=x.dtype, shape=x.shape)


def _dequantize_weights(integers: Tensor, scales: Tensor) -> Tensor:
    inputs = integers, scales, torch.zeros(len(scales), dtype=torch.int8)
    return symbolic(
        "DequantizeLinear", inputs, {"axis": 0}, dtype=scales.dtype, shape=integers.shape
    )
