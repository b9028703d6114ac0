"""[empty] and [contrastive]: layers that pass their input on unchanged."""

from torch import Tensor

from dusknet.model.layers.base import Layer


class Empty(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return x


class Contrastive(Empty):
    """In Darknet this layer only adds a training loss, so inference can ignore it."""

    ignored_options = (
        *("classes", "temperature", "yolo_layer"),
        *("cls_normalizer", "max_delta", "contrastive_neg_max"),
    )

    def check_trainable(self, subdivisions: int) -> None:
        cause = "[contrastive] is not supported in training; delete the section to train without it"
        raise self.section.make_error(cause)
