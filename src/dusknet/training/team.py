"""The processes that train one network between them."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from torch import Tensor

from dusknet.data.share import UNSHARDED, Shard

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
