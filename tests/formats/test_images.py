import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import dusknet
from dusknet.formats.images import from_pillow, read_image


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1", "I;16"])
def test_both_decoders_read_a_png_alike(tmp_path, mode):
    noise = np.random.default_rng(0).integers(2**16, size=(9, 7, 4), dtype=np.uint16)
    deep = mode == "I;16"
    image = Image.fromarray(noise[..., 0]) if deep else Image.fromarray(noise.astype(np.uint8))
    image.convert(mode).save(tmp_path / "a.png")
    assert np.array_equal(
        read_image(tmp_path / "a.png"), from_pillow(Image.open(tmp_path / "a.png"))
    )


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_the_exif_tag_turns_an_image(tmp_path, suffix, orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    noise = np.random.default_rng(0).integers(256, size=(8, 16, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path := tmp_path / f"a.{suffix}", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(path)), int)
    assert np.abs(read_image(path) - upright).max() <= 2
    assert np.array_equal(from_pillow(Image.open(path)), upright)


def test_detecting_in_a_truncated_pil_image_names_the_file(project):
    (project / "cut.png").write_bytes((project / "images/0.png").read_bytes()[:80])
    model = dusknet.load("net.cfg", "net.weights")
    with pytest.raises(dusknet.DusknetError, match=r"cut\.png: cannot be decoded"):
        model.detect(Image.open("cut.png"))
