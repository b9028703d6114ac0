"""What an image file's first and last bytes tell, without decoding it."""

import struct
from collections.abc import Iterator

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_PNG_START, _PNG_END = b"\x89PNG", b"IEND\xaeB`\x82"
_EXIF_MARKER, _SCAN_MARKER, _EXIF_START = 0xE1, 0xDA, b"Exif\0\0"
_FRAME_MARKERS = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}


def parse_image_size(start: bytes, end: bytes) -> tuple[int, int] | None:
    """The stored width and height, if this is a whole JPEG, or a whole PNG with no extras."""
    try:
        if start.startswith(_JPEG_START) and end.endswith(_JPEG_END):
            return _jpeg_size(start)
        if start.startswith(_PNG_START) and end.endswith(_PNG_END):
            plain = b"iCCP" not in start[:4096] and b"eXIf" not in start  # EXIF may come last
            return struct.unpack_from(">II", start, 16) if plain else None
    except struct.error:
        pass
    return None


def find_jpeg_exif(data: bytes) -> bytes:
    """Return the EXIF block of a JPEG file. It is empty if there is none, or for another format."""
    for marker, start, end in _walk_jpeg_header(data):
        if marker == _EXIF_MARKER and data.startswith(_EXIF_START, start):
            return data[start:end]
    return b""


def _jpeg_size(data: bytes) -> tuple[int, int] | None:
    for marker, start, _ in _walk_jpeg_header(data):
        if marker in _FRAME_MARKERS:
            height, width = struct.unpack_from(">HH", data, start + 1)
            return width, height
    return None


def _walk_jpeg_header(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker of each segment before the pixels, and where its contents start and end."""
    at = len(_JPEG_START)
    while data.startswith(_JPEG_START) and at + 4 <= len(data):
        escape, marker, length = struct.unpack_from(">BBH", data, at)
        if escape != 0xFF or marker in (0xFF, _SCAN_MARKER):
            return
        yield marker, at + 4, at + 2 + length
        at += 2 + length
