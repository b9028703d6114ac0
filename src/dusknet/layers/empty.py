"""The layers that pass their input on."""

from torch import Tensor

from dusknet.errors import located
from dusknet.layers.base import Layer
from dusknet.notices import warn_once


class Empty(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return x


class Contrastive(Layer):
    """All that this layer does in Darknet is to add a loss."""

    ignored_options = (
        *("classes", "temperature", "yolo_layer"),
        *("cls_normalizer", "max_delta", "contrastive_neg_max"),
    )

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            cause = "the loss of [contrastive] is not supported, so the embeddings are not trained"
            warn_once(located(cause, self.section.path, self.section.line))
        return x
