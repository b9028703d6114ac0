"""The cost model of chain.py: which convolutions to chain, and how many rows a band has."""

from bisect import bisect
from collections.abc import Sequence

import torch

from dusknet.kernels.buffers import TensorSpec, round_up
from dusknet.kernels.cpu import winograd
from dusknet.kernels.cpu.layer import choose_channel_multiple
from dusknet.kernels.cpu.winograd_transforms import SIDE
from dusknet.kernels.specs import ConvSpec

_MAX_LAYERS = 4
_BUFFER_BYTES = 256 << 10  # A band is as high as keeps the chain's buffers within this size.
_MAX_BUFFER_BYTES = 768 << 10
_LARGE_OUTPUT_BYTES = 1 << 20  # A larger output leaves L2 cache, so even dense layers gain.
_MAX_REPEATED = 0.08  # The fraction of a chain's work that may be done twice.
MARGIN = 64  # Vector loads may pass the end of a buffer by this many bytes.


class ChainShape:
    """The shapes and costs of a chain, for an input of this height and width."""

    def __init__(self, convs: Sequence[ConvSpec], size: Sequence[int]) -> None:
        self.convs, self.sizes = convs, []
        for conv in convs:
            self.sizes.append(size := conv.infer_output_size(*size))
        layers = [*zip(convs, self.sizes, strict=True)]
        self.is_winograd = [winograd.is_faster(conv, *size) for conv, size in layers]
        self.row_multiple = SIDE if self.is_winograd[-1] else 1
        self.buffers = []
        for (conv, size), reader in zip(layers, convs[1:], strict=False):
            padding = reader.padding, choose_channel_multiple(conv.count, reader.padding)
            self.buffers.append(TensorSpec((1, conv.count, *size), torch.float32, *padding))

    def count_rows(self, band: int) -> list[int]:
        """Return how many rows of each layer's output `band` rows of the last one's depend on."""
        rows = [band]
        for conv in self.convs[:0:-1]:
            rows.insert(0, max((rows[0] - 1) * conv.stride[0] + conv.extent, 0))
        return rows

    def measure_buffers(self, band: int) -> list[int]:
        return [
            round_up(4 * rows * spec.padded_shape[2] * spec.padded_shape[3], MARGIN) + MARGIN
            for rows, spec in zip(self.count_rows(band), self.buffers, strict=False)
        ]

    def choose_band(self) -> int:
        """Return the highest band whose buffers stay in cache, or else the lowest possible band."""
        bands = range(self.row_multiple, self.sizes[-1][0] + self.row_multiple, self.row_multiple)
        fitting = bisect(bands, _BUFFER_BYTES, key=lambda band: sum(self.measure_buffers(band)))
        return self.row_multiple * max(fitting, 1)

    def count_products(self, rows: Sequence[int]) -> int:
        layers = zip(self.convs, self.sizes, rows, strict=True)
        return sum(conv.weight.size * width * count for conv, (_, width), count in layers)

    def count_chunks(self) -> int:
        """Return the most chunks that one image can be cut into, without much repeated work."""
        whole = self.count_products([height for height, _ in self.sizes])
        repeated = self.count_products(self.count_rows(0))
        by_rows = self.sizes[-1][0] // (2 * self.row_multiple)
        return min(by_rows, 1 + int(_MAX_REPEATED * whole / max(repeated, 1)))


def is_faster(convs: Sequence[ConvSpec], size: Sequence[int]) -> bool:
    """Whether it pays to add the last of these float layers to a chain of the others."""
    shape = ChainShape(convs, size)
    weight_bytes = sum(
        winograd.count_weight_bytes(conv) if is_winograd else conv.weight.nbytes
        for conv, is_winograd in zip(convs, shape.is_winograd, strict=True)
    )
    is_large = 4 * shape.buffers[-1].numel > _LARGE_OUTPUT_BYTES
    return (
        len(convs) <= _MAX_LAYERS
        and (is_large or convs[-1].depthwise or convs[-2].depthwise)
        and not any(shape.is_winograd[:-1])
        and weight_bytes <= winograd.CACHED_WEIGHT_BYTES  # Every band reads all the weights.
        and sum(shape.measure_buffers(shape.row_multiple)) <= _MAX_BUFFER_BYTES
        and shape.count_chunks() >= torch.get_num_threads()
    )
