"""dusknet's packed weights. docs/binary-networks.md describes the format.

A file expands to the floats of a .weights file, so reading it takes no cfg.
"""

import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.files import write_atomically

MAGIC = b"DUSKPACK"
_VERSION = 1
_START = struct.Struct("<8sI")  # every version begins so
_HEADER = struct.Struct("<8sIIQ")  # magic, version, checksum of the rest of the file, images seen
_CHECKED_FROM = _START.size + 4
_RECORD = struct.Struct("<3I")  # kind, rows, columns


class Kind(IntEnum):
    FLOATS = 0
    SIGNS_BY_ROW = 1
    """All of a row have one magnitude."""
    SIGNS_BY_COLUMN = 2


class Record(NamedTuple):
    kind: Kind
    values: NDArray[np.float32]
    """Rows by columns."""


def write_packed(path: StrPath, records: Iterable[Record], seen: int) -> None:
    rest = struct.pack("<Q", seen) + b"".join(map(_encode, records))
    with write_atomically(path) as file:
        file.write(_START.pack(MAGIC, _VERSION) + struct.pack("<I", crc32(rest)) + rest)


def parse_packed(data: bytes, path: StrPath) -> tuple[list[Record], int]:
    """The records, and the images seen."""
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
    if kind == Kind.FLOATS:
        return head + values.astype("<f4").tobytes()
    scales = np.abs(values[:, 0] if kind == Kind.SIGNS_BY_ROW else values[0])
    signs = np.packbits(values > 0, bitorder="little")
    return head + scales.astype("<f4").tobytes() + signs.tobytes()


def _decode(data: bytes, start: int) -> tuple[Record, int]:
    """The record at `start`, and where the next begins."""
    number, rows, columns = _RECORD.unpack_from(data, start)
    kind = Kind(number)
    shape = [(rows, columns), (rows, 1), (1, columns)][kind]
    floats = np.frombuffer(data, "<f4", shape[0] * shape[1], start + _RECORD.size).reshape(shape)
    end = start + _RECORD.size + floats.nbytes
    if kind == Kind.FLOATS:
        return Record(kind, floats), end
    octets = np.frombuffer(data, np.uint8, -(-rows * columns // 8), end)
    signs = np.unpackbits(octets, count=rows * columns, bitorder="little").view(np.int8)
    values = np.multiply((2 * signs - 1).reshape(rows, columns), floats, dtype=np.float32)
    return Record(kind, values), end + octets.nbytes
