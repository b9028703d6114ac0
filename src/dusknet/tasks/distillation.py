"""The teacher that `teacher=` in a cfg names, and the layers in which a student imitates it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from torch import Tensor

from dusknet.errors import DusknetError
from dusknet.formats.model_file import is_model_file
from dusknet.graph.compile import Target
from dusknet.inference.engine import Engine
from dusknet.model.layers.avgpool import AvgPool
from dusknet.model.layers.base import INPUT, LossContext
from dusknet.model.layers.route import Route
from dusknet.model.layers.softmax import Softmax
from dusknet.model.layers.upsample import Upsample
from dusknet.model.layers.yolo import Yolo
from dusknet.model.loading import load_with_contents
from dusknet.model.network import Network
from dusknet.ops.losses import distillation

_FEATURE_WEIGHT = 4


class Teacher:
    """Runs a trained model on each training batch, through the compiled inference engine."""

    def __init__(self, student: Network, target: Target) -> None:
        section = student.net_section
        path = section.find_file(student.settings.teacher or "")
        if not (is_model_file(path) and path.is_file()):
            raise section.make_error(f"the teacher {path} is not a model file", "teacher")
        net, contents = load_with_contents(path, device=target.device)
        target = replace(target, xnor_padding=contents.xnor_padding)
        _check_pair(student, net)
        own, theirs = _find_features(student), _find_features(net)
        shared = [key for key in own if key in theirs]
        self.student_layers = [*_find_results(student), *(own[key] for key in shared)]
        outputs = [*_find_results(net), *(theirs[key] for key in shared)]
        self._student, self._engine = student, Engine(net, target, outputs)
        self._size = student.shapes[INPUT][1:]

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
            boxes, scores, *wanted = targets
            loss = distillation.compare_detections(logits, boxes, scores, rules)
        else:
            teacher_logits, *wanted = targets
            loss = distillation.compare_classes(outputs[0], teacher_logits)
        features = map(distillation.standardize_features, outputs[len(outputs) - len(wanted) :])
        return loss + _FEATURE_WEIGHT * sum(map(distillation.compare_features, features, wanted))

    def _make_targets(self, outputs: list[Tensor]) -> list[Tensor]:
        net = self._engine.net
        count = len(_find_results(net))
        results, features = [each.float() for each in outputs[:count]], outputs[count:]
        if net.heads:
            boxes, objectness, classes = net.decode(results, self._size)
            results = [boxes, objectness[..., None] * classes]
        return [*results, *map(distillation.standardize_features, features)]


def _check_pair(student: Network, teacher: Network) -> None:
    def describe(net: Network) -> str:
        if not net.heads:
            return f"classifies into {net.shapes[_find_results(net)[0]].channels} classes"
        heads = (
            f"{head.options.num if not isinstance(head, Yolo) else len(head.mask)} at stride "
            f"{_get_stride(net, index)}"
            for index, head in net.heads.items()
        )
        classes = next(iter(net.heads.values())).options.classes
        return f"detects {classes} classes with anchors {', '.join(heads)}"

    if student.heads and not student.task_aligned:
        cause = "a detector learns from a teacher only with assigner=task_aligned, as in `nano`"
    elif describe(student) != describe(teacher):
        cause = f"this network {describe(student)}, but its teacher {describe(teacher)}"
    elif student.settings.channels != teacher.settings.channels:
        cause = f"the teacher takes channels={teacher.settings.channels}, and this network does not"
    else:
        return
    raise student.net_section.make_error(cause, "teacher")


def _find_results(net: Network) -> list[int]:
    """Return a detector's heads, or the layer that computes a classifier's logits."""
    if net.heads:
        return list(net.heads)
    softmax = next((each for each in net.layers if isinstance(each, Softmax)), None)
    if softmax is None or softmax.tree or softmax.options.groups > 1 or net.recurrent:
        cause = "cannot take part in distillation, which needs a detector or a plain classifier"
        raise DusknetError(cause, net.net_section.path)
    return [softmax.sources[0]]


def _find_features(net: Network) -> dict[tuple[str, int], int]:
    """Find the feature maps to imitate. Networks share those that have one role and stride.

    They are the inputs of a detector's neck and of its heads, or of a classifier's last pool.
    """
    layers = net.layers
    if not net.heads:
        pooled = [layer.sources[0] for layer in layers if isinstance(layer, AvgPool)]
        return {("pool", _get_stride(net, index)): index for index in pooled[-1:]}
    neck = next((i for i, layer in enumerate(layers) if isinstance(layer, Upsample)), len(layers))
    read = sorted({source for layer in layers[neck:] for source in layer.sources if source < neck})
    features = {("neck", _get_stride(net, index)): index for index in read}
    for head in net.heads.values():
        last = layers[head.sources[0]]
        ends = last.sources if isinstance(last, Route) else head.sources
        # A head's branches part at the last layer that they all depend on.
        if common := set.intersection(*(_find_ancestors(net, end) for end in ends)) - {INPUT}:
            features["head", _get_stride(net, max(common))] = max(common)
    return features


def _find_ancestors(net: Network, index: int) -> set[int]:
    found = set(net.layers[index].sources)
    for earlier in reversed(range(index)):
        if earlier in found:
            found.update(net.layers[earlier].sources)
    return found


def _get_stride(net: Network, index: int) -> int:
    return round(net.shapes[INPUT].width / net.shapes[index].width)
