"""Writing a network as an ONNX file."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.fx import Interpreter
from torch.onnx import ONNXProgram

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.writing import write_atomically
from dusknet.graph.compile import Target, trace_float_graph
from dusknet.graph.onnx_int8 import convert_to_qdq
from dusknet.kernels.specs import PadValue
from dusknet.model.layers.base import INPUT
from dusknet.model.layers.recurrent.base import Recurrent
from dusknet.model.network import Network

_OPSET = 18
_MAX_BYTES = 2**31  # A protocol buffer cannot be larger.
_EXPORTER_LOGGERS = "torch.onnx", "onnxscript", "onnx_ir"


class _Exported(nn.Module):
    def __init__(self, net: Network, raw: bool, xnor_padding: PadValue) -> None:
        super().__init__()
        target = Target(torch.device("cpu"), torch.float32, xnor_padding)
        self.net, self._raw = net, raw
        self._graph = trace_float_graph(net, target)
        convert_to_qdq(self._graph)
        for node in self._graph.nodes:
            if isinstance(node.args[-1] if node.args else None, Recurrent):
                node.target = _take_first_step

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs = Interpreter(self, graph=self._graph).run(images)
        if self._raw:
            return tuple(outputs)
        if is_classifier(self.net):
            return (self.net.to_class_probabilities(outputs[0]),)
        if not self.net.heads:
            return (outputs[0],)
        boxes, objectness, probabilities = self.net.decode(outputs)
        return boxes, objectness[..., None] * probabilities

    @property
    def output_names(self) -> list[str]:
        if self._raw:
            return [f"layer{index}" for index in self.net.output_layers]
        if self.net.heads:
            return ["boxes", "scores"]
        return ["scores" if is_classifier(self.net) else "output"]


def _take_first_step(x: Tensor, layer: Recurrent) -> Tensor:
    """Run one RNN step from a zero state. Exporting `forward` would hard-code the batch size."""
    projected = layer.from_input(x)
    hidden, *_ = layer.step(projected, (layer.make_zero_state(projected),) * layer.states)
    return layer.read_out([hidden])


def export_onnx(
    net: Network, names: list[str], path: StrPath, raw: bool, xnor_padding: PadValue
) -> None:
    """Write `net`, which must be in evaluation mode, to an ONNX file."""
    metadata: dict[str, object] = {"letter_box": net.settings.letter_box or net.dialect.letter_box}
    if net.heads or is_classifier(net):
        metadata["names"] = names
    write_onnx(convert_to_onnx(net, xnor_padding, raw=raw), metadata, path)


def convert_to_onnx(
    net: Network, xnor_padding: PadValue, *, raw: bool = False, single_image: bool = False
) -> ONNXProgram:
    """Convert `net` for a batch of any size or, with `single_image`, for a batch of one."""
    if 4 * sum(parameter.numel() for parameter in net.parameters()) >= _MAX_BYTES:
        raise DusknetError("has too many weights for one ONNX file", net.net_section.path)
    net = deepcopy(net).cpu()
    module = _Exported(net, raw, xnor_padding).eval()
    with _silence_exporter(), torch.no_grad():
        program = torch.onnx.export(
            module,
            (torch.zeros(1 if single_image else 2, *net.shapes[INPUT]),),
            input_names=["images"],
            output_names=module.output_names,
            opset_version=_OPSET,
            dynamic_shapes=None if single_image else ({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    return program


def write_onnx(program: ONNXProgram, metadata: dict[str, object], path: StrPath) -> None:
    """Write an ONNX file, with each value of `metadata` as JSON."""
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # The props hold stack traces with the user's file paths.
    model = program.model_proto
    model.producer_name, model.producer_version = "dusknet", ""
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value, ensure_ascii=False))
    with write_atomically(path) as file:
        file.write(model.SerializeToString())


def is_classifier(net: Network) -> bool:
    return not net.heads and net.shapes[len(net.layers) - 1][1:] == (1, 1)


@contextmanager
def _silence_exporter() -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, _EXPORTER_LOGGERS)}
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
