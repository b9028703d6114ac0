"""Object detection: resize the images, run the network, decode the boxes and apply NMS."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dusknet.data.resize import (
    LETTERBOX_GREY,
    Resize,
    check_takes_images,
    to_input,
    unletterbox_boxes,
    upload_image,
)
from dusknet.errors import DusknetError
from dusknet.formats.boxes import Boxes
from dusknet.formats.images import Pixels
from dusknet.graph.trace import fold_constants
from dusknet.inference.engine import Engine
from dusknet.inference.plan import Plan, reset_torch_modes
from dusknet.inference.stream import choose_batch_size, read_batches
from dusknet.kernels.backend import BoxSelector, YoloKernel
from dusknet.model.layers.base import INPUT
from dusknet.model.layers.head import HeadOptions
from dusknet.model.layers.yolo import Yolo
from dusknet.model.network import Network
from dusknet.ops.grid import normalize_anchors
from dusknet.ops.nms import select_boxes

DEFAULT_NMS = 0.45
Decoder = Callable[[list[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class DetectOptions:
    thresh: float
    nms: float
    letter_box: bool = False
    """Keep the aspect ratio even if neither the cfg nor the dialect asks for it."""
    proposals: bool = False
    """Ignore the classes, and score each box by its objectness."""

    def __post_init__(self) -> None:
        for name, value in ("thresh", self.thresh), ("nms", self.nms):
            if not 0 <= value <= 1:
                raise DusknetError(f"{name} must be from 0 to 1, not {value}")


def get_head_options(net: Network) -> HeadOptions:
    """The options that speak for the whole detector. Raises if the network is none."""
    if not net.heads:
        raise DusknetError("is not a detector: it has no [yolo] or the like", net.net_section.path)
    *others, last = net.heads.values()
    for head in others:
        if head.options.classes != last.options.classes:
            cause = (
                f"classes={head.options.classes} differs from classes={last.options.classes} "
                f"in the [{last.section.name}] on line {last.section.line}"
            )
            raise head.section.error(cause, "classes")
    check_takes_images(net)
    return last.options


class Detector:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._net = engine.for_still_images(), engine.net
        self._head = get_head_options(engine.net)
        self._size = engine.net.settings.width, engine.net.settings.height
        self._decoder = cache(partial(make_decoder, engine.net, engine.device))
        self._selectors: WeakKeyDictionary[Plan, dict[bool, BoxSelector]] = WeakKeyDictionary()
        self.batch = choose_batch_size(engine.net.settings, engine.device)

    def find(self, images: Sequence[Pixels], search: DetectOptions) -> list[Boxes]:
        """What is in these RGB images, run as one batch."""
        with self.finding(images, search) as results:
            return results()

    @contextmanager
    def finding(
        self, images: Sequence[Pixels], search: DetectOptions
    ) -> Iterator[Callable[[], list[Boxes]]]:
        """`find` in two halves, between which a GPU works and the host is free."""
        fits, sizes = self._fits(images, search), [image.shape[1::-1] for image in images]
        with self._engine.plan((len(images), *self._net.shapes[INPUT])) as plan:
            for index, (fit, image) in enumerate(zip(fits, images, strict=True)):
                self._load(plan, index, fit, image)
            detection = plan.backend and plan.backend.detection
            kernel = detection and detection.decode_yolo
            boxes, scores = plan.run(self._decoder(search.proposals, kernel))
            selector = self._selector(plan, scores, search)
            yield self._selecting(boxes, scores, fits, sizes, search, selector)

    def scan(self, paths: Sequence[Path], search: DetectOptions) -> Iterator[tuple[int, Boxes]]:
        """Each readable file's index and boxes."""
        for images in read_batches(paths, self.batch):
            yield from zip(images, self.find(list(images.values()), search), strict=True)

    def select(
        self,
        outputs: list[Tensor],
        fits: list[Resize],
        sizes: list[tuple[int, int]],
        search: DetectOptions,
    ) -> list[Boxes]:
        """Decode the heads' outputs, and keep what passes the threshold and NMS."""
        boxes, scores = self._decoder(search.proposals)(outputs)
        return self._selecting(boxes, scores, fits, sizes, search, None)()

    def _selecting(
        self,
        boxes: Tensor,
        scores: Tensor,
        fits: list[Resize],
        sizes: list[tuple[int, int]],
        search: DetectOptions,
        selector: BoxSelector | None,
    ) -> Callable[[], list[Boxes]]:
        beta = None if search.proposals else self._head.nms_beta
        given = unletterbox_boxes(boxes, fits), scores, search.thresh, search.nms, beta
        selected = selector(*given) if selector else lambda: None

        def results() -> list[Boxes]:
            found = selected() or select_boxes(*given)
            return [Boxes(*columns, size) for columns, size in zip(found, sizes, strict=True)]

        return results

    def _selector(self, plan: Plan, scores: Tensor, search: DetectOptions) -> BoxSelector | None:
        if not (plan.backend and plan.backend.detection):
            return None
        if search.proposals not in (known := self._selectors.setdefault(plan, {})):
            with reset_torch_modes(scores.device):
                known[search.proposals] = plan.backend.detection.make_box_selector(
                    scores.shape, scores.device
                )
        return known[search.proposals]

    def _fits(self, images: Sequence[Pixels], search: DetectOptions) -> list[Resize]:
        net = self._net
        letter_box = search.letter_box or net.settings.letter_box or net.dialect.letter_box
        return [Resize.of(image.shape[1::-1], self._size, letter_box) for image in images]

    def _load(self, plan: Plan, index: int, fit: Resize, image: Pixels) -> None:
        channels, device = self._net.settings.channels, self._engine.device
        if plan.writer:
            plan.writer.fit(index, upload_image(image, channels, device), fit.inner, LETTERBOX_GREY)
        else:
            plan.input[index].copy_(fit.apply(to_input(image, channels, device))[0])


def make_decoder(
    net: Network, device: torch.device, proposals: bool, kernel: YoloKernel | None = None
) -> Decoder:
    """With `proposals`, a box's one score is its objectness."""
    yolos = [head for head in net.heads.values() if type(head) is Yolo]
    if kernel and not proposals and len(yolos) == len(net.heads):
        decode = _by_kernel(yolos, net.shapes[INPUT][1:], kernel)
    else:
        decode = _by_pytorch(net, device, proposals)
    return lambda outputs: decode([output.float() for output in outputs])


def _by_pytorch(net: Network, device: torch.device, proposals: bool) -> Decoder:
    def decode(outputs: list[Tensor]) -> list[Tensor]:
        boxes, objectness, probabilities = net.predictions(outputs)
        scores = objectness[..., None]
        return [boxes, scores if proposals else scores * probabilities]

    nothings = [torch.empty(0, *net.shapes[index], device=device) for index in net.heads]
    return fold_constants(decode, nothings)


def _by_kernel(heads: list[Yolo], input_size: tuple[int, int], kernel: YoloKernel) -> Decoder:
    """One launch a head, where PyTorch takes ten."""
    anchors = [normalize_anchors(head.anchors.float(), input_size)[head.mask] for head in heads]

    def decode(outputs: list[Tensor]) -> list[Tensor]:
        slots = [len(own) * x.shape[2:].numel() for own, x in zip(anchors, outputs, strict=True)]
        whole = len(outputs[0]), sum(slots)
        boxes, scores = (outputs[0].new_empty(*whole, n) for n in (4, heads[0].options.classes))
        parts = boxes.split(slots, 1), scores.split(slots, 1)
        for head, own, output, *results in zip(heads, anchors, outputs, *parts, strict=True):
            kernel(output, own, head.options.new_coords, *results)
        return [boxes, scores]

    return decode
