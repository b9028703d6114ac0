import numpy as np
import pytest
from PIL import Image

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
