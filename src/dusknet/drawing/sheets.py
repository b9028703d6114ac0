"""Many pictures as one."""

from collections.abc import Sequence

from PIL import Image

_GAP = 2


def tile_pictures(pictures: Sequence[Image.Image], columns: int) -> Image.Image:
    width, height = (max(each.size[axis] for each in pictures) + _GAP for axis in (0, 1))
    rows = -(-len(pictures) // columns)
    sheet = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP), "white")
    for number, picture in enumerate(pictures):
        row, column = divmod(number, columns)
        sheet.paste(picture, (_GAP + column * width, _GAP + row * height))
    return sheet
