"""Turning each node of a graph into something to run."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from dusknet.compiler.arena import Arena
from dusknet.compiler.bits import FLOATS, SIGNS, is_kernel_output
from dusknet.compiler.editing import arguments
from dusknet.compiler.pipeline import Program
from dusknet.kernels.binary import BinaryKernels
from dusknet.kernels.filters import Filters
from dusknet.kernels.maps import Launch, new_map
from dusknet.ops import signs

Values = dict[Node, Any]


class Step(NamedTuple):
    node: Node
    kernel: str
    run: Callable[[Values], Any]
    """Takes the values that are live, and returns the node's."""


class Lowering:
    """Kernels write maps that are set aside here, once. PyTorch's calls allocate their own."""

    def __init__(self, program: Program, images: int) -> None:
        self._program, self._images = program, images
        self.arena = Arena(program.target.device)

    def input_map(self, node: Node) -> Tensor:
        shape, target = self._shape(node), self._program.target
        if any(_is_fused(user) and user.args[0] is node for user in node.users):
            return self._kernels.image_map(shape, target.device, _margin(node))
        return new_map(shape, target.dtype, target.device)

    def step(self, node: Node, values: Values, dying: list[Node]) -> Step:
        """`values` are those that are live before the node, and `dying` is read last by it."""
        given: Any = map_arg(node.args, values.__getitem__)
        match node.target:
            case signs.fused_convolve:
                return self._convolve(node, values, dying)
            case signs.pack_signs:  # PyTorch's result may be elsewhere each time
                packed, pack = self._signs(node, values), self._kernels.pack_signs
                kernel = pack(given[0], packed).kernel
                (x,) = arguments(node)
                return Step(node, kernel, lambda now: _launch(pack(now[x], packed), packed))
            case signs.pool_signs:
                pooled = self._signs(node, values)
                return _bound(node, self._kernels.pool_signs(given[0], pooled, *given[1:]), pooled)
            case signs.upsample_signs:
                (small, factor), large = given, self._signs(node, values)
                blocks = large.unflatten(3, (-1, factor)).unflatten(2, (-1, factor))
                copy = partial(blocks.copy_, small[:, :, :, None, :, None])
                return _bound(node, Launch("PyTorch", copy), large)
            case signs.join_signs:
                (parts,), joined = given, self._signs(node, values)
                places = joined.split([part.shape[1] for part in parts], 1)
                copies = Launch("PyTorch", lambda: [*map(Tensor.copy_, places, parts)])
                return _bound(node, copies, joined)
        return Step(node, "PyTorch", partial(_call, node))

    @property
    def _kernels(self) -> BinaryKernels:
        assert self._program.kernels is not None
        return self._program.kernels

    def _convolve(self, node: Node, values: Values, dying: list[Node]) -> Step:
        x, filters, residual = arguments(node)
        wanted = {user.args[1]: user for user in node.users}
        packed = self._signs(wanted[SIGNS], values) if SIGNS in wanted else None
        from_kernel = residual and is_kernel_output(residual)
        # Each lane reads its residuals before it writes, so a last use may be written over.
        spent = residual if from_kernel and residual in dying and residual is not x else None
        live = [value for owner, value in values.items() if owner is not spent]
        floats = self._floats(wanted[FLOATS], live) if FLOATS in wanted else None

        added = values[residual] if from_kernel else None
        if residual and not from_kernel:
            added = self._floats(node, live) if floats is None else floats
        launch = self._kernels.convolve(filters, values[x], added, floats, packed)

        def run(now: Values) -> tuple[Tensor | None, Tensor | None]:
            if added is not None and not from_kernel:
                added.copy_(now[residual])
            return _launch(launch, (floats, packed))

        return Step(node, launch.kernel, run)

    def _floats(self, node: Node, live: list[object]) -> Tensor:
        dtype, multiple = self._program.target.dtype, self._kernels.output_channel_multiple
        return self.arena.take(self._shape(node), dtype, _margin(node), multiple, live)

    def _signs(self, node: Node, values: Values) -> Tensor:
        return self.arena.take(self._shape(node), torch.int32, _margin(node), 1, values.values())

    def _shape(self, node: Node) -> tuple[int, ...]:
        return self._images, *node.meta["shape"]


def _is_fused(node: Node) -> bool:
    return node.target is signs.fused_convolve


def _margin(node: Node) -> int:
    readers: list[Filters] = [arguments(user)[1] for user in node.users if _is_fused(user)]
    return max((filters.padding for filters in readers), default=0)


def _bound(node: Node, launch: Launch, result: Tensor) -> Step:
    return Step(node, launch.kernel, lambda _: _launch(launch, result))


def _launch(launch: Launch, result: Any) -> Any:
    launch.run()
    return result


def _call(node: Node, values: Values) -> Any:
    given, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*given, **keywords)  # type: ignore[operator]
