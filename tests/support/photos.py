"""One picture, saved in the ways that phones, scientific cameras and editors save theirs."""

import struct
from io import BytesIO
from itertools import product

import imagecodecs
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms

# The red, green and blue primaries in XYZ, adapted to D50 as an ICC profile has them.
SRGB = (0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)
DISPLAY_P3 = (0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)
ADOBE_RGB = (0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)
PROPHOTO = (0.7977, 0.2880, 0.0), (0.1352, 0.7119, 0.0), (0.0313, 0.0001, 0.8249)
_D50 = 0.9642, 1.0, 0.8249


def make_picture(width=96, height=64):
    """Smooth colours from black to white, which no rotation or mirroring leaves alike."""
    y, x = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    return (255 * np.dstack([x, y, x * y])).round().astype(np.uint8)


def encode(picture, image_format, orientation=None, **options):
    image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    if orientation:
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        options["exif"] = exif.tobytes()
    file = BytesIO()
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(file, quality=95, **options)
    else:
        lossy = {"quality": 95} if image_format in ("JPEG", "MPO", "WEBP", "AVIF") else {}
        image.save(file, image_format, **lossy, **options)
    return file.getvalue()


def encode_10_bit_heif(picture):
    deep = picture.astype("<u2") * 257
    mode = "RGB;16" if picture.ndim == 3 else "I;16"
    pillow_heif.encode(mode, picture.shape[1::-1], deep.tobytes(), file := BytesIO(), quality=95)
    return file.getvalue()


def encode_tiff(samples, **options):
    is_colour = samples.ndim == 3 and samples.shape[2] > 2
    return imagecodecs.tiff_encode(
        samples, **{"photometric": "rgb" if is_colour else None} | options
    )


def encode_in_profile(picture, image_format, profile):
    srgb = ImageCms.createProfile("sRGB")
    stored = ImageCms.profileToProfile(Image.fromarray(picture), srgb, BytesIO(profile))
    return encode(stored, image_format, icc_profile=profile)


def make_rgb_profile(primaries, gamma):
    tags = {b"wtpt": _pack_xyz(_D50)}
    for letter, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags[letter + b"XYZ"] = _pack_xyz(primary)
        tags[letter + b"TRC"] = struct.pack(">4s4xIH2x", b"curv", 1, round(256 * gamma))
    return _pack_profile(b"mntrRGB XYZ ", tags)


def make_grey_ink_profile():
    """A CMYK profile of a printer on which cyan ink gives the grey of L* = 50, and others black."""
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel()))
    lightness = {(0, 0, 0, 0): 255, (1, 0, 0, 0): 128}
    corners = [(lightness.get(inks, 0), 128, 128) for inks in product((0, 1), repeat=4)]
    table = bytes(range(256)) * 4 + np.uint8(corners).tobytes() + bytes(range(256)) * 3
    lookup = struct.pack(">4s4x3Bx", b"mft1", 4, 3, 2) + identity + table
    return _pack_profile(b"prtrCMYKLab ", {b"wtpt": _pack_xyz(_D50), b"A2B0": lookup})


def _pack_xyz(xyz):
    return struct.pack(">4s4x3i", b"XYZ ", *(round(65536 * each) for each in xyz))


def _pack_profile(class_and_spaces, tags):
    table, offset = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4s2I", name, offset, len(content))
        offset += len(content)
    header = struct.pack(">I4xB3x12s12x4s28x", offset, 2, class_and_spaces, b"acsp")
    return (header + _pack_xyz(_D50)[8:]).ljust(128, b"\0") + table + b"".join(tags.values())
