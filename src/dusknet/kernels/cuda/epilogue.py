"""The arguments and macros of epilogue.cuh, which fuses the activation and the residual add."""

from ctypes import Structure, c_float, c_uint, c_void_p

import numpy as np
import torch
from torch import Tensor

from dusknet.kernels.cuda.structs import CUDA_TYPES, VEC8, Buffer, Pixels, QuantizationArgs
from dusknet.kernels.specs import ConvSpec, Floats, Ints, pad_filters

_MAX_TILE_FILTERS = 256


class EpilogueArgs(Structure):
    _fields_ = (
        *((name, Buffer) for name in ("residual", "out", "out_bits")),
        *((name, c_void_p) for name in ("initial_sums", "mean", "scale", "bias", "head")),
        *(("pixels", Pixels), ("filters", c_uint)),
        *(("slope", c_float), ("slope_after_add", c_float)),
        *((name, QuantizationArgs) for name in ("residual_quantization", "out_quantization")),
    )


class Epilogue:
    def __init__(
        self,
        conv: ConvSpec,
        x: Tensor,
        residual: Tensor | None,
        out: Tensor | None,
        out_bits: Tensor | None,
    ) -> None:
        output = out_bits if out is None else out
        assert output is not None
        head = (
            np.zeros((3, 0), np.float32) if conv.head_activation is None else conv.head_activation
        )
        by_vec8 = pad_filters(head, _MAX_TILE_FILTERS).reshape(3, -1, VEC8).swapaxes(0, 1).copy()
        tables = [*(pad_filters(each, _MAX_TILE_FILTERS) for each in _make_tables(conv)), by_vec8]
        self.constants = [torch.from_numpy(table).to(x.device) for table in tables]
        buffers = map(Buffer.from_tensor, (residual, out, out_bits))
        addresses = (constant.data_ptr() for constant in self.constants)
        self.args = EpilogueArgs(
            *(*buffers, *addresses, Pixels(output), conv.count, conv.slope, conv.slope_after_add),
            *map(QuantizationArgs, (conv.residual_quantization, conv.output_quantization)),
        )
        self.definitions = define_epilogue(conv, residual, out, out_bits)
        self.definitions["Input"] = CUDA_TYPES[x.dtype]

    def define_macros(self, tile_filters: int) -> dict[str, int | str]:
        """Return the macros. CHECKS_FILTERS is 1 if the last tile has 8 or more unused filters."""
        excess = -self.args.filters % tile_filters
        return self.definitions | {"CHECKS_FILTERS": int(excess >= VEC8)}


def define_epilogue(
    conv: ConvSpec, residual: Tensor | None, out: Tensor | None, out_bits: Tensor | None
) -> dict[str, int | str]:
    """Return the macros of the epilogue's types and steps, for epilogue.cuh and conv_direct.cuh."""
    return {
        "Residual": "float" if residual is None else CUDA_TYPES[residual.dtype],
        "Output": "float" if out is None else CUDA_TYPES[out.dtype],
        "ACTIVATION": (conv.activation or "leaky") if conv.head_activation is None else "head",
        "ROUNDS_SUMS": int(conv.rounding is not None),
        "SCALES_SUMS": int(_scales_sums(conv)),
        "WRITES_OUT": int(out is not None),
        "ADDS_RESIDUAL": int(residual is not None),
        "ACTIVATES_SUM": int(conv.slope_after_add != 1),
        "WRITES_BITS": int(out_bits is not None),
    }


def _scales_sums(conv: ConvSpec) -> bool:
    """Whether the epilogue applies the scale and the bias. If not, the sums start from the bias."""
    return bool(conv.int8 or conv.rounding or (conv.scale != 1).any())


def _make_tables(conv: ConvSpec) -> tuple[Floats | Ints, Floats, Floats, Floats]:
    """Return `initial_sums`, `mean`, `scale` and `bias`."""
    unused = np.zeros(0, np.float32)
    if not _scales_sums(conv):
        return conv.bias, unused, unused, unused
    if not conv.input_quantization:
        mean = conv.rounding.mean if conv.rounding else unused
        return np.zeros_like(conv.bias), mean, conv.scale, conv.bias
    totals = conv.weight.sum((1, 2, 3), dtype=np.int32)
    return -conv.input_quantization.zero_point * totals, unused, conv.scale, conv.bias
