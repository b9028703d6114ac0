"""From every box's scores to each image's detections."""

import numpy as np
from torch import Tensor

from dusknet.formats.found import BoxArrays
from dusknet.ops.nms import nms


def select_boxes(
    boxes: Tensor, scores: Tensor, thresh: float, overlap: float, beta: float | None
) -> list[BoxArrays]:
    """Of (N, boxes, 4) and (N, boxes, classes), what passes the threshold and then NMS.

    An `overlap` of 0 turns NMS off.
    """
    passes = (scores > thresh) & boxes.isfinite().all(-1, keepdim=True)
    image, box_id, kind = passes.nonzero(as_tuple=True)
    columns = [image, boxes[image, box_id], scores[image, box_id, kind], kind, box_id]
    if overlap > 0:
        kept = nms(columns[1], columns[2], image * scores.shape[2] + kind, overlap, beta)
        columns = [column[kept] for column in columns]

    owner, box, score, kinds, box_ids = (column.cpu().numpy() for column in columns)
    order = np.lexsort((kinds, -score, owner))
    by_image = np.split(order, np.searchsorted(owner[order], range(1, len(scores))))
    return [(box[rows], score[rows], kinds[rows], box_ids[rows]) for rows in by_image]
