"""Randomness that depends on the seed and on what it is for, and not on what was drawn before.

So a run has no generator state to save, and any process can draw any part of any iteration.
"""

from enum import IntEnum

import numpy as np
import torch


class Purpose(IntEnum):
    BATCH = 0
    INPUT_SIZE = 1
    PIXEL_NOISE = 2
    LAYERS = 3
    GENERATOR_INPUT = 4
    SHUFFLE = 5


def numpy_generator(seed: int, purpose: Purpose, *place: int) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, *place])


def reseed(device: torch.device, seed: int, purpose: Purpose, *place: int) -> None:
    """Seed PyTorch's generator for that device. A CUDA graph reads it anew at each replay."""
    number = int(np.random.SeedSequence([seed, purpose, *place]).generate_state(1, np.uint64)[0])
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(number)
    elif device.type == "mps":
        torch.mps.manual_seed(number)
    else:
        torch.default_generator.manual_seed(number)
