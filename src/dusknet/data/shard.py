"""One process's part of work that several have between them."""

import os
from typing import NamedTuple


class Shard(NamedTuple):
    rank: int = 0
    world_size: int = 1

    def of(self, count: int) -> slice:
        return slice(
            count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size
        )


UNSHARDED = Shard()


def is_distributed() -> bool:
    """Whether torchrun, or the like, has told this process where to meet the others."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
