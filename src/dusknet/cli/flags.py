"""Every flag, declared once."""

from dataclasses import dataclass
from typing import Any, Literal

from dusknet.formats.options import Fraction, NonNegative, Positive


@dataclass(frozen=True)
class Flag:
    help: str = ""
    kind: Any = None
    """The type of its value, as `parse_option` reads it. A switch has none."""
    value_name: str = ""


FLAGS = {
    "device": Flag("cpu, cuda, cuda:N or mps (the best one present)", str, "NAME"),
    "i": Flag("use this GPU", int, "N"),
    "gpus": Flag("use the first of these GPUs", tuple[NonNegative, ...], "N,M"),
    "nogpu": Flag("use the CPU"),
    "precision": Flag(
        "fp32, fp16 or bf16 (fp16 on a GPU, fp32 on a CPU)", Literal["fp32", "fp16", "bf16"], "NAME"
    ),
    "dialect": Flag("alexeyab (the default) or pjreddie", Literal["alexeyab", "pjreddie"], "NAME"),
    "xnor_padding": Flag("0 as in training (the default), or -1 as in Darknet", int, "N"),
    "batch": Flag("images in one forward pass (1)", Positive, "N"),
    "seed": Flag("make the random choices repeatable", NonNegative, "N"),
    "map": Flag("score the valid images as training goes, and keep the best weights"),
    "mAP_epochs": Flag("epochs between scores (4)", Positive, "N"),
    "clear": Flag("count iterations from 0, whatever the weights have seen"),
    "cache_mb": Flag(
        "memory for decoded images; 0 for none (half of what is free)", NonNegative, "N"
    ),
    "thresh": Flag("the lowest score that counts as a detection (0.25)", Fraction, "X"),
    "iou_thresh": Flag("the IoU above which a detection is true (0.5)", Fraction, "X"),
    "points": Flag("recalls to sample: 11 for VOC 2007, 101 for COCO (0: area)", NonNegative, "N"),
    "ext_output": Flag("print each box in pixels"),
    "letter_box": Flag("keep the image's aspect ratio"),
    "save_labels": Flag("write the detections as the image's labels; old ones are kept as .bak"),
    "out": Flag("test: a JSON file to write; valid: the stem of the result files", str, "NAME"),
    "num_of_clusters": Flag("how many anchors (5)", Positive, "N"),
    "width": Flag("the network's width", Positive, "N"),
    "height": Flag("the network's height", Positive, "N"),
}

DEVICE_FLAGS = "device", "i", "gpus", "nogpu"

# dusknet opens no windows and has no C code to debug, so these need no word.
IGNORED_FLAGS = {
    **dict.fromkeys(("dont_show", "show", "fullscreen", "dontuse_opencv"), Flag()),
    **dict.fromkeys(("benchmark", "benchmark_layers", "cuda_debug_sync"), Flag()),
    **dict.fromkeys(("avgframes", "avg", "w", "h", "fps"), Flag(kind=str)),
}
# Tutorials carry these, so the command goes on, with a warning.
UNSUPPORTED_FLAGS = {
    "show_imgs": Flag(),
    **dict.fromkeys(("mjpeg_port", "json_port", "http_post_host", "chart", "hier"), Flag(kind=str)),
}
