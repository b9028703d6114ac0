"""Choosing a device's kernels. Inference uses a `Backend`, and training uses Triton."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any, Literal, NamedTuple, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from dusknet.devices import use_device
from dusknet.errors import DusknetError
from dusknet.formats.boxes import BoxArrays
from dusknet.formats.images import Pixels
from dusknet.kernels.buffers import Launch, TensorSpec
from dusknet.kernels.heads import HeadOutput
from dusknet.kernels.specs import ConvSpec, Quantization
from dusknet.log import warn_once

_TURING = (7, 5)
ConvKind = Literal["float", "int8", "binary"]
MaybeTensor = Tensor | None
Sizes = Sequence[tuple[int, int]]
BoxSelector = Callable[
    [Tensor, Tensor, float, float, float | None, bool], Callable[[], list[BoxArrays] | None]
]
"""Starts NMS on (boxes, scores, thresh, max_iou, beta, agnostic), and returns a function to wait.
That function returns each image's boxes, or None if more pass `thresh` than the kernel can hold."""
NmsKernel = Callable[[Tensor, Tensor, float, float | None], Tensor]
"""Returns a mask of the sorted boxes that survive NMS: (boxes, groups, max_iou, beta)."""
ResizeKernel = Callable[[Pixels, Tensor, tuple[int, int], float], None]
"""Resizes an image in host memory into a slot of the input: (image, out, size, background)."""
RenderKernel = Callable[[Sequence[Pixels], NDArray[Any], Pixels], None]
"""Draws an augmented training image in host memory: (sources, patches, out)."""
DecodeKernel = Callable[[HeadOutput, MaybeTensor, Tensor, Tensor], None]
"""Decodes a detection head into boxes and scores: (output, anchors, boxes, scores)."""


class Unavailable(Exception):
    """Raised when a device and dtype have no backend. The message gives the reason."""


class ImageWriter(Protocol):
    """Kernels that fill the network's input, by copying a float batch or resizing uint8 images."""

    def load(self, x: Tensor) -> None: ...
    def resize(self, packed: Tensor, sizes: Sizes, resized: Sizes, background: float) -> None: ...


class DetectionKernels(NamedTuple):
    make_image_writer: Callable[[Tensor], ImageWriter]
    decode_head: DecodeKernel
    make_box_selector: Callable[[tuple[int, ...], torch.device], BoxSelector]


class Backend(Protocol):
    """A device's inference kernels. See `ops.fused` and `ops.binary` for PyTorch equivalents."""

    image_dtype: torch.dtype  # The dtype in which a first layer's kernel can read the input image.
    channel_alignment: int  # A channel slice of a tensor must start at a multiple of this number.
    byte_alignment: int  # A slice of int8 activations must start at a multiple of this number.
    fuses_floats: bool = True  # If False, PyTorch runs the float convolutions and pools.
    activates_after_add: bool = False  # Whether float kernels apply `ConvSpec.slope_after_add`.
    merges_layers: bool = False  # Whether to merge sibling convolutions and a head's branches.
    has_int8: bool = False  # If False, int8 layers compute in floats that are rounded alike.
    quantizes_image: bool = False  # If False, an int8 first layer reads the image as floats.
    detection: DetectionKernels | None = None
    suppress: NmsKernel | None = None  # For a backend whose thresholding is left to PyTorch.
    resize: ResizeKernel | None = None  # For a backend that has no `ImageWriter`.
    render: RenderKernel | None = None  # For the CPU. A GPU augments with Triton.

    def unsupported(self, conv: ConvSpec, kind: ConvKind) -> str | None:
        """Return the reason why PyTorch must run `conv`, or None if a kernel can.

        The kind "binary" means an XNOR convolution, or a float first layer that writes packed bits.
        """
        if conv.groups > 1 and kind == "binary":
            return "the binary kernels take no groups"
        if conv.groups > 1 and not conv.depthwise:
            return f"the {kind} kernels take no groups of several channels"
        if conv.dilation > 1:
            return f"the {kind} kernels take no dilation"
        return None

    def should_chain(self, convs: Sequence[ConvSpec], size: Sequence[int]) -> bool:
        """Whether these float layers run faster as one step, on an input of this size."""
        return False

    def can_pool(self, conv: ConvSpec, /) -> bool:
        """Whether a convolution of the input image can run together with its `pool_size`."""
        return False

    def buffer_spec(self, wanted: TensorSpec) -> TensorSpec:
        """Return `wanted` with the halo (zero border) and channel padding that the kernels need."""

    def allocate_input(self, shape: tuple[int, ...], device: torch.device, halo: int) -> Tensor:
        """Allocate the network's input in the layout that the first layer's kernel reads."""

    def conv(
        self, conv: ConvSpec, x: Tensor, residual: MaybeTensor, y: MaybeTensor, bits: MaybeTensor, /
    ) -> Launch:
        """Prepare a convolution that writes floats to `y`, packed bits to `bits`, or both."""

    def resample(
        self, x: Tensor, y: Tensor, size: int, stride: tuple[int, int], pad: int, repeats: int, /
    ) -> Launch: ...
    def quantize(self, x: Tensor, y: Tensor, quantization: Quantization, /) -> Launch:
        """Prepare a kernel that rounds floats to bytes. Only a backend that `has_int8` needs it."""
        raise Unavailable("this device has no int8 kernels")

    def pack_bits(self, x: Tensor, y: Tensor, /) -> Launch: ...
    def pool_bits(
        self, x: Tensor, y: Tensor, size: int, stride: tuple[int, int], pad: int, /
    ) -> Launch: ...

    def make_output_copier(self, outputs: list[Tensor], /) -> Callable[[], list[Tensor]] | None:
        """Return a function that makes fp32 copies of `outputs`, or None to leave it to PyTorch."""
        return None

    def merge(self, launches: list[Launch]) -> Launch | None:
        """Combine consecutive launches into one call, or return None if the backend cannot."""
        return None


def get_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    """Return the backend for this device and dtype, or raise `Unavailable`."""
    if _get_forced_kernels() == "plain":
        raise Unavailable("DUSKNET_KERNELS is plain")
    if device.type == "cpu" and dtype != torch.float32:
        raise Unavailable("the CPU's kernels need fp32")
    if device.type not in ("cpu", "cuda"):
        raise Unavailable(f"dusknet has no kernels for {device.type}")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _TURING:
        raise Unavailable("the CUDA kernels need a Turing or newer GPU")
    try:
        return _probe_backend(device)
    except (ImportError, OSError, RuntimeError) as error:
        raise Unavailable(f"the kernels cannot be built ({_summarize_error(error)})") from error


def import_backend(device_type: str) -> Backend:
    return import_module(f"dusknet.kernels.{device_type}.backend").BACKEND


def use_triton(device: torch.device) -> bool:
    """Return True on a GPU where Triton works, unless DUSKNET_KERNELS forces the choice."""
    if forced := _get_forced_kernels():
        return forced == "triton"
    return device.type != "cpu" and _triton_works(device)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *rest: Any, **options: Any) -> None:
    """Launch a Triton kernel on the device of `first`, even if another device is current."""
    with use_device(first.device):
        # Triton 3.9 warns unless it is told whether to fuse multiplications and additions.
        kernel[grid](first, *rest, enable_fp_fusion=True, **options)


@cache
def _probe_backend(device: torch.device) -> Backend:
    """Import the backend and run its smallest kernel, to test that kernels can be compiled."""
    backend = import_backend(device.type)
    x, pooled = torch.zeros(2, 1, 1, 1, 1, dtype=torch.int32, device=device)
    backend.pool_bits(x, pooled, 1, (1, 1), 0).run()
    return backend


def _get_forced_kernels() -> str | None:
    forced = os.environ.get("DUSKNET_KERNELS")
    if forced and forced not in ("plain", "triton"):
        raise DusknetError(f"DUSKNET_KERNELS must be plain or triton, not {forced!r}")
    return forced


def _summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@cache
def _triton_works(device: torch.device) -> bool:
    if reason := _probe_triton(device):
        warn_once(f"using PyTorch's operations, which are slower than dusknet's kernels: {reason}")
    return not reason


def _probe_triton(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"Triton does not run on {device.type}"
    try:
        from dusknet.kernels.triton.probe import probe

        probe(device)
    except ImportError:
        return "Triton is not installed"
    except Exception as error:  # A missing compiler, an old GPU or a bad cache may raise anything.
        return f"Triton cannot build kernels here ({_summarize_error(error)})"
    return None
