"""Cutting a batch into micro-batches (`subdivisions`), and retrying when memory runs out."""

import re
from collections.abc import Callable

from dusknet.log import log
from dusknet.model.network import Network

# The first message comes from PyTorch or CUDA, the second from cuBLAS, and the third from cuDNN.
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED|unable to find an engine")


def count_micro_batches(net: Network, world_size: int) -> int:
    """Return how many micro-batches each rank runs in an iteration."""
    s = net.settings
    if reads_sequences(net):
        # A stream is one of the sequences that an RNN reads in parallel. Its hidden state carries
        # over between micro-batches, so the ranks divide the streams, not the micro-batches.
        streams = s.batch // (s.subdivisions * s.time_steps)
        _check_divisible(net, streams, "streams", s.subdivisions, world_size)
        return s.subdivisions
    _check_divisible(net, s.batch, "images", 1, world_size)
    count = find_next_divisor(s.batch // world_size, -(-s.subdivisions // world_size))
    if count * world_size != s.subdivisions:
        raised = f"subdivisions={s.subdivisions} is raised to {count * world_size}"
        log.info(f"{raised}, to divide evenly among {world_size} processes")
    return count


def find_next_divisor(number: int, least: int) -> int:
    return next(divisor for divisor in range(least, number + 1) if number % divisor == 0)


def reads_sequences(net: Network) -> bool:
    return any(layer.stateful or layer.steps > 1 for layer in net.recurrent)


def is_out_of_memory(error: RuntimeError) -> bool:
    return bool(_OUT_OF_MEMORY.search(str(error)))


def retry_on_out_of_memory(work: Callable[[], None], free_memory: Callable[[], None]) -> None:
    """Call `work`. Each time it runs out of memory, call `free_memory` and try again."""
    while True:
        try:
            return work()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        # Free memory outside `except`, whose traceback keeps the failed call's tensors alive.
        free_memory()


def _check_divisible(net: Network, count: int, unit: str, unit_batch: int, world_size: int) -> None:
    if count % world_size:
        suggestion = -(-count // world_size) * world_size * unit_batch
        cause = f"a batch's {count} {unit} cannot be divided evenly among {world_size} processes"
        raise net.net_section.make_error(f"{cause}; batch={suggestion} can", "batch")
