"""The IoU of every detection with every truth."""

import numpy as np
import torch
from numpy.typing import NDArray

from dusknet.formats.found import Boxes
from dusknet.formats.labels import Truth
from dusknet.ops.boxes import iou


def compute_ious(found: Boxes, truth: Truth) -> NDArray[np.float32]:
    return iou(torch.from_numpy(found.boxes)[:, None], torch.from_numpy(truth)[None]).numpy()
