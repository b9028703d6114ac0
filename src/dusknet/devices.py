"""Choosing a device and a precision, CUDA graph capture, copies to the host, and timing."""

import gc
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from statistics import median
from threading import Lock, RLock
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch import Tensor

from dusknet.errors import DusknetError
from dusknet.log import warn_once

DeviceLike = str | int | torch.device | None
Result = TypeVar("Result")
PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
CAPTURE_LOCK = RLock()
"""Held during GPU setup and CUDA graph capture. Setup in one thread breaks a capture in another."""
_WARM_UP_RUNS = 3
_RUNS_PER_GRAPH = 20


def choose_device(wanted: DeviceLike) -> torch.device:
    """Return the device, checked to be usable. None picks the best one. A number is a GPU index."""
    if wanted is None:
        wanted = find_best_device()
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
        raise DusknetError(f"there is no device {device}: PyTorch finds {present} of that type")
    if device.type == "cuda" and (reason := _explain_unusable_gpu(device.index)):
        raise DusknetError(reason)
    return torch.empty(0, device=device).device  # A tensor's device has its index filled in.


def find_best_device() -> torch.device:
    """Return the current GPU if PyTorch can run on it, else another usable GPU, else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("mps" if torch.mps.is_available() else "cpu")
    current = torch.cuda.current_device()
    candidates = current, *range(torch.cuda.device_count())
    usable = (torch.device("cuda", n) for n in candidates if not _explain_unusable_gpu(n))
    best = next(usable, torch.device("cpu"))
    if best.index != current:
        warn_once(f"using {best}, because {_explain_unusable_gpu(current)}")
    return best


def _explain_unusable_gpu(index: int | None) -> str | None:
    """Say why the installed PyTorch cannot run on a GPU, or return None if it can."""
    capability, targets = torch.cuda.get_device_capability(index), torch.cuda.get_arch_list()
    if not targets or any(_runs_on(target, capability) for target in targets):
        return None
    major, minor = capability
    return (
        f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
        f"(sm_{major}{minor}), only for {', '.join(targets)}; to use this GPU, install a build of "
        "PyTorch that supports it from https://pytorch.org/get-started/locally/"
    )


def _runs_on(target: str, capability: tuple[int, int]) -> bool:
    """Whether code compiled for `target`, such as sm_86, runs on a GPU of this `capability`."""
    match = re.fullmatch(r"(sm|compute)_(\d+)([af]?)", target)
    if not match:  # Non-NVIDIA targets, such as AMD's gfx942, are assumed to run.
        return True
    prefix, number, suffix = match.groups()
    built_for = divmod(int(number), 10)
    if suffix == "a":  # The code uses features that only this one architecture has.
        return built_for == capability
    # The driver compiles generic PTX for any later GPU. Other code needs the same major version.
    is_portable = prefix == "compute" and not suffix
    return built_for <= capability and (is_portable or built_for[0] == capability[0])


def choose_dtype(precision: str | None, device: torch.device) -> torch.dtype:
    if precision is None:
        return torch.float32 if device.type == "cpu" else torch.float16
    if precision not in PRECISIONS:
        raise DusknetError(f"the precision must be fp32, fp16 or bf16, not {precision!r}")
    return PRECISIONS[precision]


def describe_device(device: torch.device, dtype: torch.dtype) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    precision = next(key for key, value in PRECISIONS.items() if value == dtype)
    return f"{name}, {precision}"


def use_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` current in this thread, because kernels launch on the current device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@contextmanager
def compute_on(device: torch.device) -> Iterator[None]:
    """Make `device` current, and keep fp32 convolutions and matmuls from using TF32 or bf16."""
    backend = "cuda" if device.type == "cuda" else "mkldnn"
    with use_device(device), _EXACT_FP32.require(backend):
        yield


class _ExactFp32:
    """Overrides PyTorch's `fp32_precision` settings for as long as any thread needs exact fp32.

    The settings are global, so only the last thread to leave may restore them. This class uses
    `torch._C` because the public API has two faults. The `allow_tf32` flags raise once a program
    has used `fp32_precision`, and setting oneDNN's precision changes that of every backend.
    """

    def __init__(self) -> None:
        self._lock, self._users = Lock(), 0
        self._overridden: list[tuple[str, str, str]] = []
        if hasattr(os, "register_at_fork"):  # A forked process must not inherit a held lock.
            take, release = self._lock.acquire, self._lock.release
            os.register_at_fork(before=take, after_in_parent=release, after_in_child=release)

    @contextmanager
    def require(self, backend: str) -> Iterator[None]:
        with self._lock:
            self._override(backend)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                while self._overridden and not self._users:
                    torch._C._set_fp32_precision_setter(*self._overridden.pop())

    def _override(self, backend: str) -> None:
        read = torch._C._get_fp32_precision_getter
        if {read(backend, "conv"), read(backend, "matmul")} <= {"ieee", "none"}:
            return
        # A narrow setting, such as "conv", inherits from a broader one until it is written to.
        # So go from broad to narrow, and override a setting only if it is still not "ieee".
        for key in ("generic", "all"), (backend, "all"), (backend, "conv"), (backend, "matmul"):
            if (precision := read(*key)) != "ieee":
                self._overridden.append((*key, precision))
                torch._C._set_fp32_precision_setter(*key, "ieee")


_EXACT_FP32 = _ExactFp32()


def capture_graph(
    work: Callable[[], Result], pool: Any = None, stream: torch.cuda.Stream | None = None
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Return a CUDA graph of the warmed-up `work`, and its result, which each replay overwrites."""
    graph, stream = torch.cuda.CUDAGraph(), stream or torch.cuda.Stream()
    # This does what `torch.cuda.graph` does, except that it keeps the cache of pinned memory.
    # Allocating that memory again would stall training at its next checkpoint.
    with CAPTURE_LOCK, _pause_gc():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with torch.cuda.stream(stream):
            # Unlike the default mode, "thread_local" lets other threads use the GPU meanwhile.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                return graph, work()
            finally:
                graph.capture_end()


@contextmanager
def _pause_gc() -> Iterator[None]:
    """Pause the garbage collector, because freeing another CUDA graph would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def to_full_precision(x: Tensor) -> Tensor:
    """Convert fp16 and bf16 to fp32, and leave wider types as they are."""
    return x.float() if x.element_size() < 4 else x


def get_raw_stream(device: torch.device) -> int:
    """Return the current CUDA stream's handle. This is faster than PyTorch's public call."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def time_on_host(work: Callable[[], object], device: torch.device, runs: int) -> float:
    """Return the median seconds from calling `work` until the device has finished it."""
    synchronize = torch.get_device_module(device.type).synchronize
    seconds = []
    with use_device(device):  # `synchronize` waits for the current device.
        for _ in range(_WARM_UP_RUNS + runs):
            start = perf_counter()
            work()
            synchronize()
            seconds.append(perf_counter() - start)
    return median(seconds[_WARM_UP_RUNS:])


def time_on_device(work: Callable[[], object], device: torch.device, runs: int) -> float:
    """Return the median seconds that `work` takes. On a GPU, launch overhead is excluded."""
    if device.type != "cuda":
        return time_on_host(work, device, runs)

    def repeat() -> None:
        for _ in range(_RUNS_PER_GRAPH):
            work()

    with use_device(device):  # The capture and the events use the current device.
        work()
        # If `work` launches no kernel, as when it only makes a view, PyTorch warns needlessly.
        with warnings.catch_warnings(action="ignore"):
            graph, _ = capture_graph(repeat)
        seconds = []
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(runs):
            graph.replay()  # This replay keeps the GPU busy while the host queues the timed one.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            seconds.append(start.elapsed_time(end) / 1000 / _RUNS_PER_GRAPH)
    return median(seconds)


class HostCopy:
    """An asynchronous copy to the host. Given its own CUDA `stream`, it lets later kernels run."""

    def __init__(self, tensor: Tensor, stream: torch.cuda.Stream | None = None) -> None:
        self._arrived = torch.cuda.Event(blocking=True) if tensor.is_cuda else None
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(tensor.device))
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
            if self._arrived is not None:
                self._arrived.record(torch.cuda.current_stream(tensor.device))

    def wait(self) -> Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy
