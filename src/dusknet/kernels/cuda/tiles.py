"""How a convolution is cut into warps and blocks."""

from typing import NamedTuple


class Tile(NamedTuple):
    """convolve.cu describes these."""

    row_tiles: int
    groups: int
    down: int
    across: int
    run: int
    ahead: int
    resident: int

    @property
    def pixels(self) -> int:
        return 16 * self.row_tiles * self.down

    @property
    def filters(self) -> int:
        return 32 * self.groups * self.across

    def blocks(self, pixels: int, filters: int) -> int:
        return -(-pixels // self.pixels) * -(-filters // self.filters)


def choose_tile(pixels: int, filters: int, words: int, size: int, multiprocessors: int) -> Tile:
    """The largest tile that still fills the chip. `words` is the length of an input pixel."""
    run = 4 if words % 16 == 0 else 2
    large = Tile(2, 2 if filters > 32 else 1, 4, 1, run, 1, 4)
    if large.blocks(pixels, filters) >= multiprocessors:
        return large
    return Tile(1, 1, 4, 1, run, 4, 2)
