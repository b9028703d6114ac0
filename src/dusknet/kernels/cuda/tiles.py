"""How a convolution is cut into warps and blocks. The thresholds come from sweeps on an H100."""

from typing import NamedTuple

from dusknet.kernels.cuda.driver import Chip
from dusknet.kernels.cuda.nvrtc import HOPPER

# In the smallest tiles, of 16 pixels by 32 filters, to a multiprocessor.
_BUSY, _CROWDED = 8, 40
_DEEP = 64  # words in a window, from which the products take longer than the epilogue
_WGMMA_WINDOWS = range(16, 145)  # words: enough to pay, and few enough to stay in registers


class Tile(NamedTuple):
    """tile.cuh describes these."""

    row_tiles: int
    groups: int
    run: int
    warps: int = 4
    ahead: int = 1
    resident: int = 1
    wgmma: bool = False

    @property
    def pixels(self) -> int:
        return 16 * self.row_tiles * self.warps

    @property
    def filters(self) -> int:
        return 32 * self.groups

    def blocks(self, pixels: int, filters: int, chip: Chip) -> int:
        """wgmma's blocks stay, and stride over the pixels."""
        down, across = -(-pixels // self.pixels), -(-filters // self.filters)
        fitting = max(chip.multiprocessors * self.resident // across, 1)
        return across * (min(down, fitting) if self.wgmma else down)


class Problem(NamedTuple):
    product: str
    pixels: int
    filters: int
    size: int
    words: int
    """To an input pixel."""
    signs_only: bool
    adds_residual: bool


def choose_tile(problem: Problem, chip: Chip) -> Tile:
    """Small problems wait for latency, so they get many warps that each load far ahead."""
    load = problem.pixels * problem.filters / (16 * 32 * chip.multiprocessors)
    window, run = problem.size**2 * problem.words, 4 if problem.words % 16 == 0 else 2
    if load < _BUSY:
        return Tile(1, 1, run, ahead=4, resident=2)
    if problem.filters <= 32:
        return Tile(2 if load < _CROWDED else 4, 1, run, resident=4)
    if load >= _CROWDED and _suits_wgmma(problem, window, chip):
        if window > 2 * _DEEP and problem.filters % 256 == 0:
            return Tile(1, 8, run, warps=8, wgmma=True)
        if problem.signs_only:
            return Tile(1, 4, run, warps=12, wgmma=True)
        if _DEEP <= window <= 2 * _DEEP:
            return Tile(1, 2, run, resident=4, wgmma=True)
    if load < _CROWDED or (problem.adds_residual and window < _DEEP):
        return Tile(1, 2, run, ahead=2, resident=4)
    return Tile(2, 2, run, ahead=2, resident=3) if window >= _DEEP else Tile(2, 2, run, resident=4)


def _suits_wgmma(problem: Problem, window: int, chip: Chip) -> bool:
    shaped = problem.size > 1 and window in _WGMMA_WINDOWS and problem.filters % 128 == 0
    return shaped and problem.product == "AND" and chip.capability == HOPPER
