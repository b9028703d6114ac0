"""Recognising video by its path or URL, and naming a source without its password."""

import os
import re
from pathlib import PurePath

from PIL import Image

from dusknet.errors import StrPath

_VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".asf"),
    *(".flv", ".ogv", ".mpg", ".mpeg", ".m2v", ".vob", ".ts", ".mts", ".m2ts", ".mxf", ".dv"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".y4m", ".ivf", ".dav"),
)
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_AUTHORITY = re.compile(r"[^/?#]*")
_SECRET_FIELD = re.compile(
    r"((?:pass|pw|psw|token|key|secret|auth|sig|credential)[\w-]*=|[?&]p=)[^&]*", re.IGNORECASE
)


def is_url(source: StrPath) -> bool:
    return bool(_URL.match(os.fspath(source)))


def is_video(source: StrPath) -> bool:
    """Return whether `source` is a URL, a camera's device, an animated GIF or a video file."""
    if is_url(source) or os.fspath(source).startswith("/dev/video"):
        return True
    suffix = PurePath(source).suffix.lower()
    return _is_animated(source) if suffix == ".gif" else suffix in _VIDEO_SUFFIXES


def hide_password(source: StrPath) -> str:
    """Remove the login from a URL, and mask fields such as `password=`. A path stays as it is."""
    text = os.fspath(source)
    if not is_url(text):
        return text
    scheme, _, rest = text.partition("://")
    authority = _AUTHORITY.findall(rest)[0]
    rest = _SECRET_FIELD.sub(r"\1***", rest[authority.rfind("@") + 1 :])
    # People type passwords with @ and / unescaped, so the login may run on to the last @.
    return f"{scheme}://{rest.rpartition('@')[2] if ':' in authority else rest}"


def _is_animated(path: StrPath) -> bool:
    try:
        with Image.open(path) as picture:
            return getattr(picture, "is_animated", False)
    except Exception:  # Reading the file as an image reports what is wrong with it.
        return False
