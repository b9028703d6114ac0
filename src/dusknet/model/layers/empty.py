"""The layers that pass their input on."""

from torch import Tensor

from dusknet.model.layers.base import Layer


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
        return x

    def check_trainable(self, subdivisions: int) -> None:
        cause = "[contrastive] is not supported in training; delete the section to train without it"
        raise self.section.error(cause)
