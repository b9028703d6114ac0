"""The declarations of all commands.

A command's module is imported only when the command runs, so that --help need not import torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from dusknet.cli.flags import (
    DEMO_FLAGS,
    DEVICE_FLAGS,
    FLAGS,
    NAMES_FLAGS,
    NIGHTMARE_FLAGS,
    PICTURE_FLAGS,
    PREDICT_FLAGS,
    TEXT_FLAGS,
    YOLO_FLAGS,
    Flag,
)

_NETWORK = (*DEVICE_FLAGS, "precision", "dialect")
_MODEL = (*_NETWORK, "xnor_padding")
_DETECTION = ("thresh", "hier", "ext_output", "letter_box", "out", "save_labels", *_MODEL)
_TRAINING = ("b", "clear", "seed", "cache_mb", "tensorboard", *_NETWORK)
_ADVERSARIAL = ("file", "backup", "adversarial_weight", *_TRAINING)
_FP32_NETWORK = (*DEVICE_FLAGS, "dialect")


@dataclass(frozen=True)
class Command:
    arguments: str
    summary: str
    function: str
    """The `module.function` in this package to call, with the flags as keyword arguments."""
    flags: tuple[str, ...] = ()
    overrides: Mapping[str, Flag] = field(default_factory=dict)
    """The flags that mean something else for this command than they do in `FLAGS`."""
    required_flags: tuple[str, ...] = ()

    @property
    def trains(self) -> bool:
        return self.function.startswith("train.")

    def get_flag(self, name: str) -> Flag:
        return self.overrides.get(name) or FLAGS[name]


def _make_list_command(summary: str, function: str, *flags: str) -> Command:
    return Command("DATA CFG [WEIGHTS]", summary, f"evaluate.{function}", (*flags, *_MODEL))


def _make_video_command(summary: str, function: str) -> Command:
    flags = "t", "c", "out_filename", *_MODEL
    return Command("DATA CFG [WEIGHTS] [VIDEO]", summary, f"classifier.{function}", flags)


def _make_weight_tool(summary: str, function: str) -> Command:
    return Command("CFG WEIGHTS OUT", summary, f"model.{function}", ("dialect",))


_TRAIN_CLASSIFIER = Command(
    "DATA CFG [WEIGHTS]", "train a classifier", "train.run_classifier", ("topk", *_TRAINING)
)

COMMANDS = {
    "train": Command(
        "DATA",
        "train a model on a folder of labelled images, a .data file or a data.yaml",
        "train.run_on_dataset",
        (
            *("model", "epochs", "minutes", "size", "out", "seed", "cache_mb", "tensorboard"),
            *("teacher", "unlabelled", *DEVICE_FLAGS, "precision"),
        ),
        {"out": Flag("the folder to write to (runs/NAME)", str, "DIR")},
    ),
    "predict": Command(
        "MODEL [WEIGHTS] SOURCE...",
        "run a model on photos, folders, globs, lists, videos, cameras or stream URLs",
        "predict.predict",
        (
            *("out", "json", "csv", "labels", "show", "host", "port"),
            *("thresh", "classes", "nms", "agnostic_nms", "letter_box", "tile", "tile_size"),
            *("size", "track", "line", "s", "t", "names", *_MODEL),
        ),
        NAMES_FLAGS | PREDICT_FLAGS,
    ),
    "quickstart": Command(
        "[FOLDER]",
        "draw a small data set, train on it and score it; needs no download",
        "create.quickstart",
        ("seed", *DEVICE_FLAGS, "precision"),
    ),
    "new": Command(
        "FOLDER",
        "make a project of a folder of labelled images",
        "create.new",
        ("from", "weights", "names", "name", "seed"),
    ),
    "check": Command(
        "DATA CFG [WEIGHTS]",
        "report all that is wrong with a project",
        "check.check",
        ("decode",),
    ),
    "evaluate": Command(
        "MODEL [WEIGHTS] DATA",
        "score a model on a folder, a .data file or a data.yaml: COCO's AP, or top-1 and top-5",
        "evaluate.evaluate",
        ("out", "against", "json", "names", *_MODEL),
        NAMES_FLAGS | {"out": Flag("write an HTML report, as DIR/report.html", str, "DIR")},
    ),
    "quantize": Command(
        "MODEL [WEIGHTS] DATA OUT",
        "make an int8 model file, calibrated on the images of DATA, which need no labels",
        "quantize.quantize",
        ("names", "size", "dialect", "xnor_padding"),
        NAMES_FLAGS | {"size": PREDICT_FLAGS["size"]},
    ),
    "detector train": Command(
        "DATA CFG [WEIGHTS]",
        "train a detector, from scratch or from whole or partial weights",
        "train.run_detector",
        ("map", "mAP_epochs", "thresh", "iou_thresh", "points", *_TRAINING),
    ),
    "detector test": Command(
        "DATA CFG [WEIGHTS] [IMAGE]",
        "detect in an image, a folder, or the paths on standard input",
        "detector.test",
        _DETECTION,
    ),
    "detector demo": Command(
        "DATA CFG [WEIGHTS] [VIDEO]",
        "detect in a video, or with a camera",
        "detector.demo",
        (
            *("thresh", "ext_output", "letter_box", "c", "s", "time_limit_sec", "out_filename"),
            *("json_file_output", "prefix", "dontdraw_bbox", "mjpeg_port", "json_port", "host"),
            *("hier", *_MODEL),
        ),
        DEMO_FLAGS,
    ),
    "detector map": Command(
        "DATA CFG [WEIGHTS]",
        "mean average precision on the valid images",
        "evaluate.measure_map",
        ("thresh", "iou_thresh", "points", "coco", "plots", *_MODEL),
    ),
    "detector valid": Command(
        "DATA CFG [WEIGHTS]",
        "save the detections on the valid images for VOC or COCO scoring",
        "evaluate.save_detections",
        ("out", "letter_box", *_MODEL),
    ),
    "detector recall": Command(
        "DATA CFG [WEIGHTS]",
        "how many objects some box covers, whatever its class",
        "evaluate.measure_recall",
        _MODEL,
    ),
    "detector calc_anchors": Command(
        "DATA",
        "fit anchors to the training boxes",
        "check.calc_anchors",
        ("num_of_clusters", "width", "height", "seed"),
    ),
    "detect": Command(
        "CFG WEIGHTS [IMAGE]", "`detector test` with cfg/coco.data", "detector.detect", _DETECTION
    ),
    "yolo test": Command(
        "CFG [WEIGHTS] [IMAGE]",
        "detect with YOLOv1",
        "detector.test_yolov1",
        ("thresh", "names", "ext_output", *DEVICE_FLAGS, "precision", "xnor_padding"),
        YOLO_FLAGS,
    ),
    "classifier train": _TRAIN_CLASSIFIER,
    "classifier trainm": replace(_TRAIN_CLASSIFIER, summary="its name in 2016"),
    "classifier predict": Command(
        "DATA CFG [WEIGHTS] [IMAGE]",
        "the best classes of an image, or of the paths on standard input",
        "classifier.predict",
        ("t", *_MODEL),
    ),
    "classifier valid": _make_list_command(
        "accuracy on the centres of the valid images", "validate_centres", "t"
    ),
    "classifier validcrop": _make_list_command(
        "the same on the images, stretched", "validate_stretched", "t"
    ),
    "classifier valid10": _make_list_command("the same on ten crops", "validate_ten_crops", "t"),
    "classifier validfull": _make_list_command(
        "the same on the whole images", "validate_whole", "t"
    ),
    "classifier validmulti": _make_list_command(
        "the same at five scales", "validate_five_scales", "t"
    ),
    "classifier test": _make_list_command(
        "every output for each test image", "print_probabilities"
    ),
    "classifier label": _make_list_command("the best class of each test image", "print_labels"),
    "classifier try": Command(
        "DATA CFG WEIGHTS IMAGE LAYER",
        "one layer's batch-norm statistics and outputs",
        "classifier.inspect_layer",
        ("t", *_MODEL),
    ),
    "classifier demo": _make_video_command(
        "the best classes of each frame of a video or camera", "demo"
    ),
    "classifier threat": _make_video_command(
        "the same, with a smoothed gauge of three classes", "gauge_threat"
    ),
    "classify": Command(
        "CFG WEIGHTS [IMAGE]",
        "`classifier predict` with cfg/imagenet1k.data and five classes",
        "classifier.classify",
        ("t", *_MODEL),
    ),
    "lsd train2": Command(
        "GCFG [GWEIGHTS] ACFG [AWEIGHTS]",
        "train an image-to-image generator against a discriminator",
        "train.run_image_to_image",
        _ADVERSARIAL,
        required_flags=("file",),
    ),
    "lsd train3": Command(
        "FCFG [FWEIGHTS] GCFG [GWEIGHTS] ACFG [AWEIGHTS]",
        "train style transfer, with a frozen feature network",
        "train.run_style",
        ("style", "feature_weight", *_ADVERSARIAL),
        required_flags=("file", "style"),
    ),
    "lsd traingan": Command(
        "GCFG [GWEIGHTS] ACFG [AWEIGHTS]",
        "train a generator that starts from noise",
        "train.run_from_noise",
        _ADVERSARIAL,
        required_flags=("file",),
    ),
    "lsd test": Command(
        "CFG [WEIGHTS] [IMAGE]",
        "apply a generator to an image",
        "generate.apply_generator",
        ("out", *_MODEL),
        PICTURE_FLAGS,
    ),
    "lsd gan": Command(
        "CFG [WEIGHTS]",
        "make an image from noise",
        "generate.sample_generator",
        ("count", "out", "seed", *_MODEL),
        PICTURE_FLAGS,
    ),
    "lsd inter": Command(
        "CFG [WEIGHTS]",
        "the frames of a round trip through the noise",
        "generate.interpolate",
        ("out", "seed", *_MODEL),
        PICTURE_FLAGS,
    ),
    "super test": Command(
        "CFG [WEIGHTS] [IMAGE]",
        "enlarge an image",
        "generate.enlarge",
        ("out", *_MODEL),
        PICTURE_FLAGS,
    ),
    "nightmare": Command(
        "CFG WEIGHTS IMAGE LAYER",
        "amplify what a layer sees in an image",
        "generate.nightmare",
        (
            *("rounds", "iters", "rate", "range", "octaves", "thresh", "norm", "zoom", "rotate"),
            *("prefix", "reconstruct", "momentum", "lambda", "smooth", "seed", *_FP32_NETWORK),
        ),
        NIGHTMARE_FLAGS,
    ),
    "rnn train": Command(
        "CFG [WEIGHTS]",
        "train a recurrent network on a text",
        "train.run_text",
        ("file", "tokenized", "backup", "b", "clear", "srand", "tensorboard", *_NETWORK),
        TEXT_FLAGS,
    ),
    "rnn generate": Command(
        "CFG [WEIGHTS]",
        "write text",
        "generate.generate_text",
        ("len", "temp", "seed", "srand", "tokens", *_FP32_NETWORK),
        TEXT_FLAGS,
    ),
    "rnn valid": Command(
        "CFG [WEIGHTS]",
        "bits a symbol and perplexity on a text",
        "generate.validate_text",
        ("file", "tokenized", "seed", *_FP32_NETWORK),
        TEXT_FLAGS,
    ),
    "cfg": Command(
        "[NAME...]",
        "list the cfg files that come with dusknet, or copy some here",
        "cfg.copy_cfg",
    ),
    "models": Command("", "list the published models that MODEL can name", "cfg.list_models"),
    "export": Command(
        "MODEL [WEIGHTS] OUT",
        "write a model as .onnx, as .safetensors, or as .weights with its cfg and names",
        "model.export",
        ("end_to_end", "raw", "thresh", "names", "dialect", "xnor_padding"),
        NAMES_FLAGS | {"thresh": replace(FLAGS["thresh"], help="the threshold to store in OUT")},
    ),
    "partial": Command(
        "CFG WEIGHTS OUT N",
        "keep the weights of the first N layers, to train from",
        "model.keep_first_layers",
        ("dialect",),
    ),
    "pack": _make_weight_tool("store binary layers at one bit a weight", "pack"),
    "average": Command(
        "CFG OUT WEIGHTS...",
        "the mean of several weights files",
        "model.average",
        ("dialect",),
    ),
    "denormalize": _make_weight_tool("fold batch norm into the weights", "denormalize"),
    "reset": _make_weight_tool("the same, but for the unchanged cfg", "reset"),
    "normalize": _make_weight_tool("add batch norm to the layers that lack it", "normalize"),
    "rescale": _make_weight_tool("from inputs of -1 to 1 to inputs of 0 to 1", "rescale"),
    "rgbgr": _make_weight_tool("swap the input's red and blue", "swap_red_and_blue"),
    "ops": Command("CFG", "count floating-point operations", "model.count_operations"),
    "visualize": Command("CFG [WEIGHTS]", "draw the filters", "model.visualize", ("dialect",)),
    "explain": Command(
        "MODEL [WEIGHTS]",
        "show each step of inference, its kernel, and why any is a fallback",
        "model.print_plan",
        ("batch", *_MODEL),
    ),
    "speed": Command(
        "MODEL [N]",
        "time each step, and N whole forward passes (as many as fit in two seconds)",
        "model.measure_speed",
        ("batch", *_MODEL),
    ),
}

DARKNETS_OTHER_COMMANDS = {
    *("detector draw", "detector valid2"),
    *("classifier gun", "classifier csv", "classifier fout"),
    *("lsd trainprog", "lsd traincolor", "lsd color", "super train"),
    *("rnn vec", "rnn validtactic", "rnn generatetactic"),
    *("yolo train", "yolo valid", "yolo recall", "yolo demo", "coco"),
    *("segmenter", "isegmenter", "regressor", "cifar", "go", "tag", "art", "vid", "voxel"),
    *("compare", "dice", "writing", "captcha"),
    *("statistics", "oneoff", "oneoff2", "3d", "test", "imtest", "print", "mkimg"),
}
