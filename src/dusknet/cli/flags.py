"""The declarations of all flags. commands.py lists the flags that each command takes."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from dusknet.formats.options import (
    Fraction,
    NonNegative,
    NonNegativeFloat,
    Positive,
    PositiveFloat,
    Range,
)


@dataclass(frozen=True)
class Flag:
    help: str = ""
    kind: Any = None
    """The type that `parse_option` parses the value as, or None if the flag takes no value."""
    value_name: str = ""
    keyword: str = ""
    """The name of the command function's parameter, if it differs from the flag's name."""


FLAGS = {
    "device": Flag("cpu, cuda, cuda:N or mps (the best one present)", str, "NAME"),
    "i": Flag("use this GPU", int, "N"),
    "gpus": Flag(
        "train on all of these GPUs; otherwise use the first", tuple[NonNegative, ...], "N,M"
    ),
    "nogpu": Flag("use the CPU"),
    "precision": Flag(
        "fp32, fp16 or bf16 (fp16 on a GPU, fp32 on a CPU)", Literal["fp32", "fp16", "bf16"], "NAME"
    ),
    "dialect": Flag(
        "alexeyab or pjreddie (what the files tell)", Literal["alexeyab", "pjreddie"], "NAME"
    ),
    "xnor_padding": Flag("0 as in training (the default), or -1 as in Darknet", int, "N"),
    "batch": Flag("images in one forward pass (1)", Positive, "N"),
    "seed": Flag("make the random choices repeatable", NonNegative, "N"),
    "model": Flag("nano, small, large, binary, timm/NAME, a cfg, or a trained MODEL", str, "NAME"),
    "teacher": Flag("a trained model of the same classes, for this one to imitate", str, "MODEL"),
    "unlabelled": Flag("more images to train on, which the teacher labels", str, "DIR"),
    "epochs": Flag("passes over the training images (chosen for the data)", Positive, "N"),
    "minutes": Flag("fit the whole schedule into this time (on a CPU, 10)", PositiveFloat, "X"),
    "size": Flag("the input's width and height (chosen for the data)", Positive, "N"),
    "map": Flag("score the valid images as training goes, and keep the best weights"),
    "mAP_epochs": Flag("epochs between scores (4)", Positive, "N"),
    "clear": Flag("count iterations from 0, whatever the weights have seen"),
    "cache_mb": Flag(
        "memory for decoded images; 0 for none (half of what is free)", NonNegative, "N"
    ),
    "tensorboard": Flag("log for TensorBoard too, in the backup folder"),
    "thresh": Flag("the lowest score that counts as a detection (0.25)", Fraction, "X"),
    "iou_thresh": Flag("the IoU above which a detection is true (0.5)", Fraction, "X"),
    "points": Flag("recalls to sample: 11 for VOC 2007, 101 for COCO (0: area)", NonNegative, "N"),
    "hier": Flag("the threshold in a class tree, which must be 0.5", Fraction, "X"),
    "ext_output": Flag("print each box in pixels"),
    "letter_box": Flag("keep the image's aspect ratio"),
    "save_labels": Flag("write the detections as the image's labels; old ones are kept as .bak"),
    "out": Flag("test: a JSON file to write; valid: the stem of the result files", str, "NAME"),
    "num_of_clusters": Flag("how many anchors (5)", Positive, "N"),
    "width": Flag("the network's width", Positive, "N"),
    "height": Flag("the network's height", Positive, "N"),
    "names": Flag("the class names, one a line", str, "FILE"),
    "coco": Flag("add COCO's AP@[.5:.95] and its other figures"),
    "plots": Flag("draw precision-recall curves and a confusion matrix"),
    "s": Flag("frames to skip after each one (0)", NonNegative, "N"),
    "time_limit_sec": Flag("stop after so many seconds", NonNegativeFloat, "X"),
    "json_file_output": Flag("write the detections as JSON", str, "FILE"),
    "json": Flag("write the figures as JSON", str, "FILE"),
    "against": Flag("score a second model too: a model file or a weights file", str, "MODEL"),
    "csv": Flag("write a row for each detection", str, "FILE"),
    "labels": Flag("copy the images here with their labels, to correct and train on", str, "DIR"),
    "classes": Flag("find only these classes, by name or number", str, "A,B"),
    "nms": Flag("the IoU above which a box suppresses a weaker one (0.45)", Fraction, "X"),
    "agnostic_nms": Flag("let a box suppress boxes of other classes too"),
    "tile": Flag("also detect in overlapping tiles, for small objects in large photos"),
    "tile_size": Flag("the side of those tiles in pixels (chosen for the model)", Positive, "N"),
    "track": Flag("give each object an id that it keeps from frame to frame"),
    "line": Flag("track, and count what crosses this line", tuple[float, ...], "X1,Y1,X2,Y2"),
    "host": Flag("the address that -show listens on (127.0.0.1)", str, "NAME"),
    "port": Flag("the port that -show listens on (any free one)", NonNegative, "N"),
    "mjpeg_port": Flag("serve the annotated frames on this port", int, "N"),
    "json_port": Flag("serve the detections as JSON on this port", int, "N"),
    "dontdraw_bbox": Flag("write the frames without their boxes"),
    "from": Flag(
        "a cfg, a model file, timm/NAME, or a preset: small (the default), nano, large, binary, "
        "tiny, tiny_xnor, classifier",
        str,
        "CFG",
        "template",
    ),
    "weights": Flag("start from these weights for that cfg, and keep their classes", str, "FILE"),
    "name": Flag("the stem of the project's files (the folder's name)", str, "NAME"),
    "decode": Flag("decode every image, and not only those that look damaged"),
    "end_to_end": Flag("put resizing, decoding and NMS in the ONNX file"),
    "raw": Flag("give the layers' outputs, and not boxes and scores"),
    "topk": Flag("score the valid images as training goes, and keep the best weights"),
    "t": Flag("how many of the best classes count (the .data file's top)", Positive, "N"),
    "c": Flag("the camera, if there is no video (0)", NonNegative, "N"),
    "out_filename": Flag("write the video with the answers on it", str, "FILE"),
    "file": Flag("the training images: a list or a folder", str, "PATH"),
    "style": Flag("the style images: a list or a folder", str, "PATH"),
    "backup": Flag("the folder for checkpoints (backup)", str, "FOLDER"),
    "b": Flag("iterations, in place of the cfg's max_batches", Positive, "N", "iterations"),
    "adversarial_weight": Flag(
        "of the discriminator's gradient (1; train3: 100)", NonNegativeFloat, "X"
    ),
    "feature_weight": Flag("of the feature error's gradient (1e-5)", NonNegativeFloat, "X"),
    "count": Flag("how many images to make, on one sheet (1)", Positive, "N"),
    "srand": Flag("make the random choices repeatable", NonNegative, "N", "seed"),
    "len": Flag("how many symbols to write (1000)", NonNegative, "N", "length"),
    "temp": Flag("the softmax's temperature (0.7)", PositiveFloat, "X"),
    "tokenized": Flag("the text is the numbers of its symbols"),
    "tokens": Flag("the symbols' names, one a line", str, "FILE"),
    "rounds": Flag("pictures to write (1)", Positive, "N"),
    "iters": Flag("steps to a round (10)", Positive, "N"),
    "rate": Flag("the size of a step (0.04)", float, "X"),
    "range": Flag("how many layers around LAYER take turns (1)", Positive, "N"),
    "octaves": Flag(
        "how many sizes take turns, each 3/4 of the last (4)",
        Annotated[int, Range(1, most=50)],
        "N",
    ),
    "norm": Flag("0 leaves the gradient unnormalised (1)", bool, "N"),
    "zoom": Flag("the share of the picture that the next round keeps (1)", PositiveFloat, "X"),
    "rotate": Flag("radians to turn between rounds (0)", float, "X"),
    "prefix": Flag("the folder to write to", str, "FOLDER"),
    "reconstruct": Flag("turn noise into an image with IMAGE's output at LAYER"),
    "momentum": Flag("for -reconstruct (0.9)", Fraction, "X"),
    "lambda": Flag("how hard -reconstruct smooths (0.01)", NonNegativeFloat, "X", "lambda_"),
    "smooth": Flag("how far -reconstruct smooths, in pixels (1)", NonNegative, "N"),
}

# Each of these tables overrides entries of FLAGS for the commands that use it.
TEXT_FLAGS = {
    "file": Flag("the text (train: data/shakespeare.txt; valid: standard input)", str, "FILE"),
    "seed": Flag("the text to begin with (two line ends)", str, "TEXT", "prompt"),
}
PREDICT_FLAGS = {
    "out": Flag(
        "the folder for pictures and videos (predictions, if nothing else is asked for)", str, "DIR"
    ),
    "json": Flag("write each photo's or frame's results as JSON", str, "FILE"),
    "thresh": Flag("the lowest score that counts (the model's own, or 0.25)", Fraction, "X"),
    "t": Flag("how many classes a classifier gives (5)", Positive, "N", "top"),
    "size": Flag("the input's width and height (the cfg's)", Positive, "N"),
    "show": Flag("serve the annotated frames to a browser"),
}
DEMO_FLAGS = {
    "prefix": Flag("save each frame as P_00000001.jpg and so on", str, "P"),
    "host": Flag("the address that those ports listen on (127.0.0.1)", str, "NAME"),
}
NAMES_FLAGS = {"names": Flag("a names or .data file (the .names beside the cfg)", str, "FILE")}
PICTURE_FLAGS = {"out": Flag("the picture's name, less .jpg (out)", str, "NAME")}
NIGHTMARE_FLAGS = {"thresh": Flag("deviations above the mean that stand out (1)", float, "X")}
YOLO_FLAGS = {"thresh": Flag("the lowest score that counts as a detection (0.2)", Fraction, "X")}

DEVICE_FLAGS = "device", "i", "gpus", "nogpu"

# These are ignored silently, because dusknet opens no windows and has no C code to debug.
IGNORED_FLAGS = {
    **dict.fromkeys(("dont_show", "show", "fullscreen", "dontuse_opencv", "display"), Flag()),
    **dict.fromkeys(("benchmark", "benchmark_layers", "cuda_debug_sync"), Flag()),
    **dict.fromkeys(("avgframes", "avg", "w", "h", "fps"), Flag(kind=str)),
}
# These are not implemented. Tutorials use them, so they cause a warning and not an error.
UNSUPPORTED_FLAGS = {
    "show_imgs": Flag(),
    **dict.fromkeys(("http_post_host", "chart"), Flag(kind=str)),
}
