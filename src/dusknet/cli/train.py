"""The training commands: `train`, and those of `detector`, `classifier`, `rnn` and `lsd`."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from dusknet.api.train_dataset import train_on_dataset
from dusknet.cli.parsing import quote_for_shell
from dusknet.errors import DusknetError
from dusknet.log import log
from dusknet.metrics.detection import MapOptions
from dusknet.project.recipe import RecipeOptions
from dusknet.tasks import adversarial
from dusknet.tasks.adversarial import AdversarialOptions, NetworkFiles, StyleOptions
from dusknet.tasks.base import TrainOptions
from dusknet.tasks.classifier import ClassifierTrainOptions, train_classifier
from dusknet.tasks.detector import DetectorTrainOptions, train_detector
from dusknet.tasks.text import TextOptions, train_on_text
from dusknet.training.callbacks.progress import choose_progress


def run_on_dataset(data: str, *, out: str | None = None, **flags: Any) -> None:
    given = [each.name for each in fields(RecipeOptions) if each.name in flags]
    wanted = RecipeOptions(**{name: flags.pop(name) for name in given})
    model = train_on_dataset(data, out, wanted, TrainOptions(**flags), choose_progress(brief=True))
    if os.environ.get("RANK", "0") == "0":
        print(f"\nNext:\n  dusknet predict {quote_for_shell(model)} PHOTOS")


def run_detector(data: str, cfg: str, weights: str | None = None, **flags: Any) -> None:
    map_flags = {key: flags.pop(key) for key in ("thresh", "iou_thresh", "points") if key in flags}
    options = DetectorTrainOptions(map_options=MapOptions(**map_flags), **flags)
    train_detector(data, cfg, _ignore_clear_value(weights), options, choose_progress())


def run_classifier(data: str, cfg: str, weights: str | None = None, **flags: Any) -> None:
    options = ClassifierTrainOptions(**flags)
    train_classifier(data, cfg, _ignore_clear_value(weights), options, choose_progress())


def run_text(cfg: str, weights: str | None = None, **flags: Any) -> None:
    train_on_text(cfg, _ignore_clear_value(weights), TextOptions(**flags), choose_progress())


def run_image_to_image(*words: str | None, **flags: Any) -> None:
    generator, discriminator = _pair_with_weights(words, 2)
    options = AdversarialOptions(**flags)
    adversarial.train_image_to_image(generator, discriminator, options, choose_progress())


def run_from_noise(*words: str | None, **flags: Any) -> None:
    generator, discriminator = _pair_with_weights(words, 2)
    options = AdversarialOptions(**flags)
    adversarial.train_from_noise(generator, discriminator, options, choose_progress())


def run_style(*words: str | None, **flags: Any) -> None:
    features, generator, discriminator = _pair_with_weights(words, 3)
    options = StyleOptions(**flags)
    adversarial.train_style(features, generator, discriminator, options, choose_progress())


def _pair_with_weights(words: tuple[str | None, ...], count: int) -> list[NetworkFiles]:
    """Pair each cfg argument with the next one, its weights, unless that ends in .cfg too."""
    networks, rest = [], list(words)
    while rest and (cfg := rest.pop(0)):
        has_weights = rest and not (rest[0] or "").lower().endswith(".cfg")
        networks.append(
            NetworkFiles(cfg, _ignore_clear_value(rest.pop(0)) if has_weights else None)
        )
    if rest or len(networks) != count:
        raise DusknetError(f"expected {count} cfg files, each followed by its weights or by -")
    return networks


def _ignore_clear_value(weights: str | None) -> str | None:
    """Return `weights`, or None if it is really the 1 of `-clear 1`. -clear takes no value."""
    if weights in ("0", "1") and not Path(weights).exists():
        log.warning(f"spare words are ignored: {weights}")
        return None
    return weights
