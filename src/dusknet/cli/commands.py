"""Every command, declared once. Their code is imported only when it runs: --help needs no torch."""

from dataclasses import dataclass

from dusknet.cli.flags import DEVICE_FLAGS

_NETWORK = (*DEVICE_FLAGS, "precision", "dialect")
_MODEL = (*_NETWORK, "xnor_padding")
_DETECTING = ("thresh", "ext_output", "letter_box", "out", "save_labels", *_MODEL)


@dataclass(frozen=True)
class Command:
    arguments: str
    summary: str
    function: str
    """`module.function` within this package. It takes the arguments, then the flags by name."""
    flags: tuple[str, ...] = ()


COMMANDS = {
    "quickstart": Command(
        "[FOLDER]",
        "draw a small data set, train on it and score it; needs no download",
        "quickstart.quickstart",
        ("seed", *DEVICE_FLAGS, "precision"),
    ),
    "detector train": Command(
        "DATA CFG [WEIGHTS]",
        "train a detector, from scratch or from whole or partial weights",
        "training.train",
        (
            "map",
            "mAP_epochs",
            "thresh",
            "iou_thresh",
            "points",
            "clear",
            "seed",
            "cache_mb",
            *_NETWORK,
        ),
    ),
    "detector test": Command(
        "DATA CFG [WEIGHTS] [IMAGE]",
        "detect in an image, or in the paths on standard input",
        "detecting.test",
        _DETECTING,
    ),
    "detector map": Command(
        "DATA CFG [WEIGHTS]",
        "mean average precision on the valid images",
        "scoring.mean_average_precision",
        ("thresh", "iou_thresh", "points", *_MODEL),
    ),
    "detector valid": Command(
        "DATA CFG [WEIGHTS]",
        "save the detections on the valid images for VOC or COCO scoring",
        "scoring.valid",
        ("out", "letter_box", *_MODEL),
    ),
    "detector recall": Command(
        "DATA CFG [WEIGHTS]",
        "how many objects some box covers, whatever its class",
        "scoring.recall",
        _MODEL,
    ),
    "detector calc_anchors": Command(
        "DATA",
        "fit anchors to the training boxes",
        "anchors.calc_anchors",
        ("num_of_clusters", "width", "height", "seed"),
    ),
    "detect": Command(
        "CFG WEIGHTS [IMAGE]", "`detector test` with cfg/coco.data", "detecting.detect", _DETECTING
    ),
    "partial": Command(
        "CFG WEIGHTS OUT N",
        "keep the weights of the first N layers, to train from",
        "weight_tools.partial",
        ("dialect",),
    ),
    "pack": Command(
        "CFG WEIGHTS OUT", "store binary layers at one bit a weight", "weight_tools.pack"
    ),
    "explain": Command(
        "CFG [WEIGHTS]",
        "show each step of inference, its kernel, and why any is a fallback",
        "inspecting.explain",
        ("batch", *_MODEL),
    ),
    "speed": Command(
        "CFG [N]",
        "time each step, and N whole forward passes (as many as fit in two seconds)",
        "inspecting.speed",
        ("batch", *_MODEL),
    ),
}

DARKNETS_OTHER_COMMANDS = {
    *("detector demo", "detector draw", "detector valid2", "classifier", "classify"),
    *("lsd", "rnn", "yolo", "nightmare", "super", "go", "coco", "cifar", "tag", "segmenter"),
    *("average", "denormalize", "normalize", "reset", "rescale", "rgbgr", "ops", "visualize"),
}
