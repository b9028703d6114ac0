"""Choosing the device and the precision to compute in."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import RLock
from typing import Any, TypeVar

import torch

from dusknet.errors import DusknetError

DeviceLike = str | int | torch.device | None
Result = TypeVar("Result")

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

SETTING_UP = RLock()
"""Setting up work on a GPU waits for the whole device, which would break another's capture."""


def choose_device(wanted: DeviceLike) -> torch.device:
    """The named device, checked, or else the best one present. A number means that GPU."""
    if wanted is None:
        gpu = "cuda" if torch.cuda.is_available() else "mps"
        wanted = gpu if torch.get_device_module(gpu).is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{wanted}" if str(wanted).isdigit() else wanted)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise DusknetError(f"unknown device {wanted!r}; use cpu, cuda, cuda:N or mps")
    if device.type == "cpu":
        return device
    present = torch.get_device_module(device.type).device_count()
    if (device.index or 0) >= present:
        raise DusknetError(f"there is no device {device}: PyTorch finds {present} of that kind")
    return torch.empty(0, device=device).device  # fills in the index


def choose_dtype(precision: str | None, device: torch.device) -> torch.dtype:
    if precision is None:
        return torch.float32 if device.type == "cpu" else torch.float16
    if precision not in PRECISIONS:
        raise DusknetError(f"the precision must be fp32, fp16 or bf16, not {precision!r}")
    return PRECISIONS[precision]


def describe(device: torch.device, dtype: torch.dtype) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    precision = next(key for key, value in PRECISIONS.items() if value == dtype)
    return f"{name}, {precision}"


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` this thread's current one: kernels launch there, whatever their tensors say."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """`on_device`, with cuDNN kept from rounding fp32 to TF32's ten bits."""
    if device.type != "cuda":
        yield
        return
    cudnn = torch.backends.cudnn
    exact = cudnn.flags(
        enabled=True, benchmark=cudnn.benchmark, deterministic=cudnn.deterministic, allow_tf32=False
    )
    with on_device(device), exact:
        yield


def capture(
    work: Callable[[], Result], pool: Any = None, stream: torch.cuda.Stream | None = None
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Record work that has run before, without running it. Replays refill the result's tensors."""
    graph, stream = torch.cuda.CUDAGraph(), stream or torch.cuda.Stream()
    # Other threads may go on using the GPU meanwhile, which a global capture would forbid.
    recording = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
    with SETTING_UP, _without_collecting(), recording:
        return graph, work()


@contextmanager
def _without_collecting() -> Iterator[None]:
    """The garbage may hold another graph, and freeing one breaks a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def full_precision(x: torch.Tensor) -> torch.Tensor:
    """At least fp32."""
    return x.float() if x.element_size() < 4 else x


def raw_stream(device: torch.device) -> int:
    """The handle of this thread's current stream, without the public call's microseconds."""
    return torch._C._cuda_getCurrentRawStream(device.index)
