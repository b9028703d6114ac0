"""The base class and the options of the detection heads."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal, NamedTuple

from torch import Tensor

from dusknet import limits
from dusknet.errors import DusknetError
from dusknet.formats.options import NonNegativeFloat, Positive, PositiveFloat, Range
from dusknet.kernels.heads import HeadOutput
from dusknet.model.layers.base import BuildContext, LossLayer, Shape
from dusknet.model.layers.convolutional import Convolutional

_GREEDY_BETA = 0.6
_SMALLEST_ANCHOR = 1e-6  # It stands for an anchor rounded to 0, by which training cannot divide.


@dataclass(frozen=True, kw_only=True)
class HeadOptions:
    classes: Positive = 20
    num: Annotated[int, Range(1, most=limits.ANCHORS)] = 1
    anchors: tuple[NonNegativeFloat, ...] = ()
    nms_kind: Literal["default", "greedynms", "diounms", "cornersnms"] = "default"
    beta_nms: float = 0.6
    # Training takes these three augmentation options from the network's last head.
    jitter: NonNegativeFloat = 0.2
    resize: PositiveFloat = 1.0
    random: NonNegativeFloat = 0.0

    @property
    def nms_beta(self) -> float | None:
        """The exponent of DIoU-NMS's distance penalty, or None for plain NMS."""
        return {"greedynms": _GREEDY_BETA, "diounms": self.beta_nms}.get(self.nms_kind)


class Predictions(NamedTuple):
    """A head's decoded output. Each tensor has the shape (N, boxes, ...)."""

    boxes: Tensor
    objectness: Tensor
    class_probabilities: Tensor


class Head(LossLayer):
    options: HeadOptions
    box_entries: ClassVar[int] = 4

    def decode(self, output: Tensor, input_size: tuple[int, int]) -> Predictions:
        """Decode this layer's output. `input_size` is the network input's (height, width)."""
        raise NotImplementedError

    def split_output(self, output: Tensor) -> HeadOutput:
        """Describe this layer's output to the kernel that does the work of `decode`."""
        raise NotImplementedError

    def split_entries(self, output: Tensor) -> tuple[Tensor, ...]:
        """Return (N, anchors, entries, H, W) views of the box, the objectness and the classes."""
        sizes = self.box_entries, 1, self.options.classes
        return output.unflatten(1, (-1, sum(sizes))).split(sizes, 2)

    def check_input(self, context: BuildContext, anchors: int) -> None:
        classes, others = self.options.classes, self.box_entries + 1
        needed = anchors * (classes + others)
        if context.input.channels == needed:
            return
        rule = f"(classes={classes} + {others}) x {anchors} anchors"
        previous = context.earlier[-1] if context.earlier else None
        if isinstance(previous, Convolutional):
            cause = (
                f"filters={context.input.channels} must be {needed} for the "
                f"[{self.section.name}] on line {self.section.line}: {rule}"
            )
            raise previous.section.make_error(cause, "filters")
        raise self.section.make_error(f"needs {needed} channels, {rule}, but gets {context.input}")

    def check_truth(self, truth: Tensor) -> None:
        if truth.dim() != 3 or truth.shape[1] == 0 or truth.shape[2] != 5:
            raise DusknetError(f"a detector's truth is (N, boxes, 5), not {tuple(truth.shape)}")
        if not truth.is_cpu:  # Skip the check of class ids, which would wait for the GPU.
            return
        classes, last = truth[..., 4][truth[..., 0] != 0], self.options.classes - 1
        if len(wrong := classes[(classes < 0) | (classes > last)]):
            raise DusknetError(f"the truth has class {wrong[0]:g}; the network's are 0 to {last}")

    def read_anchors(self, used: int) -> list[tuple[float, float]]:
        """Return the anchors, of which this head needs the first `used`."""
        values, num = self.options.anchors or (0.5,) * 2 * self.options.num, self.options.num
        values = tuple(value or _SMALLEST_ANCHOR for value in values)
        if len(values) != 2 * num:
            cause = f"num={num} needs {2 * num} numbers in anchors, but there are {len(values)}"
            if len(values) < 2 * min(num, used):
                raise self.section.make_error(cause, "anchors")
            self.options = replace(self.options, num=min(num, len(values) // 2))
            cause += f"; training assigns boxes to the first {self.options.num}"
            self.section.warn(cause, "anchors")
        return list(zip(values[::2], values[1::2], strict=False))

    def list_own_anchors(self) -> list[tuple[float, float]]:
        """List the anchors from which this head predicts boxes."""
        return []

    def get_anchor_units(self, output: Shape, input_size: tuple[int, int]) -> tuple[int, int]:
        """Return the image's width and height in the units of the cfg's anchors."""
        return input_size[::-1]

    def extra_repr(self) -> str:
        return f"{self.options.classes} classes"
