"""The teacher that `teacher=` in a cfg names, and the layers in which a student imitates it."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import cast

from torch import Tensor

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.model_file import is_model_file
from dusknet.graph.compile import Target
from dusknet.inference.engine import Engine
from dusknet.model.layers.avgpool import AvgPool
from dusknet.model.layers.base import INPUT, LossContext, Shape
from dusknet.model.layers.connected import Connected
from dusknet.model.layers.route import Route
from dusknet.model.layers.softmax import Softmax
from dusknet.model.layers.upsample import Upsample
from dusknet.model.layers.yolo import Yolo
from dusknet.model.loading import load_with_contents
from dusknet.model.network import Network
from dusknet.ops.losses import distillation

_FEATURE_WEIGHT = 4  # This weighs each feature map's loss against the loss on the predictions.


class Teacher:
    """Runs a trained model on each training batch, through the compiled inference engine."""

    def __init__(self, student: Network, target: Target, names: Sequence[str] = ()) -> None:
        """`names` are those of the student's classes, if they are known."""
        section, path = student.net_section, find_teacher_file(student)
        net, contents = load_with_contents(path)
        check_architectures(student, net.eval())
        if net.classes != student.classes:
            cause = f"the teacher has {net.classes} classes, and this network {student.classes}"
            raise section.make_error(cause, "teacher")
        if names and contents.names:
            check_names(contents.names, names, path)
        target, size = replace(target, xnor_padding=contents.xnor_padding), student.shapes[INPUT]
        own, theirs = _find_features(student, size), _find_features(net, size)
        shared = [key for key in own if key in theirs]
        self.student_layers = [*_find_prediction_layers(student), *(own[key] for key in shared)]
        outputs = [*_find_prediction_layers(net), *(theirs[key] for key in shared)]
        self._student, self._engine = student, Engine.adopt(net, target, outputs)
        self._size = size[1:]

    def predict(self, images: Tensor) -> list[Tensor]:
        """Return the targets for `compute_loss`. The next call overwrites them."""
        self._size = images.shape[2], images.shape[3]
        with self._engine.plan(images.shape) as plan:
            plan.load(images)
            return plan.run(self._make_targets)

    def compute_loss(
        self, outputs: Sequence[Tensor], targets: Sequence[Tensor], context: LossContext
    ) -> Tensor:
        """Return the loss per image, given the outputs of `student_layers` in training."""
        if rules := self._student.task_aligned:
            heads = cast(list[Yolo], [*self._student.heads.values()])
            logits = [*map(Yolo.to_head_logits, heads, outputs, [context] * len(heads))]
            boxes, scores, *teacher_features = targets
            loss = distillation.compare_detections(logits, boxes, scores, rules)
            foreground = distillation.find_foreground(logits, scores)
        else:
            teacher_logits, *teacher_features = targets
            loss, foreground = distillation.compare_classes(outputs[0], teacher_logits), None
        features = outputs[len(outputs) - len(teacher_features) :]
        for own, target in zip(features, teacher_features, strict=True):
            loss = loss + _FEATURE_WEIGHT * distillation.compare_features(own, target, foreground)
        return loss

    def _make_targets(self, outputs: list[Tensor]) -> list[Tensor]:
        net = self._engine.net
        count = len(_find_prediction_layers(net))
        results, features = [each.float() for each in outputs[:count]], outputs[count:]
        if net.heads:
            boxes, objectness, classes = net.decode(results, self._size)
            results = [boxes, objectness[..., None] * classes]
        return [*results, *map(distillation.standardize_features, features)]


def find_teacher_file(student: Network) -> Path:
    """Return the model file that the cfg's `teacher=` names."""
    section = student.net_section
    path = section.find_file(student.settings.teacher or "")
    if not path.exists():
        raise section.make_error(f"the teacher {path} does not exist", "teacher")
    if not is_model_file(path):
        raise section.make_error(f"the teacher {path} is not a model file", "teacher")
    return path


def check_names(teacher_names: Sequence[str], names: Sequence[str], teacher_path: StrPath) -> None:
    """Raise unless the teacher has the data set's classes, in the same order."""
    for class_id, pair in enumerate(zip_longest(teacher_names, names)):
        if pair[0] != pair[1]:
            in_teacher, in_data = ("missing" if name is None else repr(name) for name in pair)
            cause = (
                f"class {class_id} is {in_teacher} in this teacher, but {in_data} in the data set. "
                "A teacher must be a model of the same classes, in the same order"
            )
            raise DusknetError(cause, teacher_path)


def check_architectures(student: Network, teacher: Network) -> None:
    """Raise unless the teacher can run on the student's input, and predicts at the same places."""
    size = student.shapes[INPUT]

    def describe(net: Network) -> str:
        shapes = [net.infer_shape(index, size) for index in _find_prediction_layers(net)]
        if not net.heads:
            return "is a classifier"
        anchors = (len(head.list_own_anchors()) for head in net.heads.values())
        grids = (str(Shape(count, *each[1:])) for count, each in zip(anchors, shapes, strict=True))
        return f"predicts in grids of {', '.join(grids)} (columns x rows x anchors)"

    is_fixed = any(isinstance(layer, Connected) for layer in teacher.layers)
    if student.heads and not student.task_aligned:
        cause = "a detector learns from a teacher only with assigner=task_aligned, as in `nano`"
    elif size != teacher.shapes[INPUT] and (is_fixed or size.channels != teacher.settings.channels):
        cause = (
            f"the teacher takes only {teacher.shapes[INPUT]} inputs, and this network has {size}"
        )
    elif describe(student) != describe(teacher):
        cause = f"this network {describe(student)}, but its teacher {describe(teacher)}"
    else:
        return
    raise student.net_section.make_error(cause, "teacher")


def _find_prediction_layers(net: Network) -> list[int]:
    """Return a detector's heads, or the layer that computes a classifier's logits."""
    if net.heads:
        return list(net.heads)
    softmax = next((each for each in net.layers if isinstance(each, Softmax)), None)
    if softmax is None or softmax.tree or softmax.options.groups > 1 or net.recurrent:
        cause = "cannot take part in distillation, which needs a detector or a plain classifier"
        raise DusknetError(cause, net.net_section.path)
    return [softmax.sources[0]]


def _find_features(net: Network, size: Shape) -> dict[Hashable, int]:
    """Find the feature maps to imitate, keyed by their role and their size for this input.

    They are the inputs of a detector's neck and of its heads, or of a classifier's last pool.
    """
    layers = net.layers
    pooled = [layer.sources[0] for layer in layers if isinstance(layer, AvgPool)]
    features = [("pool", index) for index in pooled[-1:] if not net.heads]
    neck = next((i for i, layer in enumerate(layers) if isinstance(layer, Upsample)), len(layers))
    read = sorted({source for layer in layers[neck:] for source in layer.sources if source < neck})
    features += [("neck", index) for index in read]
    for head in net.heads.values():
        last = layers[head.sources[0]]
        ends = last.sources if isinstance(last, Route) else head.sources
        # A head's input is the last common ancestor of its branches.
        if common := set.intersection(*(_find_ancestors(net, end) for end in ends)) - {INPUT}:
            features.append(("head", max(common)))
    return {(role, net.infer_shape(index, size)[1:]): index for role, index in features}


def _find_ancestors(net: Network, index: int) -> set[int]:
    found = set(net.layers[index].sources)
    for earlier in reversed(range(index)):
        if earlier in found:
            found.update(net.layers[earlier].sources)
    return found
