"""The processes that train one network between them."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from torch import Tensor

from dusknet.data.share import WHOLE, Share

Message = TypeVar("Message")


class Underway(Protocol):
    def wait(self) -> object: ...


class Team:
    """This one is a process on its own. Every member of a team must make the same calls."""

    share: Share = WHOLE
    connected = False
    on_this_machine = 1

    @property
    def size(self) -> int:
        return self.share.among

    @property
    def leads(self) -> bool:
        """Only the leader reads and writes checkpoints, and prints."""
        return self.share.rank == 0

    def start_sum(self, tensor: Tensor) -> Underway | None:
        """In place. On a GPU it follows the current stream, and `wait` holds up a stream alone."""
        return None

    def mean(self, tensor: Tensor) -> Tensor:
        """In place."""
        return tensor

    def concatenate(self, tensor: Tensor) -> Tensor:
        return tensor

    def gather(self, message: Message) -> list[Message]:
        return [message]

    def from_leader(self, make: Callable[[], Message]) -> Message:
        return make()

    def launchers(self) -> list[str]:
        """Names for the torchrun agents, which outlive the processes that they start."""
        return []


ALONE = Team()
