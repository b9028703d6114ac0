import numpy as np
import pytest

from dusknet import darknet

COLOURS = {"cat": (200, 100, 50)}


@pytest.mark.parametrize("channels", [(), (3,), (4,)])
def test_a_box_is_outlined_in_place_with_its_caption_above(channels):
    image = np.zeros((80, 160, *channels), np.uint8)
    assert darknet.draw_boxes([("cat", "87.5", (40, 50, 40, 20))], image, COLOURS) is image
    colours = np.atleast_3d(image)[..., :3]
    drawn = colours.any(2)
    assert (colours[drawn] == COLOURS["cat"][: colours.shape[2]]).all()
    outline = np.zeros_like(drawn)
    outline[40:61, 20:61] = True
    outline[41:60, 21:60] = False
    assert np.array_equal(drawn[40:], outline[40:])
    assert drawn[20:40, 20:100].sum() == drawn[:40].sum() > 100


@pytest.mark.parametrize("centre", [(0, 0), (-15, 25), (160, 80), (-200, -200), (900, 40)])
def test_what_leaves_the_image_is_cut_off(centre):
    whole, part = np.zeros((700, 1400, 3), np.uint8), np.zeros((80, 160, 3), np.uint8)
    darknet.draw_boxes([("cat", 5, (centre[0] + 300, centre[1] + 300, 40, 20))], whole, COLOURS)
    darknet.draw_boxes([("cat", 5, (*centre, 40, 20))], part, COLOURS)
    assert np.array_equal(part, whole[300:380, 300:460])
