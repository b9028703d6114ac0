"""Turning each graph node into a runnable step: a kernel with its buffers, or a PyTorch call."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from dusknet.graph.compile import Program
from dusknet.graph.edit import BITS, FLOATS, get_args, is_buffer, is_kernel_output
from dusknet.kernels.backend import Backend, ImageWriter
from dusknet.kernels.buffers import Launch, TensorSpec, allocate, allocate_buffer
from dusknet.ops import binary, fused, int8

Values = dict[Node, Any]


class Step(NamedTuple):
    node: Node
    kernel: str
    run: Callable[[Values], Any]  # Computes the node's value from earlier nodes' values.
    # The output, if it is known in advance because `run` only returns a view or calls `launch`.
    result: Any = None
    launch: Launch | None = None


class Lowering:
    """Builds the steps of one plan, and allocates the buffers that every run then reuses."""

    def __init__(self, program: Program, batch_size: int) -> None:
        self._program, self._batch_size = program, batch_size
        self._arena = _Arena(program.target.device)
        self._concats: dict[Node, Tensor] = {}

    def allocate_input(self, node: Node) -> tuple[Tensor, ImageWriter | None]:
        shape, target = self._get_shape(node), self._program.target
        kernels = (user for user in node.users if _is_fused(user) or user.target is int8.quantize)
        if not any(user.args[0] is node for user in kernels):
            return allocate_buffer(shape, target.dtype, target.device), None
        buffer = self._backend.allocate_input(shape, target.device, _find_halo(node))
        detection = self._backend.detection
        return buffer, detection.make_image_writer(buffer) if detection else None

    def lower(self, node: Node, values: Values, dying: list[Node]) -> Step:
        """Make the step for `node`. `dying` lists the inputs that no later node reads."""
        args: Any = map_arg(node.args, values.__getitem__)
        match node.target:
            case fused.fused_convolve:
                return self._lower_conv(node, values, dying)
            case binary.pack_bits:
                # The input's address may change between runs, so rebuild the launch each time.
                (x,) = get_args(node)
                out, pack = self._allocate_bits(node, values), self._backend.pack_bits
                kernel = pack(values[x], out).kernel
                return Step(node, kernel, lambda live: _launch(pack(live[x], out), out))
            case binary.pool_bits:
                out = self._allocate_bits(node, values)
                return _make_static(node, self._backend.pool_bits(args[0], out, *args[1:]), out)
            case binary.upsample_bits:
                (small, factor), out = args, self._allocate_bits(node, values)
                blocks = out.unflatten(3, (-1, factor)).unflatten(2, (-1, factor))
                copy = Launch("PyTorch", partial(blocks.copy_, small[:, :, :, None, :, None]))
                return Step(node, copy.kernel, lambda _: _launch(copy, out))
            case binary.concat_bits:
                (parts,), out = args, self._allocate_bits(node, values)
                slices = out.split([part.shape[1] for part in parts], 1)
                copy = Launch("PyTorch", lambda: [*map(Tensor.copy_, slices, parts)])
                return Step(node, copy.kernel, lambda _: _launch(copy, out))
            case fused.copy_to_buffer:
                (x,), out = get_args(node), self._allocate_output(node, values.values())
                return Step(node, "PyTorch", lambda live: out.copy_(live[x]))
            case fused.resample:
                out = self._allocate_output(node, values.values())
                return _make_static(node, self._backend.resample(args[0], out, *args[1:]), out)
            case int8.quantize:
                out = self._allocate_output(node, values.values())
                return _make_static(node, self._backend.quantize(args[0], out, args[1]), out)
            case fused.view_channels:
                return _make_view(node, fused.view_channels(*args))
            case fused.concat_buffers:
                return _make_view(node, self._concats[node])
        if is_kernel_output(node):
            return _make_view(node, _call(node, values))
        return Step(node, "PyTorch", partial(_call, node))

    @property
    def _backend(self) -> Backend:
        assert self._program.backend is not None
        return self._program.backend

    def _lower_conv(self, node: Node, values: Values, dying: list[Node]) -> Step:
        x, conv, residual = get_args(node)
        outputs = {user.args[1]: user for user in node.users}
        bits = self._allocate_bits(outputs[BITS], values) if BITS in outputs else None
        in_buffer = residual and is_buffer(residual)
        # The output may overwrite a residual that no later node needs, because the kernel reads
        # each element before writing it. That is unsafe if the output is a slice of a concat's
        # buffer, whose elements lie at different offsets from the residual's.
        is_slice = FLOATS in outputs and "concat_slice" in outputs[FLOATS].meta
        in_place = in_buffer and residual in dying and residual is not x and not is_slice
        live = [value for owner, value in values.items() if not (in_place and owner is residual)]
        addend = values[residual] if in_buffer else None
        floats = self._allocate_output(outputs[FLOATS], live, addend) if FLOATS in outputs else None
        if residual and not in_buffer:
            addend = self._allocate_output(node, live) if floats is None else floats
        launch = self._backend.conv(conv, values[x], addend, floats, bits)
        if addend is None or in_buffer:
            return _make_static(node, launch, (floats, bits))

        def copy_and_launch(current: Values) -> tuple[Tensor | None, Tensor | None]:
            addend.copy_(current[residual])
            return _launch(launch, (floats, bits))

        return Step(node, launch.kernel, copy_and_launch)

    def _allocate_output(
        self, node: Node, live: Iterable[object], reuse: Tensor | None = None
    ) -> Tensor:
        if "concat_slice" in node.meta:
            return self._slice_concat(node, live)
        conv = get_args(get_args(node)[0])[1] if is_kernel_output(node) else None
        is_head = conv and conv.head_activation is not None
        dtype = torch.float32 if is_head else self._program.target.dtype
        wanted = TensorSpec(self._get_shape(node), dtype, _find_halo(node))
        if quantization := node.meta.get("quantization"):
            zero_point = quantization.zero_point if wanted.halo else 0
            wanted = wanted._replace(dtype=torch.uint8, zero_point=zero_point)
        return self._arena.take(self._backend.buffer_spec(wanted), live, reuse)

    def _slice_concat(self, node: Node, live: Iterable[object]) -> Tensor:
        """Return the node's slice of a concat's output, which is allocated on first use."""
        nested = [node]  # Concats can nest. Each node in this list is an input of the next.
        while "concat_slice" in nested[-1].meta and nested[-1] not in self._concats:
            nested.append(nested[-1].meta["concat_slice"][0])
        if (outermost := nested.pop()) not in self._concats:
            self._concats[outermost] = self._allocate_output(outermost, live)
        for part in reversed(nested):
            concat, start = part.meta["concat_slice"]
            view = self._concats[concat].narrow(1, start, part.meta["shape"][0])
            if part is not node:
                self._concats[part] = view
        return view

    def _allocate_bits(self, node: Node, values: Values) -> Tensor:
        spec = TensorSpec(self._get_shape(node), torch.int32, _find_halo(node))
        return self._arena.take(spec, values.values(), None)

    def _get_shape(self, node: Node) -> tuple[int, ...]:
        return self._batch_size, *node.meta["shape"]


class _Arena:
    """A pool of memory blocks. An unpadded buffer may reuse any free block that is large enough.

    Padding (a border of pixels, or extra channels) must keep its zero point, so a padded buffer may
    only reuse a block that has the same `TensorSpec`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: dict[Hashable, list[Tensor]] = defaultdict(list)

    def take(self, spec: TensorSpec, live: Iterable[object], reuse: Tensor | None) -> Tensor:
        """Return a buffer that shares no memory with the `live` tensors, which are still needed."""
        # For an in-place add, the buffer may coincide with `reuse`. A partial overlap is unsafe.
        busy = {_get_base(tensor) for tensor in _flatten_tensors(live)}
        is_padded = spec.halo or spec.shape[1] % spec.channel_multiple
        blocks = self._blocks[spec if is_padded else spec.dtype]
        for block in sorted(blocks, key=len):
            if len(block) >= spec.numel and _get_base(block) not in busy:
                free = spec.view(block)
                if reuse is None or _get_base(reuse) != _get_base(block) or free.is_set_to(reuse):
                    return free
        blocks.append(allocate(spec.numel, spec.dtype, self._device))
        if spec.zero_point:
            blocks[-1].fill_(spec.zero_point)
        return spec.view(blocks[-1])


def _is_fused(node: Node) -> bool:
    return node.target is fused.fused_convolve


def _find_halo(node: Node) -> int:
    """Return the largest padding of any convolution that reads this buffer or a view of it."""
    halo, views = 0, [node]
    while views:
        view = views.pop()
        readers = (get_args(user)[1].chain[0] for user in view.users if _is_fused(user))
        halo = max([halo, *(conv.padding for conv in readers)])
        views += [user for user in view.users if user.target is fused.view_channels]
        views += get_args(view)[0] if view.target is fused.concat_buffers else []
    return halo


def _make_static(node: Node, launch: Launch, result: Any) -> Step:
    return Step(node, launch.kernel, lambda _: _launch(launch, result), result, launch)


def _make_view(node: Node, result: Tensor) -> Step:
    return Step(node, "none: in place", lambda _: result, result)


def _launch(launch: Launch, result: Any) -> Any:
    launch.run()
    return result


def _call(node: Node, values: Values) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _get_base(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _flatten_tensors(values: Iterable[object]) -> Iterable[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _flatten_tensors(value)
