"""The commands that train."""

from pathlib import Path
from typing import Any

from dusknet.errors import DusknetError
from dusknet.log import log
from dusknet.metrics.detection import MapOptions
from dusknet.tasks import adversarial as adversarial
from dusknet.tasks.adversarial import AdversarialOptions, NetworkFiles, StyleOptions
from dusknet.tasks.classifier import ClassifierTrainOptions, train_classifier
from dusknet.tasks.detector import DetectorTrainOptions, train_detector
from dusknet.tasks.text import TextOptions, train_on_text
from dusknet.training.callbacks.progress import choose_progress


def detector(data: str, cfg: str, weights: str | None = None, **flags: Any) -> None:
    scoring = {key: flags.pop(key) for key in ("thresh", "iou_thresh", "points") if key in flags}
    options = DetectorTrainOptions(map_options=MapOptions(**scoring), **flags)
    train_detector(data, cfg, _unless_spare(weights), options, choose_progress())


def classifier(data: str, cfg: str, weights: str | None = None, **flags: Any) -> None:
    train_classifier(
        data, cfg, _unless_spare(weights), ClassifierTrainOptions(**flags), choose_progress()
    )


def text(cfg: str, weights: str | None = None, **flags: Any) -> None:
    train_on_text(cfg, _unless_spare(weights), TextOptions(**flags), choose_progress())


def image_to_image(*words: str | None, **flags: Any) -> None:
    generator, discriminator = _networks(words, 2)
    options = AdversarialOptions(**flags)
    adversarial.train_image_to_image(generator, discriminator, options, choose_progress())


def from_noise(*words: str | None, **flags: Any) -> None:
    generator, discriminator = _networks(words, 2)
    options = AdversarialOptions(**flags)
    adversarial.train_from_noise(generator, discriminator, options, choose_progress())


def style(*words: str | None, **flags: Any) -> None:
    features, generator, discriminator = _networks(words, 3)
    options = StyleOptions(**flags)
    adversarial.train_style(features, generator, discriminator, options, choose_progress())


def _networks(words: tuple[str | None, ...], count: int) -> list[NetworkFiles]:
    """Each cfg with the weights after it. A word that ends in .cfg is never weights."""
    networks, rest = [], list(words)
    while rest and (cfg := rest.pop(0)):
        has_weights = rest and not (rest[0] or "").lower().endswith(".cfg")
        networks.append(NetworkFiles(cfg, _unless_spare(rest.pop(0)) if has_weights else None))
    if rest or len(networks) != count:
        raise DusknetError(f"expected {count} cfg files, each followed by its weights or by -")
    return networks


def _unless_spare(weights: str | None) -> str | None:
    if weights in ("0", "1") and not Path(weights).exists():  # old guides write `-clear 1`
        log.warning(f"spare words are ignored: {weights}")
        return None
    return weights
