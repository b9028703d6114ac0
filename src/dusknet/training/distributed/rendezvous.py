"""How a run's processes find each other."""

import atexit
from datetime import timedelta
from secrets import token_hex
from time import monotonic, sleep

import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from dusknet.errors import DusknetError

_PATIENCE = timedelta(minutes=5)
_SECONDS_BETWEEN_LOOKS = 0.02


def connect() -> None:
    """Once for a process, and not at all if its own program has seen to it."""
    if dist.is_initialized():
        return
    try:
        store, rank, size = next(rendezvous("env://", timeout=_PATIENCE))
        # When torchrun starts a run again, its store still holds the dead processes' addresses.
        room = _ask_for_room(store, rank) if rank else _open_room(store, size)
        dist.init_process_group("gloo", store=PrefixStore(room, store), rank=rank, world_size=size)
    except (RuntimeError, ValueError, TimeoutError) as error:
        raise DusknetError(f"cannot reach the run's other processes: {error}") from error
    atexit.register(_disconnect)


def _ask_for_room(store: Store, rank: int) -> str:
    store.set(f"dusknet/ticket/{rank}", ticket := token_hex(8))
    room = store.get(f"dusknet/room/{ticket}").decode()
    store.add(f"{room}/present", 1)
    return room


def _open_room(store: Store, size: int) -> str:
    """A prefix that no earlier start has used. A ticket may be a dead process's, so look again."""
    room, deadline = f"dusknet/{token_hex(8)}", monotonic() + _PATIENCE.total_seconds()
    while (present := 1 + store.add(f"{room}/present", 0)) < size:
        if monotonic() > deadline:
            raise TimeoutError(f"only {present} of {size} have come")
        for rank in range(1, size):
            store.set(f"dusknet/room/{store.get(f'dusknet/ticket/{rank}').decode()}", room)
        sleep(_SECONDS_BETWEEN_LOOKS)
    return room


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
