"""The process group for data-parallel training, set up from torchrun's environment variables."""

import logging
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, Protocol, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from dusknet.data.shard import UNSHARDED, Shard, is_distributed
from dusknet.devices import DeviceLike, choose_device, find_best_device
from dusknet.errors import DusknetError
from dusknet.log import log
from dusknet.training.distributed.heartbeat import Heartbeat
from dusknet.training.distributed.rendezvous import connect

Message = TypeVar("Message")


class Work(Protocol):
    def wait(self) -> object: ...


class ProcessGroup:
    """The collective operations, which all ranks must call in the same order.

    This base class implements them for a single process, where there is nothing to send.
    """

    shard: Shard = UNSHARDED
    is_connected = False
    local_world_size = 1

    @property
    def size(self) -> int:
        return self.shard.world_size

    @property
    def is_rank_zero(self) -> bool:
        return self.shard.rank == 0

    def start_all_reduce(self, tensor: Tensor) -> Work | None:
        """Start an in-place sum over the ranks. With NCCL, waiting does not block the host."""
        return None

    def mean(self, tensor: Tensor) -> Tensor:
        """Average `tensor` over the ranks, in place."""
        return tensor

    def concatenate(self, tensor: Tensor) -> Tensor:
        return tensor

    def gather(self, message: Message) -> list[Message]:
        return [message]

    def broadcast(self, make: Callable[[], Message]) -> Message:
        return make()

    def identify_launchers(self) -> list[str]:
        """Return ids of the torchrun agents. The ids stay the same when torchrun restarts a run."""
        return []


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def open_process_group(
    wanted: DeviceLike, gpus: Sequence[int]
) -> Iterator[tuple[ProcessGroup, torch.device]]:
    """Connect to the run's other ranks, if any, and yield the group and this rank's device."""
    if not is_distributed():
        yield SINGLE_PROCESS, choose_device(wanted)
        return
    connect()
    with Heartbeat(), _log_on_rank_zero():
        device = _choose_rank_device(wanted, gpus)
        yield _DistributedGroup(device), device


class _DistributedGroup(ProcessGroup):
    """Sends GPU tensors by NCCL where it exists (not on Windows). Everything else goes by gloo."""

    is_connected = True
    # Number the runs, so that a program's second run is not mistaken for a torchrun restart.
    _runs = count()

    def __init__(self, device: torch.device) -> None:
        self.shard = Shard(dist.get_rank(), dist.get_world_size())
        self._run = next(self._runs)
        self.local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._object_group = dist.new_group(backend="gloo")
        use_nccl = device.type == "cuda" and dist.is_nccl_available()
        self._tensor_group = dist.new_group(backend="nccl") if use_nccl else self._object_group
        self.mean(torch.zeros(1, device=device))  # Make NCCL allocate before the GPU is full.

    def start_all_reduce(self, tensor: Tensor) -> Work | None:
        return dist.all_reduce(tensor, group=self._tensor_group, async_op=True)

    def mean(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self._tensor_group)
        return tensor.div_(self.size)

    def concatenate(self, tensor: Tensor) -> Tensor:
        whole = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(whole), tensor.contiguous(), self._tensor_group)
        return whole.flatten(0, 1)

    def gather(self, message: Message) -> list[Message]:
        messages = [message] * self.size
        dist.all_gather_object(messages, message, self._object_group)
        return messages

    def broadcast(self, make: Callable[[], Message]) -> Message:
        messages: list[Any] = [make() if self.is_rank_zero else None]
        dist.broadcast_object_list(messages, 0, self._object_group)
        return messages[0]

    def identify_launchers(self) -> list[str]:
        if not dist.is_torchelastic_launched():
            return []
        agent = psutil.Process(os.getppid())
        name = f"{socket.gethostname()} {agent.pid} {agent.create_time():.0f} {self._run}"
        return sorted(set(self.gather(name)))


def _choose_rank_device(wanted: DeviceLike, gpus: Sequence[int]) -> torch.device:
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if wanted is None:
        wanted = "cuda" if gpus or find_best_device().type == "cuda" else "cpu"
    if str(wanted) == "cuda":
        if gpus and local_rank >= len(gpus):
            raise DusknetError(f"-gpus names {len(gpus)} GPUs, and this machine has more processes")
        return choose_device(gpus[local_rank] if gpus else local_rank)
    device = choose_device(wanted)
    if device.type == "mps" or (device.type == "cuda" and local_rank):
        raise DusknetError(f"several processes cannot train on {device}; name a GPU each in -gpus")
    return device


@contextmanager
def _log_on_rank_zero() -> Iterator[None]:
    """Hide the log records of every rank but 0, except for records marked `all_ranks`."""
    rank = dist.get_rank()

    def is_shown(record: logging.LogRecord) -> bool:
        return rank == 0 or getattr(record, "all_ranks", False)

    log.addFilter(is_shown)
    try:
        yield
    finally:
        log.removeFilter(is_shown)
