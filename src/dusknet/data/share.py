"""One process's part of work that several have between them."""

from typing import NamedTuple


class Share(NamedTuple):
    rank: int = 0
    among: int = 1

    def of(self, count: int) -> slice:
        return slice(count * self.rank // self.among, count * (self.rank + 1) // self.among)


WHOLE = Share()
