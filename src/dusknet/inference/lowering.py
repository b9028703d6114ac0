"""Turning each node of a graph into something to run."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from dusknet.graph.compile import Program
from dusknet.graph.edit import get_args
from dusknet.graph.passes.concat import is_buffer
from dusknet.graph.passes.fuse_conv import BITS, FLOATS, is_kernel_output
from dusknet.inference.arena import Arena
from dusknet.kernels.backend import Backend, ImageWriter
from dusknet.kernels.buffers import Launch, allocate_buffer
from dusknet.kernels.specs import ConvSpec
from dusknet.ops import binary, fused

Values = dict[Node, Any]


class Step(NamedTuple):
    node: Node
    kernel: str
    run: Callable[[Values], Any]
    """Takes the values that are live, and returns the node's."""
    fixed: "Fixed | None" = None


class Fixed(NamedTuple):
    """A step that always does the same, and whose result is always in the same place."""

    launch: Launch | None
    result: Any


class Lowering:
    """Kernels write maps that are set aside here, once. PyTorch's calls allocate their own."""

    def __init__(self, program: Program, images: int) -> None:
        self._program, self._images = program, images
        self.arena = Arena(program.target.device)
        self._joined: dict[Node, Tensor] = {}

    def input_map(self, node: Node) -> tuple[Tensor, ImageWriter | None]:
        shape, target = self._shape(node), self._program.target
        if not any(_is_fused(user) and user.args[0] is node for user in node.users):
            return allocate_buffer(shape, target.dtype, target.device), None
        home = self._kernels.image_map(shape, target.device, _margin(node))
        detection = self._kernels.detection
        return home, detection.make_image_writer(home) if detection else None

    def step(self, node: Node, values: Values, dying: list[Node]) -> Step:
        """`values` are those that are live before the node, and `dying` is read last by it."""
        given: Any = map_arg(node.args, values.__getitem__)
        match node.target:
            case fused.fused_convolve:
                return self._convolve(node, values, dying)
            case binary.pack_bits:  # PyTorch's result may be elsewhere each time
                packed, pack = self._signs(node, values), self._kernels.pack_bits
                kernel = pack(given[0], packed).kernel
                (x,) = get_args(node)
                return Step(node, kernel, lambda now: _launch(pack(now[x], packed), packed))
            case binary.pool_bits:
                pooled = self._signs(node, values)
                return _bound(node, self._kernels.pool_bits(given[0], pooled, *given[1:]), pooled)
            case binary.upsample_bits:
                (small, factor), large = given, self._signs(node, values)
                blocks = large.unflatten(3, (-1, factor)).unflatten(2, (-1, factor))
                copy = partial(blocks.copy_, small[:, :, :, None, :, None])
                return _bound(node, Launch("PyTorch", copy), large)
            case binary.concat_bits:
                (parts,), joined = given, self._signs(node, values)
                places = joined.split([part.shape[1] for part in parts], 1)
                copies = Launch("PyTorch", lambda: [*map(Tensor.copy_, places, parts)])
                return _bound(node, copies, joined)
            case fused.copy_to_buffer:
                (x,), home = get_args(node), self._floats(node, list(values.values()))
                return Step(node, "PyTorch", lambda now: home.copy_(now[x]))
            case fused.resample:
                assert self._kernels.floats is not None
                y = self._floats(node, list(values.values()))
                return _bound(node, self._kernels.floats.resample(given[0], y, *given[1:]), y)
            case fused.view_channels:
                return _in_place(node, fused.view_channels(*given))
            case fused.concat_buffers:
                return _in_place(node, self._joined[node])
        if is_kernel_output(node):
            return _in_place(node, _call(node, values))
        return Step(node, "PyTorch", partial(_call, node))

    @property
    def _kernels(self) -> Backend:
        assert self._program.backend is not None
        return self._program.backend

    def _convolve(self, node: Node, values: Values, dying: list[Node]) -> Step:
        x, filters, residual = get_args(node)
        wanted = {user.args[1]: user for user in node.users}
        packed = self._signs(wanted[BITS], values) if BITS in wanted else None
        from_kernel = residual and is_buffer(residual)
        # Each lane reads its residuals before it writes, so a last use may be written over.
        spent = residual if from_kernel and residual in dying and residual is not x else None
        if FLOATS in wanted and "place" in wanted[FLOATS].meta:
            spent = None  # a part lies elsewhere in its map than the residual does
        live = [value for owner, value in values.items() if owner is not spent]
        added = values[residual] if from_kernel else None
        floats = self._floats(wanted[FLOATS], live, added) if FLOATS in wanted else None
        if residual and not from_kernel:
            added = self._floats(node, live) if floats is None else floats
        launch = self._kernels.convolve(filters, values[x], added, floats, packed)

        if added is None or from_kernel:
            return _bound(node, launch, (floats, packed))

        def run(now: Values) -> tuple[Tensor | None, Tensor | None]:
            added.copy_(now[residual])
            return _launch(launch, (floats, packed))

        return Step(node, launch.kernel, run)

    def _floats(self, node: Node, live: list[object], spent: Tensor | None = None) -> Tensor:
        """A part of a join is a view of the whole, which is set aside for its first part."""
        if "place" in node.meta:
            nested = [node]  # each is a part of the next
            while "place" in nested[-1].meta and nested[-1] not in self._joined:
                nested.append(nested[-1].meta["place"][0])
            if (outermost := nested.pop()) not in self._joined:
                self._joined[outermost] = self._floats(outermost, live)
            for part in reversed(nested):
                whole, start = part.meta["place"]
                view = self._joined[whole].narrow(1, start, part.meta["shape"][0])
                if part is not node:
                    self._joined[part] = view
            return view
        squashed = (
            is_kernel_output(node) and get_args(get_args(node)[0])[1].head_activation is not None
        )
        dtype = torch.float32 if squashed else self._program.target.dtype
        margin = _margin(node) if self._kernels.floats and self._kernels.floats.need_margins else 0
        multiple = self._kernels.channel_multiple(node.meta["shape"][0])
        return self.arena.take(self._shape(node), dtype, margin, multiple, live, spent)

    def _signs(self, node: Node, values: Values) -> Tensor:
        return self.arena.take(self._shape(node), torch.int32, _margin(node), 1, values.values())

    def _shape(self, node: Node) -> tuple[int, ...]:
        return self._images, *node.meta["shape"]


def _is_fused(node: Node) -> bool:
    return node.target is fused.fused_convolve


def _margin(node: Node) -> int:
    """What is read of this map's surroundings, through any view of it."""
    margin, views = 0, [node]
    while views:
        view = views.pop()
        readers: list[ConvSpec] = [get_args(user)[1] for user in view.users if _is_fused(user)]
        margin = max([margin, *(filters.padding for filters in readers)])
        views += [user for user in view.users if user.target is fused.view_channels]
        views += get_args(view)[0] if view.target is fused.concat_buffers else []
    return margin


def _bound(node: Node, launch: Launch, result: Any) -> Step:
    return Step(node, launch.kernel, lambda _: _launch(launch, result), Fixed(launch, result))


def _in_place(node: Node, result: Tensor) -> Step:
    return Step(node, "none: in place", lambda _: result, Fixed(None, result))


def _launch(launch: Launch, result: Any) -> Any:
    launch.run()
    return result


def _call(node: Node, values: Values) -> Any:
    given, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*given, **keywords)  # type: ignore[operator]
