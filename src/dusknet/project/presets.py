"""The networks that a project can start from: presets, cfg files, and timm's backbones."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from dusknet.errors import DusknetError, suggest_spelling
from dusknet.formats.cfg import CfgText, parse_cfg
from dusknet.formats.reading import read_text
from dusknet.formats.writing import write_text
from dusknet.formats.zoo import resolve_model
from dusknet.log import log
from dusknet.model.pretrained import Checkpoint, download_checkpoint, read_checkpoint
from dusknet.project.import_backbone import CfgBuilder, format_section, import_backbone

_PRETRAINED_PRESETS = "nano", "small", "large", "binary"
PRESETS = *_PRETRAINED_PRESETS, "tiny", "tiny_xnor", "classifier"
_PRESET_FOLDER = Path(__file__).parents[1] / "cfg"
_STRIDES = 8, 16, 32
_CLASSES = 80
_RECIPE = {
    "max_batches": 2900, "adamw": 1, "learning_rate": 0.003, "decay": 0.05, "policy": "linear",
    "burn_in": 100, "power": 1, "clip_norm": 10, "ema_decay": 0.999, "bn_momentum": 0.1,
    "mosaic": 1, "zoom": 0.65, "stretch": 0.2, "mixup_prob": 0.25, "close_mosaic": 0.1,
    "hue": 0.015, "saturation": 1.5, "exposure": 1.4,
}  # fmt: skip
# The recipe's learning rate suits filters with this standard deviation. The filters of timm's A1
# ResNets have twice as much.
_FULL_RATE_DEVIATION, _MAX_RATE_FACTOR = 0.12, 2
# A classifier changes these options of the detector's recipe. None removes an option.
_CLASSIFIER_RECIPE = {
    "batch": 64, "width": 224, "height": 224, "learning_rate": 0.0015,
    "min_ratio": 0.85, "max_ratio": 1.15, "aspect": 0.85, "hue": 0.05,
    "cutmix": 1, "label_smooth_eps": 0.1, "max_chart_loss": 5,
    "letter_box": None, "mosaic": None, "zoom": None, "stretch": None, "mixup_prob": None,
    "close_mosaic": None,
}  # fmt: skip


def has_pretrained_backbone(name: str) -> bool:
    """Return whether `name` is a preset or `timm/NAME` that serves detectors and classifiers."""
    return name in _PRETRAINED_PRESETS or _is_timm_name(name)


@contextmanager
def open_template(name: str, *, as_classifier: bool = False) -> Iterator[Path]:
    """Yield the file that `name` stands for: a preset, a path, a published model or `timm/NAME`.

    With `as_classifier`, the cfg has a classifier in place of its neck and heads.
    """
    path = _PRESET_FOLDER / f"{name}.cfg" if name in PRESETS else Path(resolve_model(name))
    if not (path.exists() or _is_timm_name(name)):
        hint = suggest_spelling(name, PRESETS) or f"; the presets are {', '.join(PRESETS)}"
        raise DusknetError(f"is neither a file nor a preset{hint}", name)
    if path.exists() and not as_classifier:
        yield path
        return
    text = read_text(path) if path.exists() else make_timm_detector(name)
    with TemporaryDirectory() as scratch:
        path = Path(scratch, f"{Path(name).name}.cfg")
        write_text(path, _convert_to_classifier(text) if as_classifier else text)
        yield path


def _is_timm_name(name: str) -> bool:
    return name.startswith("timm/") and not name.endswith(".cfg") and not Path(name).exists()


def _convert_to_classifier(detector: str) -> str:
    """Keep a detector's backbone and the comment on its licence, and append a classifier."""
    net, *layers = parse_cfg(detector, "")
    convolutions = (each for each in layers if each.name == "convolutional")
    neck = next(each for each in convolutions if "pretrained" not in each.values)
    lines = detector.splitlines()
    backbone = CfgText("\n".join(lines[: (neck.line or 0) - 1]))
    backbone.set(net, **_CLASSIFIER_RECIPE)
    head = CfgBuilder()
    head.add("avgpool")
    head.add("convolutional", filters=2, size=1, stride=1, pad=1, activation="linear")
    head.add("softmax")
    header = f"# A classifier on a pretrained backbone.\n{lines[1]}\n\n"
    return f"{header}[net]{str(backbone).partition('[net]')[2]}\n{head}"


def make_timm_detector(name: str, *, size: int = 640, neck_width: int = 128) -> str:
    """Return the cfg of a detector on the backbone `timm/NAME`, pinned to its latest weights."""
    try:
        import timm
    except (ImportError, RuntimeError) as error:  # A mismatched torchvision gives a RuntimeError.
        cause = f"needs timm, which cannot be imported ({error}); pip install 'dusknet[timm]'"
        raise DusknetError(cause, name) from None
    try:
        backbone = timm.create_model(name.removeprefix("timm/"), features_only=True)
    except (RuntimeError, ValueError) as error:
        raise DusknetError(f"timm cannot build this backbone: {error}", name) from None
    about = backbone.pretrained_cfg
    try:
        if not (repository := about.get("hf_hub_id")):
            raise DusknetError("has no pretrained weights on Hugging Face")
        checkpoint = download_checkpoint(repository)
        tensors = read_checkpoint(checkpoint)
        cfg, features = import_backbone(backbone, tensors)
        _scale_backbone_rate(cfg, tensors)
        add_neck_and_heads(cfg, features, neck_width)
    except DusknetError as error:
        raise DusknetError(str(error), name) from error
    if any(options.get("activation") == "relu6" for _, options in cfg.layers):
        log.warning(f"{name} uses relu6, which the C Darknet computes only on a GPU")
    net = {
        "pretrained": f"{repository}@{checkpoint.parent.name}",  # The cache's folder is the commit.
        "pretrained_mean": tuple(about["mean"]),
        "pretrained_std": tuple(about["std"]),
        "batch": 16,
        "subdivisions": 1,
        "width": size,
        "height": size,
        "channels": 3,
        "letter_box": 1,
        **_RECIPE,
    }
    header = (
        f"# A detector on the pretrained backbone {repository}.\n"
        f"# The licence of the backbone's weights is {about.get('license') or 'not stated'}.\n"
        f"# Layers 0 to {features[_STRIDES[-1]]} are the backbone. A PAN of {neck_width} channels "
        "and three heads follow.\n"
    )
    return "\n".join([header, format_section("net", net), str(cfg)])


def _scale_backbone_rate(cfg: CfgBuilder, checkpoint: Checkpoint) -> None:
    """Scale the backbone's learning rate by the size of its weights.

    Adam's steps have the same size whatever the weights are, so they would erase small weights.
    """
    deviation = median(float(each.std()) for each in checkpoint.values() if each.dim() == 4)
    factor = min(deviation / _FULL_RATE_DEVIATION, _MAX_RATE_FACTOR)
    for _, options in cfg.layers:
        if "pretrained" in options:
            options["learning_rate"] = f"{factor:.1g}"


def add_neck_and_heads(
    cfg: CfgBuilder, features: dict[int, int], width: int, *, deep: bool = True
) -> None:
    """Append a path aggregation network (PAN) of `width` channels, and a head for each stride.

    `features` maps a stride to the backbone's layer that has it. With `deep`, each 3x3 convolution
    of stride 1 is followed by a second one, with a shortcut around that.
    """
    if not features.keys() >= set(_STRIDES):
        raise DusknetError(f"has features at the strides {tuple(features)}, not at {_STRIDES}")
    conv = partial(_add_convolution, cfg, filters=width)

    def merge(*sources: int) -> int:
        return _add_block(cfg, conv(cfg.route(*sources), size=1), width, deep)

    # Spatial pyramid pooling widens the receptive field of the coarsest features.
    pyramid = [conv(features[32], size=1)]
    pyramid += [cfg.add("maxpool", size=5, stride=1) for _ in range(3)]
    levels = {32: conv(cfg.route(*pyramid), size=1)}
    for stride in 16, 8:
        coarser = cfg.add("upsample", levels[2 * stride], stride=2)
        levels[stride] = merge(coarser, conv(features[stride], size=1))
    for stride in 16, 32:
        levels[stride] = merge(conv(levels[stride // 2], size=3, stride=2), levels[stride])
    for mask, stride in enumerate(_STRIDES):
        _add_head(cfg, levels[stride], mask, max(64, width // 2), deep)


def _add_head(cfg: CfgBuilder, source: int, mask: int, width: int, deep: bool) -> None:
    """Append a branch for the box, a branch for objectness and the classes, and their [yolo]."""
    branches = []
    for outputs in 4, 1 + _CLASSES:
        _add_block(cfg, source, width, deep)
        linear = {"filters": outputs, "size": 1, "stride": 1, "pad": 1, "activation": "linear"}
        branches.append(cfg.add("convolutional", **linear))
    cfg.add(
        "yolo",
        cfg.route(*branches),
        mask=mask,
        # A head has one anchor, four strides wide, and a cell reaches centres four cells away.
        anchors=", ".join(f"{4 * stride},{4 * stride}" for stride in _STRIDES),
        classes=_CLASSES,
        num=len(_STRIDES),
        scale_x_y=8,
        assigner="task_aligned",
    )


def _add_block(cfg: CfgBuilder, source: int, filters: int, deep: bool) -> int:
    first = _add_convolution(cfg, source, filters, size=3)
    if not deep:
        return first
    _add_convolution(cfg, first, filters, size=3)
    return cfg.add("shortcut", **{"from": first}, activation="linear")


def _add_convolution(cfg: CfgBuilder, source: int, filters: int, size: int, stride: int = 1) -> int:
    shape = {"filters": filters, "size": size, "stride": stride, "pad": 1}
    return cfg.add("convolutional", source, batch_normalize=1, **shape, activation="swish")
