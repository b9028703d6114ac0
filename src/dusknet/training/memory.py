"""Running out of memory on a GPU."""

import re
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

# The allocator's and CUDA's words, cuBLAS's, and cuDNN's when no workspace fits.
_SYMPTOMS = re.compile("out of memory|ALLOC_FAILED|unable to find an engine")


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
