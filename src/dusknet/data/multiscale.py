"""The input size of each iteration under `random=`."""

import math

from dusknet.data.chance import RngStream, make_rng
from dusknet.data.plan import sample_scales
from dusknet.settings import Settings

_ITERATIONS_A_SIZE = 10
_FINAL_ITERATIONS = 100
_DEFAULT_RANGE = 1.4


class InputSizes:
    def __init__(self, settings: Settings, random: float, seed: int, first_iteration: int) -> None:
        self._settings, self._seed, self._first = settings, seed, first_iteration
        self._range = _DEFAULT_RANGE if random == 1 else random
        self._nominal = settings.width, settings.height
        self.largest = self._scaled(max(self._range, 1 / self._range)) if random else self._nominal

    def __call__(self, iteration: int) -> tuple[int, int]:
        """Width and height. The largest comes first, to run out of memory at once if at all."""
        period, into_period = divmod(iteration - self._first, _ITERATIONS_A_SIZE)
        ending = iteration - into_period > self._settings.max_batches - _FINAL_ITERATIONS
        if not self._range or period == 0 or ending:
            return self.largest
        rng = make_rng(self._seed, RngStream.INPUT_SIZE, period)
        (scale,) = sample_scales(rng, self._range, 1)
        size = self._scaled(scale)
        grew = any(side > nominal for side, nominal in zip(size, self._nominal, strict=True))
        return self._nominal if scale < 1 and grew else size

    def _scaled(self, scale: float) -> tuple[int, int]:
        step = self._settings.resize_step
        width, height = (math.floor(scale * side / step + 1.5) * step for side in self._nominal)
        return width, height
