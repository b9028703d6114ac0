"""Results in the shapes that scripts written for Darknet parse."""

import numpy as np

from dusknet.formats.found import Boxes
from dusknet.metrics.accuracy import Accuracy
from dusknet.metrics.average_precision import MapReport
from dusknet.metrics.recall import Recall


def format_accuracy(accuracy: Accuracy) -> str:
    figures = ", ".join(f"top {k}: {value:f}" for k, value in accuracy.by_k.items())
    return f"{accuracy.images - 1}: {figures}"


def format_detections(found: Boxes, names: list[str], with_boxes: bool) -> list[str]:
    """From left to right. A box's best class comes first."""
    corners = found.corners()
    lines = []
    for row in np.lexsort((found.box_ids, corners[:, 0])):
        line = f"{names[found.classes[row]]}: {found.scores[row]:.0%}"
        if with_boxes:
            left, top, right, bottom = corners[row]
            line += (
                f"\t(left_x: {left:4.0f}   top_y: {top:4.0f}   "
                f"width: {right - left:4.0f}   height: {bottom - top:4.0f})"
            )
        lines.append(line)
    return lines


def format_map(report: MapReport) -> list[str]:
    o = report.options
    columns = report.names, report.average_precisions, report.true_positives, report.false_positives
    true, false = sum(report.true_positives), sum(report.false_positives)
    precision, recall = true / max(1, true + false), true / max(1, report.truths)
    f1 = 2 * true / max(1, true + false + report.truths)
    method = f"{o.points} Recall-points" if o.points else "Area-Under-Curve for each unique Recall"
    return [
        f" detections_count = {report.detections}, unique_truth_count = {report.truths}",
        *(
            f"class_id = {kind}, name = {name}, ap = {ap:.2%}   \t (TP = {tp}, FP = {fp}) "
            for kind, (name, ap, tp, fp) in enumerate(zip(*columns, strict=True))
        ),
        "",
        f" for conf_thresh = {o.thresh:.2f}, precision = {precision:.2f}, recall = {recall:.2f}, "
        f"F1-score = {f1:.2f} ",
        f" for conf_thresh = {o.thresh:.2f}, TP = {true}, FP = {false}, "
        f"FN = {report.truths - true}, average IoU = {100 * report.mean_iou:.2f} % ",
        "",
        f" IoU threshold = {100 * o.iou_thresh:.0f} %, used {method} ",
        f" mean average precision (mAP@{o.iou_thresh:.2f}) = {report.value:f}, "
        f"or {100 * report.value:.2f} % ",
    ]


def format_recall(recall: Recall) -> str:
    truths = max(1, recall.truths)
    return (
        f"{recall.images - 1:5} {recall.covered:5} {recall.truths:5}\t"
        f"RPs/Img: {recall.proposals / recall.images:.2f}\t"
        f"IOU: {recall.iou_sum / truths:.2%}\tRecall:{recall.covered / truths:.2%}"
    )
