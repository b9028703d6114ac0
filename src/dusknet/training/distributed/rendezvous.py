"""How a run's ranks find each other, both at the start and after torchrun restarts them."""

import atexit
from datetime import timedelta
from secrets import token_hex
from time import monotonic, sleep

import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from dusknet.errors import DusknetError

_TIMEOUT = timedelta(minutes=5)
_POLL_SECONDS = 0.02


def connect() -> None:
    if dist.is_initialized():
        return
    try:
        store, rank, size = next(rendezvous("env://", timeout=_TIMEOUT))
        # Use a new key prefix, because after a restart the store holds the dead ranks' addresses.
        prefix = _receive_prefix(store, rank) if rank else _publish_prefix(store, size)
        store = PrefixStore(prefix, store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    except (RuntimeError, ValueError, TimeoutError) as error:
        raise DusknetError(f"cannot reach the run's other processes: {error}") from error
    atexit.register(_disconnect)


def _receive_prefix(store: Store, rank: int) -> str:
    store.set(f"dusknet/nonce/{rank}", nonce := token_hex(8))
    prefix = store.get(f"dusknet/prefix/{nonce}").decode()
    store.add(f"{prefix}/present", 1)
    return prefix


def _publish_prefix(store: Store, size: int) -> str:
    """On rank 0, make a new key prefix, and send it to each other rank under that rank's nonce."""
    prefix, deadline = f"dusknet/{token_hex(8)}", monotonic() + _TIMEOUT.total_seconds()
    # Poll, because after a torchrun restart the store may still hold the old ranks' nonces.
    while (present := 1 + store.add(f"{prefix}/present", 0)) < size:
        if monotonic() > deadline:
            raise TimeoutError(f"only {present} of {size} have connected")
        for rank in range(1, size):
            store.set(f"dusknet/prefix/{store.get(f'dusknet/nonce/{rank}').decode()}", prefix)
        sleep(_POLL_SECONDS)
    return prefix


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
