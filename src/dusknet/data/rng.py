"""Random numbers that depend only on the seed, their purpose and a key such as the iteration.

There is thus no RNG state to save, and any rank can reproduce the numbers of any iteration.
"""

from contextlib import AbstractContextManager
from enum import IntEnum

import numpy as np
import torch


class RngStream(IntEnum):
    """The purpose of a random draw. These values are part of the seeds, so never change them."""

    BATCH = 0
    INPUT_SIZE = 1
    PIXEL_NOISE = 2
    LAYERS = 3
    GENERATOR_INPUT = 4
    SHUFFLE = 5
    REPLACEMENT = 6


def make_rng(seed: int, stream: RngStream, *key: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream, *key])


def reseed(device: torch.device, seed: int, stream: RngStream, *key: int) -> None:
    """Seed PyTorch's generator for `device`. This also affects CUDA graphs already captured."""
    number = int(np.random.SeedSequence([seed, stream, *key]).generate_state(1, np.uint64)[0])
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(number)
    elif device.type == "mps":
        torch.mps.manual_seed(number)
    else:
        torch.default_generator.manual_seed(number)


def preserve_generators(device: torch.device) -> AbstractContextManager[None]:
    """On exit, restore PyTorch's generators for the CPU and for this device."""
    if device.type == "cpu":
        return torch.random.fork_rng([], device_type="cpu")
    return torch.random.fork_rng([device], device_type=device.type)
