"""Photos as devices save them give the pixels of the plain picture."""

import subprocess
import sys
from io import BytesIO
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps
from support import photos
from support.photos import encode, encode_tiff

import dusknet
from dusknet.formats.images import (
    decode_image,
    from_pillow,
    inspect_image,
    read_image,
    read_image_size,
)

PICTURE = photos.make_picture()
GREY = PICTURE.mean(2).round().astype(np.uint8)
WIDE, WIDE_GREY = PICTURE.astype(np.uint16), GREY.astype(np.uint16)
PROPHOTO = photos.make_rgb_profile(photos.PROPHOTO, 1.8)
LINEAR = photos.make_rgb_profile(photos.SRGB, 1)

PHOTOS = {
    "jpeg": lambda: encode(PICTURE, "JPEG"),
    "progressive jpeg": lambda: encode(PICTURE, "JPEG", progressive=True),
    "rgb jpeg": lambda: encode(PICTURE, "JPEG", keep_rgb=True),
    "motion photo": lambda: encode(PICTURE, "JPEG") + b"\0\0\0\x18ftypmp42" + bytes(999),
    "gain map": lambda: encode(
        PICTURE, "MPO", save_all=True, append_images=[Image.fromarray(GREY)]
    ),
    "cmyk jpeg": lambda: encode(Image.fromarray(PICTURE).convert("CMYK"), "JPEG"),
    "cmyk tiff": lambda: encode(Image.fromarray(PICTURE).convert("CMYK"), "TIFF"),
    "webp": lambda: encode(PICTURE, "WEBP"),
    "heic": lambda: encode(PICTURE, "HEIF"),
    "10-bit heic": lambda: photos.encode_10_bit_heif(PICTURE),
    "avif": lambda: encode(PICTURE, "AVIF"),
    "12-bit avif": lambda: imagecodecs.avif_encode(WIDE * 16, 95, bitspersample=12, speed=10),
    "prophoto jpeg": lambda: photos.encode_in_profile(PICTURE, "JPEG", PROPHOTO),
    "prophoto heic": lambda: photos.encode_in_profile(PICTURE, "HEIF", PROPHOTO),
    "linear png": lambda: photos.encode_in_profile(PICTURE, "PNG", LINEAR),
    "broken profile": lambda: encode(PICTURE, "JPEG", icc_profile=PROPHOTO[:150]),
    "leftover profile": lambda: encode(PICTURE, "JPEG", icc_profile=photos.make_grey_ink_profile()),
}
# Each function turns 8-bit levels into what some instrument records.
SCALES = {
    "16-bit": lambda x: x.astype(np.uint16) * 257,
    "12-bit": lambda x: x.astype(np.uint16) * 16,
    "10-bit": lambda x: x.astype(np.uint16) * 4,
    "8-bit in 16": lambda x: x.astype(np.uint16),
    "thermal": lambda x: x.astype(np.uint16) * 4 + 7600,
    "centikelvin": lambda x: x.astype(np.uint16) * 9 + 28000,
    "signed": lambda x: x.astype(np.int16) * 8 - 1000,
    "32-bit": lambda x: x.astype(np.uint32) * 16_000_000,
    "half": lambda x: x.astype(np.float16) / 255,
    "float": lambda x: x.astype(np.float32) / 255,
    "double": lambda x: x / 255,
    "celsius": lambda x: x.astype(np.float32) / 8 - 5,
}


def decode(data):
    pixels = decode_image(data, "photo")
    assert pixels.dtype == np.uint8 and pixels.shape[2] == 3
    assert pixels.flags.c_contiguous and pixels.flags.writeable
    return pixels.astype(int)


def measure_error(data, want):
    return np.abs(decode(data) - np.atleast_3d(want))


@pytest.mark.parametrize("kind", PHOTOS)
def test_a_photo_gives_the_plain_pictures_colours(kind, caplog):
    assert measure_error(PHOTOS[kind](), PICTURE).mean() < 2
    assert not caplog.text


def test_grey_photos():
    for data in encode(GREY, "JPEG"), encode(GREY, "HEIF"), photos.encode_10_bit_heif(GREY):
        assert measure_error(data, GREY).mean() < 1


@pytest.mark.parametrize("clean", [GREY, PICTURE], ids=["grey", "colour"])
@pytest.mark.parametrize("scale", SCALES)
def test_deep_samples_fill_the_8_bits(scale, clean):
    samples = SCALES[scale](clean)
    assert measure_error(encode_tiff(samples), clean).max() <= 1
    if samples.dtype == np.uint16:
        assert measure_error(imagecodecs.png_encode(samples), clean).max() <= 1


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lzw", "predictor": 2},
        {"compression": "deflate", "tile": (32, 32)},
        {"byteorder": ">"},
        {"bigtiff": True},
    ],
    ids=str,
)
def test_a_deep_tiff_in_any_layout(options):
    assert measure_error(encode_tiff(WIDE * 16, **options), PICTURE).max() <= 1


def test_a_deep_tiffs_tags_say_what_its_bands_are():
    planes = np.moveaxis(WIDE * 16, 2, 0).copy()
    separate = encode_tiff(planes, planarconfig="separate", photometric="rgb")
    assert measure_error(separate, PICTURE).max() <= 1
    with_infrared = encode_tiff(np.dstack([WIDE, WIDE_GREY]) * 16, extrasample="unspecified")
    assert measure_error(with_infrared, PICTURE).max() <= 1
    negative = encode_tiff(~(WIDE_GREY * 257), photometric="miniswhite")
    assert measure_error(negative, GREY).max() == 0


@pytest.mark.parametrize("scale", ["16-bit", "12-bit", "float"])
def test_a_picture_that_uses_most_of_its_scale_is_not_stretched(scale):
    dull = GREY // 3 * 2 + 40
    assert measure_error(encode_tiff(SCALES[scale](dull)), dull).max() <= 1


@pytest.mark.parametrize(
    ("scale", "marker", "shown"),
    [
        ("thermal", 0, 0),
        ("thermal", 65535, 255),
        ("celsius", -9999, 0),
        ("celsius", np.finfo(np.float32).min, 0),
        ("float", np.nan, 0),
        ("float", np.inf, 255),
    ],
)
def test_dead_pixels_and_missing_data_do_not_flatten_the_rest(scale, marker, shown):
    samples, want = SCALES[scale](GREY), GREY.copy()
    samples[16:48], want[16:48] = marker, shown
    assert measure_error(encode_tiff(samples), want).max() <= 1


@pytest.mark.parametrize(("value", "shown"), [(0, 0), (0.5, 128), (np.nan, 0), (-3, 0), (1e9, 255)])
def test_a_deep_picture_of_one_value(value, shown):
    assert (decode(encode_tiff(np.full((8, 8), value, np.float32))) == shown).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "HEIF", "AVIF", "16-bit", "float", "grey"])
def test_a_transparent_picture_is_laid_on_white(kind):
    colours = GREY[..., None] if kind == "grey" else PICTURE
    alpha = np.repeat(np.uint8([0, 128, 255]), 32)[None, :, None].repeat(64, 0)
    samples = np.dstack([colours, alpha])
    if kind == "float":
        data = encode_tiff(SCALES[kind](samples), extrasample="unassalpha")
    elif kind in ("16-bit", "grey"):
        data = imagecodecs.png_encode(SCALES["16-bit"](samples))
    else:
        data = encode(samples, kind)
    assert measure_error(data, 255 - (255 - colours) * (alpha / 255)).mean() < 1.5


@pytest.mark.parametrize(
    ("mode", "image_format", "key"),
    [("P", "PNG", 1), ("P", "GIF", 1), ("L", "PNG", 1), ("RGB", "PNG", (1, 1, 1))],
)
def test_a_transparent_colour_is_white(mode, image_format, key):
    image = Image.fromarray(np.uint8([[0, 1, 2]])).convert(mode)
    data = encode(image, image_format, transparency=key)
    assert decode(data)[0].tolist() == [[0] * 3, [255] * 3, [2] * 3]


def test_cmyk_follows_its_profile():
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    data = encode(cyan, "JPEG", icc_profile=photos.make_grey_ink_profile())
    assert np.abs(decode(data) - 119).max() <= 2  # L* = 50 is level 119 in sRGB.


@pytest.mark.parametrize("primaries", [photos.SRGB, photos.DISPLAY_P3, photos.ADOBE_RGB])
def test_the_profiles_of_phones_and_cameras_are_not_applied(primaries):
    data = encode(PICTURE, "PNG", icc_profile=photos.make_rgb_profile(primaries, 2.2))
    assert measure_error(data, PICTURE).max() == 0


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF", "deep TIFF"])
def test_a_photo_is_turned_upright_once(tmp_path, kind, orientation):
    clean = GREY if kind == "deep TIFF" else PICTURE
    stored = WIDE_GREY * 257 if kind == "deep TIFF" else PICTURE
    (path := tmp_path / "a").write_bytes(encode(stored, kind.split()[-1], orientation))
    upright = ImageOps.exif_transpose(Image.open(BytesIO(encode(clean, "PNG", orientation))))
    assert measure_error(path.read_bytes(), np.asarray(upright)).mean() < 2
    size, (transpose, *_), _ = inspect_image(path)
    assert (size[::-1] if transpose else size) == upright.size
    assert sorted(read_image_size(path)) == [64, 96]


@pytest.mark.parametrize(
    "data",
    [
        *(encode(Image.fromarray(PICTURE).convert(m), "PNG") for m in ("RGBA", "LA", "P", "1")),
        *(encode(SCALES[scale](GREY), "TIFF", 6) for scale in ("thermal", "float")),
        *(PHOTOS[kind]() for kind in ("jpeg", "progressive jpeg", "cmyk jpeg", "prophoto jpeg")),
        encode(GREY, "JPEG", 8),
    ],
    ids=lambda data: "{0.format}-{0.mode}".format(Image.open(BytesIO(data))),
)
def test_a_pil_image_gives_the_pixels_of_its_file(data):
    assert np.array_equal(from_pillow(Image.open(BytesIO(data))), decode(data))


@pytest.mark.parametrize("kind", ["TIFF", "deep TIFF", "GIF", "PNG", "WEBP"])
def test_further_pages_are_reported_once_for_a_folder(tmp_path, kind, caplog):
    first = WIDE_GREY * 257 if kind == "deep TIFF" else GREY
    data = encode(first, kind.split()[-1], save_all=True, append_images=[Image.fromarray(~first)])
    for name in "ab":
        assert np.abs(decode_image(data, tmp_path / name)[..., 0] - GREY.astype(int)).mean() < 2
    (message,) = caplog.messages
    assert message.startswith(f"{tmp_path / 'a'}: has several pages or frames")


@pytest.mark.parametrize("kind", [*PHOTOS, "deep TIFF", "PNG"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Truncated File")
def test_a_truncated_file_is_refused(kind):
    lossless = {"deep TIFF": encode(WIDE_GREY, "TIFF"), "PNG": encode(PICTURE, "PNG")}
    data = lossless.get(kind) or PHOTOS[kind]()
    for length in 0, 9, 100, len(data) // (3 if kind in ("motion photo", "gain map") else 2):
        with pytest.raises(dusknet.DusknetError, match=r"^photo: (cannot be decoded|is not an)"):
            decode(data[:length])


def test_a_pngs_orientation_may_follow_its_samples():
    data = encode(PICTURE, "PNG", 6)
    start, end = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
    moved = data[:start] + data[end:-12] + data[start:end] + data[-12:]
    assert measure_error(moved, np.rot90(PICTURE, -1)).max() == 0


def test_reading_heic_leaves_pillow_as_it_was(tmp_path):
    (path := tmp_path / "a.heic").write_bytes(encode(PICTURE, "HEIF"))
    program = (
        "import sys; from PIL import Image; from dusknet.formats.images import read_image;"
        "read_image(sys.argv[1]); assert '.heic' not in Image.registered_extensions()"
    )
    subprocess.run([sys.executable, "-c", program, path], check=True)


def test_a_file_and_its_bytes_give_the_same_pixels(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(encode(PICTURE, "JPEG", 6))
    assert np.array_equal(read_image(path), decode(path.read_bytes()))


def test_detecting_in_a_truncated_pil_image_names_the_file(project):
    Path("cut.png").write_bytes(Path("images/0.png").read_bytes()[:80])
    model = dusknet.load("net.cfg", "net.weights")
    with pytest.raises(dusknet.DusknetError, match=r"cut\.png: cannot be decoded"):
        model.detect(Image.open("cut.png"))
