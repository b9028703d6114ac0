"""The learning rate of each iteration."""

import math
import random

from dusknet.model.settings import Settings


def compute_learning_rate(s: Settings, iteration: int) -> float:
    """Return an iteration's learning rate under the cfg's `policy`. Iterations count from 1."""
    if iteration < s.burn_in:
        return s.learning_rate * (iteration / s.burn_in) ** s.power
    match s.policy:
        case "constant":
            factor = 1.0
        case "step":
            factor = s.scale ** (iteration // s.step)
        case "steps":
            future = (i for i, step in enumerate(s.steps) if step > iteration)
            factor = math.prod(s.scales[: next(future, len(s.steps))])
        case "exp":
            factor = s.gamma**iteration
        case "poly":
            factor = max(0, 1 - iteration / max(1, s.max_batches)) ** s.power
        case "random":  # Seed with the iteration number, so that a run can be repeated.
            factor = random.Random(iteration).random() ** s.power
        case "sigmoid":
            factor = 1 / (1 + math.exp(min(700, s.gamma * (iteration - s.step))))
        case "sgdr":
            return _compute_sgdr_rate(s, iteration)
        case "linear" | "cosine":
            return _compute_annealed_rate(s, iteration)
    return s.learning_rate * factor


def _compute_annealed_rate(s: Settings, iteration: int) -> float:
    progress = min(1, (iteration - s.burn_in) / max(1, s.max_batches - s.burn_in))
    fraction = 1 - progress if s.policy == "linear" else (1 + math.cos(math.pi * progress)) / 2
    final = min(s.learning_rate_min, s.learning_rate)
    return final + fraction * (s.learning_rate - final)


def _compute_sgdr_rate(s: Settings, iteration: int) -> float:
    cycle = s.sgdr_cycle or max(1, s.max_batches)
    while iteration > cycle:
        iteration, cycle = iteration - cycle, cycle * s.sgdr_mult
    fraction = (1 + math.cos(math.pi * iteration / cycle)) / 2
    return s.learning_rate_min + fraction * (s.learning_rate - s.learning_rate_min)
