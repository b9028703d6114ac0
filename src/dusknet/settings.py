"""The [net] section: the input's shape and the training recipe."""

from dataclasses import dataclass, replace
from typing import Literal

from dusknet.formats.cfg import Section
from dusknet.formats.options import Fraction, NonNegative, NonNegativeFloat, Positive, PositiveFloat

Policy = Literal["constant", "steps", "step", "poly", "exp", "sigmoid", "random", "sgdr"]

# These tune Darknet's C code, or are read by no fork.
_IGNORED = (
    *("optimized_memory", "workspace_size_limit_MB", "use_cuda_graph", "loss_scale"),
    *("dynamic_minibatch", "try_fix_nan", "max_epochs", "seen"),
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    width: Positive
    height: Positive
    channels: Positive
    letter_box: bool = False
    time_steps: Positive = 1

    batch: Positive = 1
    """Is multiplied by `time_steps` as it is read, to give the inputs of one iteration."""
    subdivisions: Positive = 1
    max_batches: NonNegative = 0
    max_chart_loss: PositiveFloat = 20.0

    learning_rate: NonNegativeFloat = 0.001
    momentum: NonNegativeFloat = 0.9
    decay: NonNegativeFloat = 0.0001
    adam: bool = False
    B1: NonNegativeFloat = 0.9
    B2: NonNegativeFloat = 0.999
    eps: PositiveFloat = 1e-6
    ema_alpha: Fraction = 0.0
    """Keep a moving average of the weights, in which each iteration keeps this much of it."""

    policy: Policy = "constant"
    burn_in: NonNegative = 0
    power: NonNegativeFloat = 4.0
    steps: tuple[int, ...] = ()
    scales: tuple[float, ...] = ()
    step: Positive = 1
    scale: float = 1.0
    gamma: float = 1.0
    sgdr_cycle: Positive | None = None
    sgdr_mult: Positive = 2
    learning_rate_min: NonNegativeFloat = 1e-5

    saturation: PositiveFloat = 1.0
    exposure: PositiveFloat = 1.0
    hue: float = 0.0
    flip: bool = True
    mosaic: bool = False
    mosaic_bound: bool = False
    mixup: bool = False
    blur: NonNegative = 0
    gaussian_noise: NonNegative = 0
    resize_step: Positive = 32

    # For classifiers and adversarial networks alone.
    min_crop: Positive | None = None
    max_crop: Positive | None = None
    angle: NonNegativeFloat = 0.0
    aspect: PositiveFloat = 1.0
    center: bool = False
    cutmix: bool = False
    label_smooth_eps: Fraction = 0.0

    @property
    def crop_range(self) -> tuple[int, int]:
        """The least and the most that an image's short side is scaled to, before it is cropped."""
        least, most = sorted((self.min_crop or self.width, self.max_crop or 2 * self.width))
        return least, most


@dataclass(frozen=True, kw_only=True)
class _FlatInput:
    inputs: Positive | None = None
    """In place of `width`, `height` and `channels`: so many channels of one pixel."""


def read_settings(section: Section) -> Settings:
    if section.name not in ("net", "network"):
        raise section.error(f"the first section must be [net], not [{section.name}]")
    inputs = section.read(_FlatInput).inputs
    flat = inputs and "width" not in section.values
    shape = {"width": 1, "height": 1, "channels": inputs} if flat else {}
    settings = section.read(Settings, **shape)
    section.warn_of_unread(ignored=_IGNORED)
    if settings.policy == "steps" and not 0 < len(settings.steps) <= len(settings.scales):
        raise section.error("policy=steps needs steps=, and one of scales= for each", "policy")

    # Every pass holds the same number of images, and at least one.
    batch = max(1, settings.batch // settings.subdivisions) * settings.subdivisions
    if batch != settings.batch:
        section.warn(
            f"subdivisions={settings.subdivisions} does not divide batch={settings.batch}, "
            f"so a training batch is {batch} images",
            "subdivisions",
        )
    return replace(settings, batch=batch * settings.time_steps)
