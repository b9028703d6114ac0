"""What an image file's first and last bytes tell, without decoding it."""

import struct

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_PNG_START, _PNG_END = b"\x89PNG", b"IEND\xaeB`\x82"
_FRAME_MARKERS = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}


def plain_size(start: bytes, end: bytes) -> tuple[int, int] | None:
    """The stored width and height, if this is a whole JPEG, or a whole PNG with no extras."""
    try:
        if start.startswith(_JPEG_START) and end.endswith(_JPEG_END):
            return _jpeg_size(start)
        plain = not any(chunk in start[:4096] for chunk in (b"iCCP", b"eXIf"))
        if start.startswith(_PNG_START) and end.endswith(_PNG_END) and plain:
            return struct.unpack_from(">II", start, 16)
    except struct.error:
        pass
    return None


def _jpeg_size(data: bytes) -> tuple[int, int] | None:
    at = len(_JPEG_START)
    while True:
        escape, marker, length = struct.unpack_from(">BBH", data, at)
        if escape != 0xFF or marker == 0xFF:
            return None
        if marker in _FRAME_MARKERS:
            height, width = struct.unpack_from(">HH", data, at + 5)
            return width, height
        at += 2 + length
