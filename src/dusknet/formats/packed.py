"""dusknet's packed weights file, with a bit for each binary weight and a byte for each int8 one.

A packed file expands to the floats of a .weights file, so reading it needs no cfg.
docs/files.md describes the format.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.writing import write_atomically

MAGIC = b"DUSKPACK"
_VERSION = 2  # Version 1 has no int8 records. A file without them is still written as version 1.
_START = struct.Struct("<8sI")  # Every version starts with the magic and the version number.
_HEADER = struct.Struct("<8sIIQ")  # Magic, version, CRC-32 of the rest, images trained on.
_CHECKED_FROM = _START.size + 4
_RECORD = struct.Struct("<3I")  # A record starts with its kind, rows and columns.


class RecordKind(IntEnum):
    FLOATS = 0
    BITS_BY_ROW = 1
    """The record stores one sign bit for each value, and one float magnitude for each row."""
    BITS_BY_COLUMN = 2
    INT8_BY_ROW = 3
    """The record stores one signed byte for each value, and one float scale for each row."""
    INT8_BY_COLUMN = 4

    @property
    def is_bits(self) -> bool:
        return self in (self.BITS_BY_ROW, self.BITS_BY_COLUMN)

    @property
    def is_int8(self) -> bool:
        return self in (self.INT8_BY_ROW, self.INT8_BY_COLUMN)

    @property
    def is_by_row(self) -> bool:
        return self in (self.BITS_BY_ROW, self.INT8_BY_ROW)


class Record(NamedTuple):
    kind: RecordKind
    values: NDArray[np.float32]
    """The values as unpacked floats, of shape (rows, columns)."""
    scales: NDArray[np.float32] | None = None
    """For int8 values that are to be written, the scale of each row or column."""


def write_packed(path: StrPath, records: Sequence[Record], seen: int) -> None:
    with write_atomically(path) as file:
        file.write(serialize_packed(records, seen))


def serialize_packed(records: Sequence[Record], seen: int) -> bytes:
    version = _VERSION if any(record.kind.is_int8 for record in records) else 1
    rest = struct.pack("<Q", seen) + b"".join(map(_encode, records))
    return _START.pack(MAGIC, version) + struct.pack("<I", crc32(rest)) + rest


def parse_packed(data: bytes, path: StrPath) -> tuple[list[Record], int]:
    """Return the records and the number of images that training has seen."""
    damaged = DusknetError("is a packed weights file, but damaged or cut short", path)
    try:
        if (version := _START.unpack_from(data)[1]) not in (1, _VERSION):
            cause = f"is packed in format {version}, and this dusknet reads {_VERSION}; upgrade it"
            raise DusknetError(cause, path)
        _, _, checksum, seen = _HEADER.unpack_from(data)
        if checksum != crc32(memoryview(data)[_CHECKED_FROM:]):
            raise damaged
        records, start = [], _HEADER.size
        while start < len(data):
            record, start = _decode(data, start)
            records.append(record)
    except (struct.error, ValueError, OverflowError):
        raise damaged from None
    return records, seen


def _encode(record: Record) -> bytes:
    kind, values, scales = record
    head = _RECORD.pack(kind, *values.shape)
    if kind == RecordKind.FLOATS:
        return head + values.astype("<f4").tobytes()
    axis = 1 if kind.is_by_row else 0
    if scales is None:
        scales, packed = np.abs(values).max(axis), np.packbits(values > 0, bitorder="little")
    else:
        divisors = np.expand_dims(np.where(scales > 0, scales, 1), axis)
        packed = np.rint(values / divisors).astype(np.int8)
    return head + scales.astype("<f4").tobytes() + packed.tobytes()


def _decode(data: bytes, start: int) -> tuple[Record, int]:
    """Return the record at the offset `start`, and the offset of the next record."""
    number, rows, columns = _RECORD.unpack_from(data, start)
    kind = RecordKind(number)
    scales_shape = (rows, 1) if kind.is_by_row else (1, columns)
    shape = (rows, columns) if kind == RecordKind.FLOATS else scales_shape
    floats = np.frombuffer(data, "<f4", shape[0] * shape[1], start + _RECORD.size).reshape(shape)
    end = start + _RECORD.size + floats.nbytes
    if kind == RecordKind.FLOATS:
        return Record(kind, floats), end
    count = rows * columns
    packed = np.frombuffer(data, np.uint8, count if kind.is_int8 else -(-count // 8), end)
    if kind.is_int8:
        integers = packed.view(np.int8)
    else:
        integers = 2 * np.unpackbits(packed, count=count, bitorder="little").view(np.int8) - 1
    values = np.multiply(integers.reshape(rows, columns), floats, dtype=np.float32)
    return Record(kind, values), end + packed.nbytes
