"""The [net] section: the input's shape and the training recipe."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from dusknet.formats.cfg import Section
from dusknet.formats.options import (
    Fraction,
    NonNegative,
    NonNegativeFloat,
    Positive,
    PositiveFloat,
    Range,
    UnsupportedInTraining,
)

Policy = Literal[
    "constant", "steps", "step", "poly", "exp", "sigmoid", "random", "sgdr", "linear", "cosine"
]

IGNORED_OPTIONS = (
    # These options tune the speed, memory use or log of Darknet's C code.
    *("optimized_memory", "workspace_size_limit_MB", "use_cuda_graph", "loss_scale"),
    "show_receptive_field",
    # These act only with `track`, `contrastive` or `adversarial_lr`. Training refuses those.
    *("augment_speed", "sequential_subdivisions", "seq_scales"),
    *("contrastive_jit_flip", "contrastive_color", "attention"),
    # Published cfg files have these options, but no fork uses them.
    *("max_epochs", "seen", "notruth"),
)
_MIXUP, _CUTMIX, _MOSAIC, _CUTMIX_AND_MOSAIC = range(1, 5)


@dataclass(frozen=True, kw_only=True)
class Settings:
    width: Positive
    height: Positive
    channels: Positive
    letter_box: bool = False
    time_steps: Positive = 1

    pretrained: str | None = None
    """Training with no weights starts from this safetensors file, or from `OWNER/NAME@COMMIT`."""
    pretrained_mean: tuple[float, ...] = ()
    """The mean that the pretrained backbone subtracts from each channel of its input."""
    pretrained_std: tuple[PositiveFloat, ...] = ()
    """The standard deviation by which it then divides. Both are folded into the first layer."""

    teacher: str | None = None
    """A model file whose scores, boxes and features the network learns to imitate."""
    binarize_after: Fraction = 0.0
    """Binary layers train with their real weights for this first fraction of `max_batches`."""

    batch: Positive = 1
    """The number of inputs per iteration. dusknet multiplies the cfg's value by `time_steps`."""
    subdivisions: Positive = 1
    max_batches: NonNegative = 0
    max_chart_loss: PositiveFloat = 20.0

    learning_rate: NonNegativeFloat = 0.001
    momentum: NonNegativeFloat = 0.9
    decay: NonNegativeFloat = 0.0001
    adam: bool = False
    adamw: bool = False
    """Adam with decoupled weight decay, as in PyTorch. Biases and batch norm do not decay."""
    B1: NonNegativeFloat = 0.9
    B2: NonNegativeFloat = 0.999
    eps: PositiveFloat = 1e-6
    clip_norm: NonNegativeFloat = 0.0
    """The limit on the norm of the batch's mean gradient. 0 means no limit."""
    bn_momentum: Fraction = 0.01
    """The weight of each subdivision in batch norm's running statistics."""
    ema_alpha: Fraction = 0.0
    """The decay of Darknet's moving average of the weights, which is saved in a separate file."""
    ema_decay: Fraction = 0.0
    """The decay of a moving average that is validated and saved in place of the weights."""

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
    mixup: Annotated[int, Range(0, most=4)] = 0
    """1 blends two images. 2 means `cutmix=1`, 3 means `mosaic=1`, and 4 is cutmix plus mosaic."""
    close_mosaic: Fraction = 0.0
    """Turns a detector's mosaic and mixup off for this last fraction of `max_batches`."""
    zoom: Fraction | None = None
    """Zooms a detector's images by 1 ± `zoom` in place of `jitter` and `resize`. It is below 1."""
    stretch: NonNegativeFloat = 0.0
    """With `zoom`, multiplies or divides each image's size and sides by up to 1 + `stretch`."""
    mixup_prob: Fraction = 0.0
    """With `zoom`, the probability that a training image is blended with a second one."""
    blur: NonNegative = 0
    gaussian_noise: NonNegative = 0
    resize_step: Positive = 32

    # The remaining options apply only to classifiers and adversarial networks.
    min_crop: Positive | None = None
    max_crop: Positive | None = None
    min_ratio: PositiveFloat | None = None
    """Overrides `min_crop` with this multiple of the network's width."""
    max_ratio: PositiveFloat | None = None
    """Overrides `max_crop` with this multiple of the network's width."""
    angle: NonNegativeFloat = 0.0
    aspect: PositiveFloat = 1.0
    center: bool = False
    cutmix: bool = False
    label_smooth_eps: Fraction = 0.0

    @property
    def crop_range(self) -> tuple[int, int]:
        """The range of lengths to which an image's short side is scaled before cropping."""
        low = self.min_ratio * self.width if self.min_ratio else self.min_crop or self.width
        high = self.max_ratio * self.width if self.max_ratio else self.max_crop or 2 * self.width
        return max(1, int(min(low, high))), max(1, int(max(low, high)))

    @property
    def first_binary_iteration(self) -> int:
        """The number of iterations after which `binarize_after` lets weights be binarised."""
        return round(self.binarize_after * self.max_batches)

    def is_mosaic_closed(self, iteration: int) -> bool:
        """Return whether `close_mosaic` applies to this iteration. The first iteration is 1."""
        closed = round(self.close_mosaic * self.max_batches)
        return closed > 0 and iteration > self.max_batches - closed


@dataclass(frozen=True, kw_only=True)
class _FlatInput:
    inputs: Positive | None = None
    """The length of an input vector. It replaces `width`, `height` and `channels`."""


@dataclass(frozen=True, kw_only=True)
class _UnsupportedSettings:
    track: UnsupportedInTraining[bool] = False
    contrastive: UnsupportedInTraining[bool] = False
    unsupervised: UnsupportedInTraining[bool] = False
    adversarial_lr: UnsupportedInTraining[float] = 0
    dynamic_minibatch: UnsupportedInTraining[bool] = False
    # `try_fix_nan` is refused rather than ignored, because in Darknet it clips the deltas too.
    try_fix_nan: UnsupportedInTraining[bool] = False
    weights_reject_freq: UnsupportedInTraining[int] = 0
    equidistant_point: UnsupportedInTraining[int] = 0
    badlabels_rejection_percentage: UnsupportedInTraining[float] = 0
    num_sigmas_reject_badlabels: UnsupportedInTraining[float] = 0
    clip: UnsupportedInTraining[float] = 0
    random: UnsupportedInTraining[float] = 0


def read_settings(section: Section) -> Settings:
    if section.name not in ("net", "network"):
        raise section.make_error(f"the first section must be [net], not [{section.name}]")
    inputs = section.read(_FlatInput).inputs
    flat = inputs and "width" not in section.values
    shape = {"width": 1, "height": 1, "channels": inputs} if flat else {}
    settings = _resolve_mixup(section.read(Settings, **shape))
    section.read(_UnsupportedSettings)
    section.warn_of_unread(ignored=IGNORED_OPTIONS)
    if settings.policy == "steps" and not 0 < len(settings.steps) <= len(settings.scales):
        raise section.make_error("policy=steps needs steps=, and one of scales= for each", "policy")
    if settings.zoom == 1:
        raise section.make_error("zoom must be below 1, or images could shrink to nothing", "zoom")
    for first, second in ("adam", "adamw"), ("ema_alpha", "ema_decay"):
        if getattr(settings, first) and getattr(settings, second):
            raise section.make_error(f"{first} and {second} cannot both be set", second)

    # Round the batch so that it splits into `subdivisions` equal, non-empty micro-batches.
    batch = max(1, settings.batch // settings.subdivisions) * settings.subdivisions
    if batch != settings.batch:
        section.warn(
            f"subdivisions={settings.subdivisions} does not divide batch={settings.batch}, "
            f"so a training batch is {batch} images",
            "subdivisions",
        )
    return replace(settings, batch=batch * settings.time_steps)


def _resolve_mixup(settings: Settings) -> Settings:
    """Turn the `mixup` number into flags. The number is ignored if `cutmix` or `mosaic` is set."""
    mode = settings.mixup
    if settings.cutmix or settings.mosaic:
        return replace(settings, mixup=0)
    return replace(
        settings,
        mixup=int(mode == _MIXUP),
        cutmix=mode in (_CUTMIX, _CUTMIX_AND_MOSAIC),
        mosaic=mode in (_MOSAIC, _CUTMIX_AND_MOSAIC),
    )
