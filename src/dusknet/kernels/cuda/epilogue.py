"""The arguments and macros of epilogue.cuh, which fuses the activation and the residual add."""

from ctypes import Structure, c_float, c_uint, c_void_p

import numpy as np
import torch
from torch import Tensor

from dusknet.kernels.cuda.structs import FLOAT_TYPES, VEC8, Buffer, Pixels
from dusknet.kernels.specs import ConvSpec, pad_filters

_MAX_TILE_FILTERS = 256


class EpilogueArgs(Structure):
    _fields_ = (
        *((name, Buffer) for name in ("residual", "out", "out_bits")),
        *(("bias", c_void_p), ("head", c_void_p)),
        *(("pixels", Pixels), ("filters", c_uint)),
        *(("slope", c_float), ("slope_after_add", c_float)),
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
        bias = pad_filters(conv.bias, _MAX_TILE_FILTERS)
        self.constants = [torch.from_numpy(table).to(x.device) for table in (bias, by_vec8)]
        buffers = map(Buffer.from_tensor, (residual, out, out_bits))
        addresses = (constant.data_ptr() for constant in self.constants)
        slopes = conv.slope, conv.slope_after_add
        self.args = EpilogueArgs(*buffers, *addresses, Pixels(output), conv.count, *slopes)
        self.definitions = define_epilogue(conv, residual, out, out_bits)
        self.definitions["Float"] = FLOAT_TYPES[x.dtype]
        self.definitions["Output"] = FLOAT_TYPES[(x if out is None else out).dtype]

    def define_macros(self, tile_filters: int) -> dict[str, int | str]:
        """Return the macros. CHECKS_FILTERS is 1 if the last tile has 8 or more unused filters."""
        excess = -self.args.filters % tile_filters
        return self.definitions | {"CHECKS_FILTERS": int(excess >= VEC8)}


def define_epilogue(
    conv: ConvSpec, residual: Tensor | None, out: Tensor | None, out_bits: Tensor | None
) -> dict[str, int | str]:
    """Return the macros that select the epilogue's steps in epilogue.cuh and conv_direct.cuh."""
    return {
        "ACTIVATION": (conv.activation or "leaky") if conv.head_activation is None else "head",
        "WRITES_FLOATS": int(out is not None),
        "ADDS_RESIDUAL": int(residual is not None),
        "ACTIVATES_SUM": int(conv.slope_after_add != 1),
        "WRITES_BITS": int(out_bits is not None),
    }
