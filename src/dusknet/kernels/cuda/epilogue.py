"""The twin of epilogue.cuh."""

from ctypes import Structure, c_float, c_uint, c_void_p
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dusknet.kernels.cuda.structs import FLOAT_TYPES, VEC8, Map, Pixels
from dusknet.kernels.specs import ConvSpec, pad_filters

_WIDEST_TILE = 256


class EpilogueStruct(Structure):
    _fields_ = (
        *((name, Map) for name in ("residual", "floats", "signs")),
        *(("bias", c_void_p), ("blend", c_void_p)),
        *(("pixels", Pixels), ("filters", c_uint), ("slope", c_float)),
    )


class Epilogue(NamedTuple):
    fields: EpilogueStruct
    definitions: dict[str, int | str]
    constants: list[Tensor]

    @classmethod
    def of(
        cls,
        filters: ConvSpec,
        x: Tensor,
        residual: Tensor | None,
        floats: Tensor | None,
        signs: Tensor | None,
    ) -> Self:
        output = signs if floats is None else floats
        assert output is not None
        head_activation = (
            np.zeros((3, 0), np.float32)
            if filters.head_activation is None
            else filters.head_activation
        )
        by_octet = (
            pad_filters(head_activation, _WIDEST_TILE).reshape(3, -1, VEC8).swapaxes(0, 1).copy()
        )
        tables = pad_filters(filters.bias, _WIDEST_TILE), by_octet
        constants = [torch.from_numpy(table).to(x.device) for table in tables]
        fields = EpilogueStruct(
            *map(Map.of, (residual, floats, signs)),
            *(constant.data_ptr() for constant in constants),
            *(Pixels.of(output), filters.count, filters.slope),
        )
        definitions: dict[str, int | str] = {
            "Float": FLOAT_TYPES[x.dtype],
            "Output": FLOAT_TYPES[(x if floats is None else floats).dtype],
            "CURVE": (filters.activation or "none") if filters.head_activation is None else "blend",
            "WRITES_FLOATS": int(floats is not None),
            "ADDS_RESIDUAL": int(residual is not None),
            "WRITES_SIGNS": int(signs is not None),
        }
        return cls(fields, definitions, constants)

    def defined_for(self, tile_filters: int) -> dict[str, int | str]:
        """For a kernel that covers the filters in tiles of so many."""
        overhang = -self.fields.filters % tile_filters
        return self.definitions | {"OVERHANGS": int(overhang >= VEC8)}
