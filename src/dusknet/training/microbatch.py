"""Cutting a batch into micro-batches, and into smaller ones when memory runs out."""

import re
from collections.abc import Callable
from typing import TypeVar

from dusknet.log import log
from dusknet.model.network import Network

Result = TypeVar("Result")
# The allocator's and CUDA's words, cuBLAS's, and cuDNN's when no workspace fits.
_SYMPTOMS = re.compile("out of memory|ALLOC_FAILED|unable to find an engine")


def count_micro_batches(net: Network, processes: int) -> int:
    """How many subdivisions each process runs in an iteration."""
    s = net.settings
    if reads_sequences(net):
        # Each subdivision goes on from the last one's state, so the streams are dealt instead.
        streams = s.batch // (s.subdivisions * s.time_steps)
        _check_even(net, streams, "streams", s.subdivisions, processes)
        return s.subdivisions
    _check_even(net, s.batch, "images", 1, processes)
    passes = find_next_divisor(s.batch // processes, -(-s.subdivisions // processes))
    if passes * processes != s.subdivisions:
        raised = f"subdivisions={s.subdivisions} is raised to {passes * processes}"
        log.info(f"{raised}, to be dealt among {processes} processes")
    return passes


def find_next_divisor(images: int, least: int) -> int:
    return next(passes for passes in range(least, images + 1) if images % passes == 0)


def reads_sequences(net: Network) -> bool:
    return any(layer.remembers or layer.steps > 1 for layer in net.recurrent)


def _check_even(net: Network, count: int, unit: str, batch_for_one: int, processes: int) -> None:
    if count % processes:
        fitting = -(-count // processes) * processes * batch_for_one
        cause = f"a batch's {count} {unit} cannot be dealt evenly among {processes} processes"
        raise net.net_section.error(f"{cause}; batch={fitting} can", "batch")


def is_out_of_memory(error: RuntimeError) -> bool:
    return bool(_SYMPTOMS.search(str(error)))


def retry_on_out_of_memory(work: Callable[[], Result], make_room: Callable[[], None]) -> Result:
    """Try until it fits, or until `make_room` raises."""
    while True:
        try:
            return work()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        make_room()  # not in the handler, whose traceback holds on to the failed work's tensors
