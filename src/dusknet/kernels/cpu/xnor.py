"""Direct convolution of signs, a tile of some pixels by 32 filters at a time.

Each word of a pixel's window is broadcast against that tap of the 32 filters, so a tile's counts
stay in registers from its first tap to its epilogue, and a pixel's signs come out as one word.
"""

from typing import Any

import numpy as np
from numba import carray

from dusknet.kernels.cpu.epilogue import JOB, Job, finish, store_signs
from dusknet.kernels.cpu.jobs import helper, kernel, share_of
from dusknet.kernels.cpu.strips import TILE, Strip, locate, strip_at, strip_count
from dusknet.kernels.cpu.vectors import (
    COUNTS_BITS,
    LANES,
    at_least,
    count_bits,
    load,
    on_stack,
    pointer,
    prefetch,
    splat,
    to_floats,
)


@kernel
def convolve(address: Any, share: int, shares: int, scratch: int) -> None:
    job: Job = carray(address, 1, JOB)[0]
    strip, groups, count = strip_at(scratch), -(-job.filters // LANES), 0
    for item in share_of(strip_count(job) * groups, share, shares):
        if item % groups == 0 or count == 0:
            count = locate(job, strip, item // groups)
        _convolve_strip(job, strip, count, item % groups)


@helper
def _convolve_strip(job: Job, strip: Strip, count: int, group: int) -> None:
    offsets, zeros = pointer(job.offsets, np.intp), splat(np.int32(0))
    weights = pointer(job.weights + 4 * LANES * job.taps * group, np.int32)
    table, kinds = pointer(job.table + 4 * LANES * group, np.int32), pointer(job.kinds, np.int32)
    ones, twos, misses = on_stack(TILE, zeros), on_stack(TILE, zeros), on_stack(TILE, zeros)
    counts = on_stack(TILE, zeros)
    # Where counting bits takes several instructions, a carry-save adder halves the counts.
    pairs = 0 if COUNTS_BITS else job.taps // 2

    def differences(pixel: int, tap: int) -> Any:
        word = pointer(strip.windows[pixel], np.int32)[offsets[tap]]
        return splat(word) ^ load(weights, LANES * tap)

    for start in range(0, count, TILE):
        if job.residual.origin:
            for pixel in range(start, min(start + TILE, count)):
                at = strip.residual[pixel] + LANES * group
                prefetch(pointer(job.residual.origin, np.float32), at)
                prefetch(pointer(job.residual.origin, np.float32), at + LANES // 2)
        for pixel in range(TILE):
            ones[pixel] = twos[pixel] = zeros
        for pair in range(pairs):
            for pixel in range(TILE):
                first = differences(start + pixel, 2 * pair)
                second = differences(start + pixel, 2 * pair + 1)
                either = ones[pixel] ^ first
                twos[pixel] = twos[pixel] + count_bits(ones[pixel] & first | either & second)
                ones[pixel] = either ^ second
        for pixel in range(TILE):
            counts[pixel] = twos[pixel] + twos[pixel] + count_bits(ones[pixel])
        for tap in range(2 * pairs, job.taps):
            for pixel in range(TILE):
                counts[pixel] = counts[pixel] + count_bits(differences(start + pixel, tap))
        for pixel in range(TILE):  # `counts` would leave its registers if a variable indexed it
            misses[pixel] = counts[pixel]

        for i in range(start, min(start + TILE, count)):
            entries, missed = load(table, kinds[strip.numbers[i]]), misses[i - start]
            if job.floats.origin or job.residual.origin:
                sums = to_floats(entries - missed - missed)
                finish(job, strip.residual[i], strip.floats[i], strip.signs[i], group, sums)
            else:
                store_signs(job, strip.signs[i], group, at_least(entries, missed))
