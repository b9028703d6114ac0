"""Copying a network's tensors to and from the flat array of floats in a weights file."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dusknet.errors import DusknetError, StrPath, add_location
from dusknet.formats.packed import Record, RecordKind
from dusknet.formats.weights import Weights, parse_weights
from dusknet.log import warn_once
from dusknet.model.dialect import PJREDDIE, Dialect
from dusknet.model.layers.base import Layer, WeightsLayout
from dusknet.model.layers.batchnorm import BatchNorm
from dusknet.model.layers.convolutional import Convolutional
from dusknet.ops.binary import binarize_weights
from dusknet.ops.int8 import fake_quantize_weights, quantize_weights

LOST_BY_PACKING = (
    "is packed, and has lost the real weights that training and editing need; give the .weights "
    "file that it was made from, or the trainable.safetensors that `train` wrote beside it"
)


def load(
    layers: Sequence[Layer], data: bytes, path: StrPath, cfg: Path, dialect: Dialect, partial: bool
) -> tuple[int, int, bool]:
    """Load `data`, the bytes of the weights file `path`, into `layers`.

    Return the number of layers that the file covers, its count of training images seen, and
    whether the order of its LSTM and GRU gates had to be guessed.
    """
    weights, size = parse_weights(data, path), len(data)
    layout = infer_layout(weights, layers, dialect, path)
    sizes = [weights.count_bytes(end) for end in count_floats(layers, layout)]
    if weights.records is not None:
        _check_packed(weights.records, layers, path, cfg, partial)
        size = sizes[-1]
    elif size != sizes[-1] and not (partial and size in sizes and len(weights.values)):
        raise DusknetError(_explain_size(size, sizes, cfg), path)
    covered = bisect_right(sizes, size)
    fill_layers(layers[:covered], weights, layout, path)
    return covered, weights.seen, is_gate_order_guessed(weights, layers, dialect)


def infer_layout(
    weights: Weights, layers: Sequence[Layer], dialect: Dialect, path: StrPath
) -> WeightsLayout:
    """Infer how a file stores its tensors. The order of RNN gates defaults to the dialect's."""
    layout = WeightsLayout(weights.transposed)
    if weights.from_alexeyab:
        if dialect == PJREDDIE and _gate_order_matters(layers) and weights.records is None:
            cause = "has AlexeyAB's header, so its gates are read in his order"
            warn_once(add_location(cause, path))
        return layout
    if is_gate_order_guessed(weights, layers, dialect):
        cause = (
            "does not tell which Darknet wrote it, and they store gates in different orders: it is "
            "read as AlexeyAB's. For pjreddie's, add -dialect pjreddie"
        )
        warn_once(add_location(cause, path))
    if count_floats(layers, layout._replace(batchnorm_bias=False))[-1] == len(weights.values):
        layout = layout._replace(batchnorm_bias=False)
    return layout._replace(pjreddies_gates=dialect == PJREDDIE)


def is_gate_order_guessed(weights: Weights, layers: Sequence[Layer], dialect: Dialect) -> bool:
    """Whether the RNN gate order is a guess, as neither the header nor the dialect gives it."""
    return dialect.assumed and not weights.from_alexeyab and _gate_order_matters(layers)


def fill_layers(
    layers: Sequence[Layer], weights: Weights, layout: WeightsLayout, path: StrPath
) -> None:
    """Copy the first floats of the file into the layers' tensors."""
    ends = [0, *count_floats(layers, layout)]
    if len(weights.values) < ends[-1]:
        held = bisect_right(ends, len(weights.values)) - 1
        raise DusknetError(f"holds only the first {held} layers, not {len(layers)}", path)
    # Check and copy the weights in parts, because a temporary array of them all is slow to fill.
    for layer, (start, end) in enumerate(pairwise(ends)):
        if not np.isfinite(weights.values[start:end]).all():
            cause = f"layer {layer} holds NaN or infinity: these weights were saved after diverging"
            raise DusknetError(cause, path)
    with torch.no_grad():
        if not layout.batchnorm_bias:
            for bias in (each.bias for each in layers if isinstance(each, BatchNorm)):
                bias.zero_()
        tensors = [tensor for layer in layers for tensor in layer.list_stored(layout)]
        parts = np.split(weights.values, list(accumulate(tensor.numel() for tensor in tensors)))
        for tensor, part in zip(tensors, parts, strict=False):  # The last part is what is left.
            tensor.copy_(torch.from_numpy(part.astype(np.float32)).view(tensor.shape))


def count_floats(layers: Sequence[Layer], layout: WeightsLayout) -> list[int]:
    """For each layer, return the number of floats that a weights file holds up to its end."""
    return list(accumulate(sum(t.numel() for t in layer.list_stored(layout)) for layer in layers))


def take_snapshot(
    layers: Sequence[Layer], dialect: Dialect, seen: int, guessed: bool = False
) -> Weights:
    """Return a CPU copy of the weights. `guessed` says that the RNN gate order was a guess."""
    parts = [tensor.flatten() for tensor in list_stored_tensors(layers, dialect)]
    values = torch.cat(parts).float().cpu() if parts else torch.empty(0)
    # AlexeyAB's header would imply his gate order, so it is written only if that order is certain.
    is_ambiguous = guessed or _choose_layout(layers, dialect).pjreddies_gates
    return Weights(values.numpy(), seen, from_alexeyab=not is_ambiguous)


def list_stored_tensors(layers: Sequence[Layer], dialect: Dialect) -> list[Tensor]:
    """Return views of the layers' tensors, in the order of the dialect's weights files."""
    layout = _choose_layout(layers, dialect)
    tensors = [tensor.detach() for layer in layers for tensor in layer.list_stored(layout)]
    # A parameter that `Layer.list_stored` leaves out would be trained, but never saved.
    addresses = {tensor.data_ptr() for tensor in tensors}
    for layer in layers:
        for name, parameter in layer.named_parameters():
            if parameter.data_ptr() not in addresses:
                raise layer.section.make_error(
                    f"a weights file has no place for the parameter {name}"
                )
    return tensors


def pack_records(layers: Sequence[Layer]) -> list[Record]:
    """Make the records of a packed file: a bit for each binary weight, a byte for each int8 one."""
    return [_make_record(kind, tensor) for kind, tensor in _plan_packing(layers)]


def _make_record(kind: RecordKind, tensor: Tensor) -> Record:
    if kind == RecordKind.FLOATS:
        return Record(kind, tensor.reshape(1, -1).numpy(force=True))
    rows = (fake_quantize_weights if kind.is_int8 else binarize_weights)(tensor).flatten(1)
    scales = quantize_weights(tensor)[1].numpy(force=True) if kind.is_int8 else None
    return Record(kind, (rows if kind.is_by_row else rows.T).numpy(force=True), scales)


def _choose_layout(layers: Sequence[Layer], dialect: Dialect) -> WeightsLayout:
    return WeightsLayout(pjreddies_gates=dialect == PJREDDIE and _gate_order_matters(layers))


def _gate_order_matters(layers: Sequence[Layer]) -> bool:
    return any(layer.forks_order_gates_differently for layer in layers)


def _plan_packing(layers: Sequence[Layer]) -> Iterator[tuple[RecordKind, Tensor]]:
    """Yield (encoding, tensor) pairs. Weights that layers of two kinds share are kept as floats."""
    encodings = defaultdict(set)
    for layer in layers:
        if isinstance(layer, Convolutional):
            encodings[layer.weight].add(_choose_encoding(layer, flipped=False))
    for layer in layers:
        tensors = layer.list_stored(WeightsLayout())
        if tensors and isinstance(layer, Convolutional) and len(encodings[layer.weight]) == 1:
            kind = _choose_encoding(layer, layer.options.flipped)
            if kind != RecordKind.FLOATS:
                yield from ((RecordKind.FLOATS, tensor) for tensor in tensors[:-1])
                yield kind, layer.weight
                continue
        yield from ((RecordKind.FLOATS, tensor) for tensor in tensors)


def _choose_encoding(layer: Convolutional, flipped: bool) -> RecordKind:
    if layer.binary_weights:
        return RecordKind.BITS_BY_COLUMN if flipped else RecordKind.BITS_BY_ROW
    if layer.options.quantization:
        return RecordKind.INT8_BY_COLUMN if flipped else RecordKind.INT8_BY_ROW
    return RecordKind.FLOATS


def _check_packed(
    records: Sequence[Record], layers: Sequence[Layer], path: StrPath, cfg: Path, partial: bool
) -> None:
    if partial:
        raise DusknetError(LOST_BY_PACKING, path)
    needed = [(kind, tensor.numel()) for kind, tensor in _plan_packing(layers)]
    if [(record.kind, record.values.size) for record in records] != needed:
        raise DusknetError(f"was packed from another cfg than {cfg}", path)


def _explain_size(size: int, sizes: list[int], cfg: Path) -> str:
    mismatch = f"has {size} bytes, but {cfg} needs {sizes[-1]}"
    if size in sizes:
        return f"{mismatch}: it holds only the first layers, which is a start for training"
    cut_short = "the file is cut short, or " if size < sizes[-1] else ""
    return (
        f"{mismatch}: {cut_short}it belongs to another cfg or another number of classes "
        "(`dusknet partial` keeps a model's first layers to train from)"
    )
