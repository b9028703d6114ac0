"""Splitting work among the processes of a distributed run."""

import os
from typing import NamedTuple


class Shard(NamedTuple):
    rank: int = 0
    world_size: int = 1

    def get_slice(self, count: int) -> slice:
        rank, world_size = self
        return slice(count * rank // world_size, count * (rank + 1) // world_size)


UNSHARDED = Shard()


def is_distributed() -> bool:
    """Return whether a launcher such as torchrun has set the rendezvous variables."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
