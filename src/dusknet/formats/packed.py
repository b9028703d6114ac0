"""dusknet's packed weights file, with one bit for each binary weight (docs/binary-networks.md).

A packed file expands to the floats of a .weights file, so reading it needs no cfg.
"""

import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.writing import write_atomically

MAGIC = b"DUSKPACK"
_VERSION = 1
_START = struct.Struct("<8sI")  # Every version starts with the magic and the version number.
_HEADER = struct.Struct("<8sIIQ")  # Magic, version, CRC-32 of the rest, images trained on.
_CHECKED_FROM = _START.size + 4
_RECORD = struct.Struct("<3I")  # A record starts with its kind, rows and columns.


class RecordKind(IntEnum):
    FLOATS = 0
    BITS_BY_ROW = 1
    """The record stores one sign bit for each value, and one float magnitude for each row."""
    BITS_BY_COLUMN = 2


class Record(NamedTuple):
    kind: RecordKind
    values: NDArray[np.float32]
    """The values as unpacked floats, of shape (rows, columns)."""


def write_packed(path: StrPath, records: Iterable[Record], seen: int) -> None:
    rest = struct.pack("<Q", seen) + b"".join(map(_encode, records))
    with write_atomically(path) as file:
        file.write(_START.pack(MAGIC, _VERSION) + struct.pack("<I", crc32(rest)) + rest)


def parse_packed(data: bytes, path: StrPath) -> tuple[list[Record], int]:
    """Return the records and the number of images that training has seen."""
    damaged = DusknetError("is a packed weights file, but damaged or cut short", path)
    try:
        if (version := _START.unpack_from(data)[1]) != _VERSION:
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
    kind, values = record
    head = _RECORD.pack(kind, *values.shape)
    if kind == RecordKind.FLOATS:
        return head + values.astype("<f4").tobytes()
    scales = np.abs(values[:, 0] if kind == RecordKind.BITS_BY_ROW else values[0])
    bits = np.packbits(values > 0, bitorder="little")
    return head + scales.astype("<f4").tobytes() + bits.tobytes()


def _decode(data: bytes, start: int) -> tuple[Record, int]:
    """Return the record at the offset `start`, and the offset of the next record."""
    number, rows, columns = _RECORD.unpack_from(data, start)
    kind = RecordKind(number)
    shape = [(rows, columns), (rows, 1), (1, columns)][kind]
    floats = np.frombuffer(data, "<f4", shape[0] * shape[1], start + _RECORD.size).reshape(shape)
    end = start + _RECORD.size + floats.nbytes
    if kind == RecordKind.FLOATS:
        return Record(kind, floats), end
    packed = np.frombuffer(data, np.uint8, -(-rows * columns // 8), end)
    bits = np.unpackbits(packed, count=rows * columns, bitorder="little").view(np.int8)
    values = np.multiply((2 * bits - 1).reshape(rows, columns), floats, dtype=np.float32)
    return Record(kind, values), end + packed.nbytes
