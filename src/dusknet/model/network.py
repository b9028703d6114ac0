"""The network that a cfg describes: building it, running it, its loss and its weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from dusknet import limits
from dusknet.errors import DusknetError, StrPath, suggest_spelling
from dusknet.formats.cfg import Section, read_cfg
from dusknet.formats.model_file import read_weights_bytes
from dusknet.formats.weights import Weights, write_weights
from dusknet.model import weights_io
from dusknet.model.concat_fusion import ConcatFusion, Readers, find_readers
from dusknet.model.dialect import Dialect, choose_dialect
from dusknet.model.head_filters import init_task_aligned_head
from dusknet.model.layers import LAYERS, OTHER_FORKS_LAYERS
from dusknet.model.layers.base import (
    INPUT,
    BuildContext,
    Layer,
    LossContext,
    LossLayer,
    Shape,
    WeightBudget,
)
from dusknet.model.layers.class_tree import TREE_THRESHOLD, ClassTree
from dusknet.model.layers.convolutional import Convolutional
from dusknet.model.layers.head import Head, Predictions
from dusknet.model.layers.recurrent.base import Recurrent
from dusknet.model.layers.softmax import Softmax
from dusknet.model.layers.weighted import Normalization
from dusknet.model.layers.yolo import Yolo
from dusknet.model.pretrained import load_pretrained
from dusknet.model.settings import read_settings
from dusknet.ops.losses.task_aligned import HeadLogits, TaskAlignedRules, task_aligned_loss
from dusknet.ops.straight_through import inject_delta, straight_through


class Network(nn.Module):
    """A Darknet network as an ordinary PyTorch module. Build one with `from_cfg`."""

    seen: int
    """The number of images that the network has been trained on. Weights files store it."""

    def __init__(self, sections: Sequence[Section], dialect: Dialect) -> None:
        super().__init__()
        self.net_section, *layer_sections = sections
        self.settings = s = read_settings(self.net_section)
        self.dialect = dialect
        self.seen = 0
        self._gates_guessed = False
        self.shapes = {INPUT: _check_limits(Shape(s.channels, s.height, s.width), sections[0])}
        self.layers: list[Layer] = []
        budget = WeightBudget()
        samples = {INPUT: torch.empty(0, *self.shapes[INPUT])}
        for index, section in enumerate(layer_sections):
            context = BuildContext(section, dialect, self.layers, self.shapes, s.time_steps, budget)
            layer, samples[index] = _build(context, samples)
            self.shapes[index] = _check_limits(Shape(*samples[index].shape[1:]), section)
            self.layers.append(layer)
            self.add_module(str(index), layer)
        for module in self.modules():
            if isinstance(module, Normalization):
                module.momentum = s.bn_momentum

        self.heads = {i: layer for i, layer in enumerate(self.layers) if isinstance(layer, Head)}
        self.task_aligned = _find_task_aligned_rules(list(self.heads.values()))
        for index, head in self.heads.items() if self.task_aligned else ():
            init_task_aligned_head(self.layers, index, head.options.classes)
        self.convolutions = {
            i: x for i, x in enumerate(self.layers) if isinstance(x, Convolutional)
        }
        self.recurrent = [layer for layer in self.layers if isinstance(layer, Recurrent)]
        self.output_layers = list(self.heads) or [len(self.layers) - 1]
        self._last_reader = {
            source: index for index, layer in enumerate(self.layers) for source in layer.sources
        }
        marked = (i for i, layer in enumerate(self.layers) if layer.common.stopbackward == 1)
        self.frozen = self.layers[: max(marked, default=0)]
        self.train()

    @classmethod
    def from_cfg(cls, cfg: StrPath, dialect: str | None = None) -> Self:
        """Build the network that the cfg file describes, with random weights."""
        sections = read_cfg(cfg)
        return cls(sections, choose_dialect(dialect, sections))

    @property
    def base_name(self) -> str:
        """The cfg's file name up to its first dot. Darknet uses it to name the saved weights."""
        return self.net_section.path.name.partition(".")[0]

    @property
    def classes(self) -> int:
        """The number of classes in the last detection head, or else of the last layer's outputs."""
        if self.heads:
            return self.heads[max(self.heads)].options.classes
        return math.prod(self.shapes[len(self.layers) - 1])

    @property
    def has_binary_weights(self) -> bool:
        return any(layer.binary_weights for layer in self.convolutions.values())

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the output of each detection head, or of the last layer if there is none."""
        return self.run_layers(x, keep=self.output_layers)

    def layer_outputs(self, x: Tensor) -> list[Tensor]:
        """Return the output of every layer, in the cfg's order."""
        return self.run_layers(x, keep=range(len(self.layers)))

    def decode(self, outputs: list[Tensor], size: tuple[int, int] | None = None) -> Predictions:
        """Decode the heads' outputs into boxes. `size` is the input's, if that is not the cfg's."""
        size, heads = size or self.shapes[INPUT][1:], zip(self.heads.values(), outputs, strict=True)
        by_head = [head.decode(output, size) for head, output in heads]
        return Predictions(*(torch.cat(parts, 1) for parts in zip(*by_head, strict=True)))

    def find_unused_anchors(self) -> set[tuple[float, float]]:
        """Find the anchors in no head's `mask`. A truth that best fits one is never learned."""
        yolos = [x for x in self.heads.values() if isinstance(x, Yolo) and not x.task_aligned]
        listed = {(w, h) for head in yolos for w, h in head.anchors[: head.options.num].tolist()}
        return listed - {(w, h) for head in yolos for w, h in head.list_own_anchors()}

    def to_class_probabilities(self, output: Tensor) -> Tensor:
        tree = self.class_tree
        return output.flatten(1) if tree is None else tree.to_absolute(output.flatten(1))

    @property
    def class_tree(self) -> ClassTree | None:
        return next((each.tree for each in self.layers[::-1] if isinstance(each, Softmax)), None)

    def loss(self, x: Tensor, truth: Tensor, seen: Tensor | None = None) -> Tensor:
        """Return Darknet's cost, summed over the images. `backward` uses Darknet's own gradients.

        With `assigner=task_aligned`, the cost is that loss instead, with its true gradient.
        `stopbackward=N` and [region] depend on the image count `self.seen`, which the caller must
        advance. In a CUDA graph, also pass that count as `seen`, a tensor on the device.
        """
        self.check_trainable()
        cost, _ = self.compute_loss_and_outputs(x, truth, seen, [])
        if cost is None:
            raise DusknetError("has no layer with a loss to train on", self.net_section.path)
        return cost

    def compute_loss_and_outputs(
        self, x: Tensor, truth: Tensor | None, seen: Tensor | None, wanted: Sequence[int]
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Return the loss, or None with no truth or loss layer, and the `wanted` layers' outputs.

        With `truth`, a final loss layer's output is its logits, and not its activations.
        """
        self.check_input(x)
        if seen is None:
            seen = torch.full((), self.seen, device=x.device)
        context = LossContext((x.shape[2], x.shape[3]), seen)
        first_trained = self.count_layers_without_gradient()
        for layer in self.convolutions.values():
            layer.trains_real_weights = self.trains_real_weights
        costs, kept = [], (*wanted, len(self.layers) - 1)
        head_logits: list[HeadLogits] = []
        fusion = ConcatFusion(self.layers, self._readers, kept)

        def visit(index: int, layer: Layer, inputs: list[Tensor]) -> Tensor:
            if truth is None or not isinstance(layer, LossLayer):
                with torch.set_grad_enabled(torch.is_grad_enabled() and index >= first_trained):
                    return fusion.call(index, layer, inputs)
            (logits,) = inputs
            if isinstance(layer, Yolo) and layer.task_aligned:
                head_logits.append(layer.to_head_logits(logits, context))
            else:
                costs.append(inject_delta(logits, *layer.delta(logits.detach(), truth, context)))
            if index not in self._last_reader:
                return logits
            # A later layer reads this output. That layer's gradient must reach `logits` unchanged.
            output = layer(logits.detach())
            return straight_through(output, logits.reshape(output.shape))

        *outputs, _ = self.run_layers(x, kept, visit)
        if self.task_aligned and truth is not None:
            size = context.input_size
            costs.append(task_aligned_loss(head_logits, truth, size, self.task_aligned))
        if not costs:
            return None, outputs
        total = torch.stack(costs).sum()
        # As in Darknet, the loss layers' costs are averaged but their deltas are summed.
        return straight_through(total / len(costs), total), outputs

    def check_trainable(self) -> None:
        """Raise if the cfg uses a training feature that dusknet does not implement."""
        self.net_section.check_trainable()
        for layer in self.layers:
            layer.check_trainable(self.settings.subdivisions)

    def check_tree_options(self, threshold: float, class_map: object = None) -> None:
        """Raise if a class tree is used with a non-default `hier` threshold or with a class map."""
        for head in self.heads.values():
            if getattr(head, "tree", None) and (threshold != TREE_THRESHOLD or class_map):
                cause = f"a class tree is supported only with hier={TREE_THRESHOLD} and no map"
                raise head.section.make_error(cause, "tree")

    def check_input(self, x: Tensor) -> None:
        if x.dim() != 4 or x.shape[1] != self.settings.channels:
            expected = f"(N, {self.settings.channels}, H, W)"
            raise DusknetError(f"the network takes {expected} images, not {tuple(x.shape)}")
        if not x.is_floating_point():
            raise DusknetError(f"images must be floats from 0 to 1, not {x.dtype}")

    def infer_shape(self, index: int, given: Shape) -> Shape:
        """Return layer `index`'s output shape if the network's input has the shape `given`."""

        def visit(_: int, layer: Layer, inputs: list[Tensor]) -> Tensor:
            with _report_shape_errors(layer.section, Shape(*inputs[0].shape[1:])):
                return layer(*inputs)

        if given == self.shapes[INPUT]:
            return self.shapes[index]
        like = next(self.parameters(), torch.empty(0))
        return Shape(*self.run_layers(like.new_empty(0, *given), [index], visit)[0].shape[1:])

    def count_flops(self) -> int:
        return sum(layer.count_flops(self.shapes[i]) for i, layer in enumerate(self.layers))

    def count_layers_without_gradient(self) -> int:
        """Count the leading layers that `stopbackward` freezes at the current iteration."""
        iteration = self.seen // self.settings.batch
        stops = (layer.common.stopbackward for layer in self.layers)
        return max((i + 1 for i, s in enumerate(stops) if s == 1 or s > iteration), default=0)

    @property
    def trains_real_weights(self) -> bool:
        """Whether `binarize_after` still keeps the binary layers' weights real in training."""
        return self.seen // self.settings.batch < self.settings.first_binary_iteration

    def set_time_steps(self, steps: int, *, stateful: bool = False) -> None:
        """Set the number of time steps in a batch, and whether RNN state carries across batches."""
        for layer in self.recurrent:
            layer.steps, layer.stateful = steps, stateful

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.frozen:
            layer.eval()
        return self

    def load_weights(self, path: StrPath, *, partial: bool = False) -> int:
        """Load a weights file, and return how many layers it covers.

        With `partial`, the file may hold only the first layers, and the rest keep their weights.
        """
        return self.load_weights_from_bytes(read_weights_bytes(path), path, partial=partial)

    def load_weights_from_bytes(self, data: bytes, path: StrPath, *, partial: bool = False) -> int:
        """Do `load_weights` for a file that has been read already. Messages name `path`."""
        cfg = self.net_section.path
        loaded = weights_io.load(self.layers, data, path, cfg, self.dialect, partial)
        covered, self.seen, self._gates_guessed = loaded
        return covered

    def load_start_weights(self, path: StrPath | None = None) -> int:
        """Load any whole or partial weights to train from, and return how many layers they cover.

        The other layers get the cfg's `pretrained=` backbone, which this may download.
        """
        covered = 0 if path is None else self.load_weights(path, partial=True)
        if self.settings.pretrained:
            load_pretrained(self.layers, self.settings, self.net_section, first=covered)
        return covered

    def save_weights(self, path: StrPath) -> None:
        weights = self.take_snapshot()
        if not np.isfinite(weights.values).all():
            raise DusknetError("is not written, because the weights hold NaN or infinity", path)
        write_weights(path, weights)

    def take_snapshot(self) -> Weights:
        """Return a CPU copy of everything that a weights file stores."""
        return weights_io.take_snapshot(self.layers, self.dialect, self.seen, self._gates_guessed)

    def run_layers(
        self,
        x: Tensor,
        keep: Sequence[int],
        visit: Callable[[int, Layer, list[Tensor]], Tensor] = lambda _, layer, xs: layer(*xs),
    ) -> list[Tensor]:
        """Run each layer by calling `visit`, and return the outputs of the layers in `keep`."""
        self.check_input(x)
        outputs = {INPUT: x}
        for index, layer in enumerate(self.layers[: max(keep) + 1]):
            outputs[index] = visit(index, layer, [outputs[source] for source in layer.sources])
            for source in set(layer.sources):
                if self._last_reader[source] == index and source not in keep:
                    del outputs[source]
        return [outputs[index] for index in keep]

    @cached_property
    def _readers(self) -> dict[int, Readers]:
        return find_readers(self.layers, self.shapes)


def _build(context: BuildContext, samples: dict[int, Tensor]) -> tuple[Layer, Tensor]:
    """Return a section's layer, and its output for an empty batch, which gives the output shape."""
    section = context.section
    if section.name not in LAYERS:
        hint = "" if section.name in OTHER_FORKS_LAYERS else suggest_spelling(section.name, LAYERS)
        raise section.make_error(f"the layer [{section.name}] is not supported{hint}")
    with _report_shape_errors(section, context.input):
        layer = LAYERS[section.name](context).eval()
        output = layer(*(samples[source] for source in layer.sources))
    section.warn_of_unread(layer.ignored_options)
    return layer, output


def _find_task_aligned_rules(heads: list[Head]) -> TaskAlignedRules | None:
    """Return the options of the task-aligned loss, which all heads share, if the cfg uses it."""
    rules = [head.task_aligned if isinstance(head, Yolo) else None for head in heads]
    for head, own in zip(heads, rules, strict=True):
        if own != rules[0] or (own and head.options.classes != heads[0].options.classes):
            cause = (
                "assigner=task_aligned trains all heads together, so this one needs the same "
                f"assigner, loss options and classes as the one on line {heads[0].section.line}"
            )
            raise head.section.make_error(cause, "assigner")
    return rules[0] if rules else None


def _check_limits(shape: Shape, section: Section) -> Shape:
    if not 0 < math.prod(shape) <= limits.LAYER_OUTPUTS or shape.channels > limits.CHANNELS:
        bounds = f"1 to {limits.LAYER_OUTPUTS:,} values in at most {limits.CHANNELS:,} channels"
        raise section.make_error(f"[{section.name}] makes {shape}, but the limit is {bounds}")
    return shape


@contextmanager
def _report_shape_errors(section: Section, given: Shape) -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    # Some layers raise ValueError or IndexError if they get a flat (2-D) input, not an image.
    except (RuntimeError, ValueError, IndexError) as error:
        reason = str(error).partition("\n")[0]
        raise section.make_error(
            f"[{section.name}] does not fit its {given} input: {reason}"
        ) from None
