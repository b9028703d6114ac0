"""The process group of data-parallel training, as torchrun's variables describe it."""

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
    """This one is a process on its own. Every member of a team must make the same calls."""

    shard: Shard = UNSHARDED
    is_connected = False
    local_world_size = 1

    @property
    def size(self) -> int:
        return self.shard.world_size

    @property
    def is_rank_zero(self) -> bool:
        """Only the leader reads and writes checkpoints, and prints."""
        return self.shard.rank == 0

    def start_all_reduce(self, tensor: Tensor) -> Work | None:
        """In place. On a GPU it follows the current stream, and `wait` holds up a stream alone."""
        return None

    def mean(self, tensor: Tensor) -> Tensor:
        """In place."""
        return tensor

    def concatenate(self, tensor: Tensor) -> Tensor:
        return tensor

    def gather(self, message: Message) -> list[Message]:
        return [message]

    def broadcast(self, make: Callable[[], Message]) -> Message:
        return make()

    def launchers(self) -> list[str]:
        """Names for the torchrun agents, which outlive the processes that they start."""
        return []


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def open_process_group(
    wanted: DeviceLike, gpus: Sequence[int]
) -> Iterator[tuple[ProcessGroup, torch.device]]:
    """This process's team, and its device."""
    if not is_distributed():
        yield SINGLE_PROCESS, choose_device(wanted)
        return
    connect()
    with Heartbeat(), _leaving_notices_to_the_leader():
        device = _own_device(wanted, gpus)
        yield _Processes(device), device


class _Processes(ProcessGroup):
    """Tensors on a GPU go by NCCL where PyTorch has it (not on Windows), and all else by gloo."""

    is_connected = True
    _runs = count()  # a program may train twice, and the second run is no restart of the first

    def __init__(self, device: torch.device) -> None:
        self.shard = Shard(dist.get_rank(), dist.get_world_size())
        self._run = next(self._runs)
        self.local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._messages = dist.new_group(backend="gloo")
        use_nccl = device.type == "cuda" and dist.is_nccl_available()
        self._tensors = dist.new_group(backend="nccl") if use_nccl else self._messages
        self.mean(torch.zeros(1, device=device))  # NCCL takes its memory while there is some

    def start_all_reduce(self, tensor: Tensor) -> Work | None:
        return dist.all_reduce(tensor, group=self._tensors, async_op=True)

    def mean(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self._tensors)
        return tensor.div_(self.size)

    def concatenate(self, tensor: Tensor) -> Tensor:
        whole = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(whole), tensor.contiguous(), self._tensors)
        return whole.flatten(0, 1)

    def gather(self, message: Message) -> list[Message]:
        messages = [message] * self.size
        dist.all_gather_object(messages, message, self._messages)
        return messages

    def broadcast(self, make: Callable[[], Message]) -> Message:
        box: list[Any] = [make() if self.is_rank_zero else None]
        dist.broadcast_object_list(box, 0, self._messages)
        return box[0]

    def launchers(self) -> list[str]:
        if not dist.is_torchelastic_launched():
            return []
        agent = psutil.Process(os.getppid())
        name = f"{socket.gethostname()} {agent.pid} {agent.create_time():.0f} {self._run}"
        return sorted(set(self.gather(name)))


def _own_device(wanted: DeviceLike, gpus: Sequence[int]) -> torch.device:
    place = int(os.environ.get("LOCAL_RANK", 0))
    if wanted is None:
        wanted = "cuda" if gpus or find_best_device().type == "cuda" else "cpu"
    if str(wanted) == "cuda":
        if gpus and place >= len(gpus):
            raise DusknetError(f"-gpus names {len(gpus)} GPUs, and this machine has more processes")
        return choose_device(gpus[place] if gpus else place)
    device = choose_device(wanted)
    if device.type == "mps" or (device.type == "cuda" and place):
        raise DusknetError(f"several processes cannot train on {device}; name a GPU each in -gpus")
    return device


@contextmanager
def _leaving_notices_to_the_leader() -> Iterator[None]:
    """Every process reads the same files, and would say the same of them."""
    is_rank_zero = dist.get_rank() == 0

    def passes(record: logging.LogRecord) -> bool:
        return is_rank_zero or getattr(record, "of_this_process", False)

    log.addFilter(passes)
    try:
        yield
    finally:
        log.removeFilter(passes)
