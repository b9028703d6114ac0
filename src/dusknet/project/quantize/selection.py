"""Choosing the layers that become int8, and those that stay in floats."""

from collections import Counter
from collections.abc import Mapping

from dusknet.errors import DusknetError
from dusknet.model.head_filters import find_head_filters
from dusknet.model.layers.base import INPUT
from dusknet.model.layers.dropout import Dropout
from dusknet.model.layers.shortcut import Shortcut
from dusknet.model.network import Network

_MAX_ERROR = 0.025  # The most that the int8 layers may change the results, as a root mean square.
# With fewer weights in a filter, much of a layer's time goes to its epilogue, which int8 lengthens.
_MIN_FILTER_WEIGHTS = 64

Block = list[int]
"""The index of a convolution, and then that of any shortcut that its epilogue adds."""


def list_candidates(net: Network) -> list[Block]:
    """List the blocks that can be int8, and that would be faster for it."""
    convs = net.convolutions
    if any(layer.options.quantization for layer in convs.values()):
        raise DusknetError("is an int8 model already", net.net_section.path)
    owners = Counter(layer.weight for layer in convs.values())
    # Rounding before a binary layer would flip signs, which changes far more than the rounding.
    last_xnor = max((i for i, layer in convs.items() if layer.options.xnor), default=INPUT)
    readers = Counter(source for layer in net.layers for source in layer.sources)
    # A GPU runs the last layers of a head's branches as one, which cannot read bytes of two scales.
    by_head = ({layer for layer, _ in find_head_filters(net.layers, head)} for head in net.heads)
    merged = {layer for branches in by_head if len(branches) > 1 for layer in branches}
    blocks = [
        _make_block(net, index, readers)
        for index, layer in convs.items()
        if layer.can_be_int8
        and owners[layer.weight] == 1
        and index > last_xnor
        and layer not in merged
    ]
    if not (blocks := _drop_small_layers(net, blocks)):
        raise DusknetError("has no convolution that would be faster in int8", net.net_section.path)
    return blocks


def choose_blocks(
    net: Network, candidates: list[Block], errors: Mapping[int, float]
) -> list[Block]:
    """Greedily take the blocks with the least squared error per FLOP, within the error budget."""

    def sum_errors(block: Block) -> float:
        return sum(errors[index] for index in block)

    chosen, total = [], 0.0
    for block in sorted(candidates, key=lambda each: sum_errors(each) / _count_flops(net, each[0])):
        if total + sum_errors(block) <= _MAX_ERROR**2:
            chosen.append(block)
            total += sum_errors(block)
    if not (chosen := _drop_small_layers(net, chosen)):
        cause = "has no convolution that is both accurate enough and faster in int8"
        raise DusknetError(cause, net.net_section.path)
    return chosen


def _make_block(net: Network, index: int, readers: Counter[int]) -> Block:
    """`readers` holds the number of times that each layer's output is read."""
    for last, layer in enumerate(net.layers[index + 1 :], index):
        is_sole_reader = readers[last] == 1
        if is_sole_reader and isinstance(layer, Dropout):
            continue
        adds_residual = is_sole_reader and isinstance(layer, Shortcut) and layer.adds_one_residual
        if adds_residual and net.shapes[layer.sources[1]] == net.shapes[last]:
            return [index, last + 1]
        break
    return [index]


def _drop_small_layers(net: Network, blocks: list[Block]) -> list[Block]:
    """Leave out each block that follows a float convolution, and has small filters."""
    by_index, kept = {block[0]: block for block in blocks}, []
    reads_bytes = False
    for index, layer in net.convolutions.items():
        has_work = layer.weight[0].numel() >= _MIN_FILTER_WEIGHTS
        reads_bytes = index in by_index and (reads_bytes or has_work)
        if reads_bytes:
            kept.append(by_index[index])
    return kept


def _count_flops(net: Network, index: int) -> float:
    return net.layers[index].count_flops(net.shapes[index])
