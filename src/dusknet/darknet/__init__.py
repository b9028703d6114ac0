"""A drop-in for Darknet's darknet.py. Write `from dusknet import darknet` to use it."""

from ctypes import POINTER, c_float, c_int, pointer

from dusknet.darknet.boxes import (
    BOX,
    bbox2points,
    class_colors,
    decode_detection,
    do_nms_obj,
    do_nms_sort,
    draw_boxes,
    print_detections,
    remove_negatives,
    remove_negatives_faster,
)
from dusknet.darknet.images import (
    IMAGE,
    copy_image_from_bytes,
    letterbox_image,
    load_image,
    make_image,
)
from dusknet.darknet.networks import (
    classify,
    detect,
    detect_image,
    get_network_boxes,
    init_cpu,
    load_meta,
    load_net,
    load_net_custom,
    load_network,
    network_height,
    network_predict_batch,
    network_width,
    predict_image,
    predict_image_letterbox,
    set_gpu,
)


def free_image(*_: object) -> None:
    """Do nothing, because Python frees memory itself."""


free_network_ptr = free_detections = free_batch_detections = free_ptrs = free_image

__all__ = [
    "BOX", "IMAGE", "POINTER", "bbox2points", "c_float", "c_int", "class_colors", "classify",
    "copy_image_from_bytes", "decode_detection", "detect", "detect_image", "do_nms_obj",
    "do_nms_sort", "draw_boxes", "free_batch_detections", "free_detections", "free_image",
    "free_network_ptr", "free_ptrs", "get_network_boxes", "init_cpu", "letterbox_image",
    "load_image", "load_meta", "load_net", "load_net_custom", "load_network", "make_image",
    "network_height", "network_predict_batch", "network_width", "pointer", "predict_image",
    "predict_image_letterbox", "print_detections", "remove_negatives", "remove_negatives_faster",
    "set_gpu",
]  # fmt: skip
