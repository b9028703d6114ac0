"""One process's part of work that several have between them."""

import os
from typing import NamedTuple


class Share(NamedTuple):
    rank: int = 0
    among: int = 1

    def of(self, count: int) -> slice:
        return slice(count * self.rank // self.among, count * (self.rank + 1) // self.among)


WHOLE = Share()


def is_one_of_several() -> bool:
    """Whether torchrun, or the like, has told this process where to meet the others."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
