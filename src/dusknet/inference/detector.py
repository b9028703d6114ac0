"""Object detection: resize the images, run the network, decode the boxes and apply NMS."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dusknet.data.resize import (
    LETTERBOX_GREY,
    Resize,
    check_takes_images,
    to_input,
    unletterbox_boxes,
    upload_images,
)
from dusknet.errors import DusknetError
from dusknet.formats.boxes import BoxArrays, Boxes
from dusknet.formats.images import Pixels, convert_channels
from dusknet.graph.trace import fold_constants
from dusknet.inference.engine import Engine
from dusknet.inference.plan import Plan, reset_torch_modes
from dusknet.inference.stream import choose_batch_size
from dusknet.kernels.backend import BoxSelector, DecodeKernel
from dusknet.model.layers.base import INPUT
from dusknet.model.layers.head import HeadOptions
from dusknet.model.network import Network
from dusknet.ops.nms import select_boxes

DEFAULT_NMS = 0.45
Decoder = Callable[[list[Tensor]], list[Tensor]]
"""Turns the heads' outputs into boxes (N, boxes, 4) and scores (N, boxes, classes)."""


@dataclass(frozen=True)
class DetectOptions:
    thresh: float
    nms: float = DEFAULT_NMS
    letter_box: bool = False
    """Keep the image's aspect ratio. If False, the cfg or the Darknet fork may still keep it."""
    proposals: bool = False
    """Ignore the classes, and score each box by its objectness."""
    classes: frozenset[int] | None = None
    """If set, only these classes are detected, and no other takes part in NMS."""
    agnostic_nms: bool = False
    """Let a box suppress boxes of other classes too."""

    def __post_init__(self) -> None:
        for name, value in ("thresh", self.thresh), ("nms", self.nms):
            if not 0 <= value <= 1:
                raise DusknetError(f"{name} must be from 0 to 1, not {value}")


def get_head_options(net: Network) -> HeadOptions:
    """Return the last head's options, used for the whole detector. Raise if there is no head."""
    if not net.heads:
        raise DusknetError(
            "is not a detector: it has no [yolo] or other detection layer", net.net_section.path
        )
    *others, last = net.heads.values()
    for head in others:
        if head.options.classes != last.options.classes:
            cause = (
                f"classes={head.options.classes} differs from classes={last.options.classes} "
                f"in the [{last.section.name}] on line {last.section.line}"
            )
            raise head.section.make_error(cause, "classes")
    check_takes_images(net)
    return last.options


class Detector:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._net = engine.for_still_images(), engine.net
        self._head = get_head_options(engine.net)
        # A plan captures a new CUDA graph for each decoder function, so cache the decoders.
        self._get_decoder = cache(partial(make_decoder, engine.net, engine.device))
        self._selectors: WeakKeyDictionary[Plan, dict[bool, BoxSelector]] = WeakKeyDictionary()
        self._get_class_mask = lru_cache(
            partial(_make_class_mask, self._head.classes, engine.device)
        )
        self._resizes_packed = False
        self.classes = self._head.classes
        self.batch_size = choose_batch_size(engine.net.settings, engine.device)

    def predict(self, images: Sequence[Pixels], options: DetectOptions) -> list[Boxes]:
        with self.submit(images, options) as wait_for_boxes:
            return wait_for_boxes()

    @contextmanager
    def submit(
        self, images: Sequence[Pixels], options: DetectOptions
    ) -> Iterator[Callable[[], list[Boxes]]]:
        """Start detection, and yield a function that waits for it and returns the boxes.

        Call that function inside the `with` block. Afterwards another run may reuse the buffers.
        """
        # Upload before taking the plan's lock, so that another thread's batch can run meanwhile.
        packed = self._upload(images) if self._resizes_packed else None
        with self._engine.plan((len(images), *self._net.shapes[INPUT])) as plan:
            self._resizes_packed = plan.writer is not None
            resizes = self.preprocess(plan, images, options, packed)
            boxes, scores = self.forward(plan, options)
            wait = self.postprocess(plan, unletterbox_boxes(boxes, resizes), scores, options)
            sizes = [image.shape[1::-1] for image in images]
            yield lambda: [Boxes(*arrays, size) for arrays, size in zip(wait(), sizes, strict=True)]

    def preprocess(
        self, plan: Plan, images: Sequence[Pixels], options: DetectOptions, packed: Tensor | None
    ) -> list[Resize]:
        """Resize the images into the plan's input buffer. Return how each one was resized.

        `packed` is the result of `upload_images`, if the images have been uploaded already.
        """
        settings, device = self._net.settings, self._engine.device
        letter_box = options.letter_box or settings.letter_box or self._net.dialect.letter_box
        size = settings.width, settings.height
        sizes = [(image.shape[1], image.shape[0]) for image in images]
        resizes = [Resize.from_sizes(each, size, letter_box) for each in sizes]
        if plan.writer:
            packed = self._upload(images) if packed is None else packed
            plan.writer.resize(packed, sizes, [each.inner for each in resizes], LETTERBOX_GREY)
        elif plan.backend and plan.backend.resize:
            for out, resize, image in zip(plan.input, resizes, images, strict=True):
                pixels = convert_channels(image, settings.channels)
                plan.backend.resize(pixels, out, resize.inner, LETTERBOX_GREY)
        else:
            for index, (resize, image) in enumerate(zip(resizes, images, strict=True)):
                plan.input[index].copy_(resize.apply(to_input(image, settings.channels, device))[0])
        return resizes

    def forward(self, plan: Plan, options: DetectOptions) -> list[Tensor]:
        """Run the network and decode its boxes and scores. On a GPU this is one CUDA graph."""
        kernels = plan.backend.detection if plan.backend else None
        return plan.run(self._get_decoder(options.proposals, kernels and kernels.decode_head))

    def postprocess(
        self, plan: Plan, boxes: Tensor, scores: Tensor, options: DetectOptions
    ) -> Callable[[], list[BoxArrays]]:
        """Start thresholding and NMS, and return a function that waits for their result."""
        beta = None if options.proposals else self._head.nms_beta
        if options.classes is not None:
            scores = scores * self._get_class_mask(options.classes)
        arguments = boxes, scores, options.thresh, options.nms, beta, options.agnostic_nms
        kernels = plan.backend.detection if plan.backend else None
        if kernels is None:
            return partial(
                select_boxes, *arguments, plan.backend.suppress if plan.backend else None
            )
        selectors = self._selectors.setdefault(plan, {})
        if options.proposals not in selectors:
            with reset_torch_modes(scores.device):
                selectors[options.proposals] = kernels.make_box_selector(
                    scores.shape, scores.device
                )
        wait = selectors[options.proposals](*arguments)
        # If too many boxes pass the threshold, the kernel returns None, so fall back to PyTorch.
        return lambda: wait() or select_boxes(*arguments)

    def _upload(self, images: Sequence[Pixels]) -> Tensor:
        self._engine.check_process()
        return upload_images(images, self._net.settings.channels, self._engine.device)


def _make_class_mask(count: int, device: torch.device, classes: frozenset[int]) -> Tensor:
    return torch.tensor([class_id in classes for class_id in range(count)], device=device)


def make_decoder(
    net: Network, device: torch.device, proposals: bool, kernel: DecodeKernel | None = None
) -> Decoder:
    """Make a function that decodes the heads. With `proposals`, objectness is the only score."""
    if kernel and not proposals:
        decode = _make_kernel_decoder(net, device, kernel)
    else:
        decode = _make_pytorch_decoder(net, device, proposals)
    return lambda outputs: decode([output.float() for output in outputs])


def _make_pytorch_decoder(net: Network, device: torch.device, proposals: bool) -> Decoder:
    def decode(outputs: list[Tensor]) -> list[Tensor]:
        boxes, objectness, probabilities = net.decode(outputs)
        scores = objectness[..., None]
        return [boxes, scores if proposals else scores * probabilities]

    empty_batches = [torch.empty(0, *net.shapes[index], device=device) for index in net.heads]
    return fold_constants(decode, empty_batches)


def _make_kernel_decoder(net: Network, device: torch.device, kernel: DecodeKernel) -> Decoder:
    """Decode each head in one kernel launch, where PyTorch would take ten or more."""
    anchors = [_upload_anchors(net, index, device) for index in net.heads]

    def decode(outputs: list[Tensor]) -> list[Tensor]:
        heads = [head.split_output(x) for head, x in zip(net.heads.values(), outputs, strict=True)]
        counts = [head.objectness.shape[1:].numel() for head in heads]
        shape = len(outputs[0]), sum(counts)
        boxes = outputs[0].new_empty(*shape, 4)
        scores = outputs[0].new_empty(*shape, heads[0].classes.shape[2])
        slices = boxes.split(counts, 1), scores.split(counts, 1)
        for arguments in zip(heads, anchors, *slices, strict=True):
            kernel(*arguments)
        return [boxes, scores]

    return decode


def _upload_anchors(net: Network, index: int, device: torch.device) -> Tensor | None:
    """Return a head's anchors as fractions of the image, or None if it has none."""
    head = net.heads[index]
    if not (anchors := head.list_own_anchors()):
        return None
    width, height = head.get_anchor_units(net.shapes[index], net.shapes[INPUT][1:])
    fractions = [(w / width, h / height) for w, h in anchors]
    return torch.tensor(fractions, dtype=torch.float32, device=device)
