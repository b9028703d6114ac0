"""Training with `-gpus`: this process is rank 0, and starts one process per additional GPU."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from dusknet.data.shard import is_distributed

_SECONDS_TO_EXIT = 10


@contextmanager
def spawn_other_ranks(count: int, argv: list[str]) -> Iterator[None]:
    """Run the same command in `count - 1` more processes, with torchrun's environment variables.

    Under torchrun itself the other ranks exist already, and this does nothing.
    """
    if count < 2 or is_distributed():
        yield
        return
    with socket.create_server(("127.0.0.1", 0)) as free_port:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port.getsockname()[1]}
    threads = os.environ.get("OMP_NUM_THREADS", max(1, (os.cpu_count() or 1) // count))
    shared = address | {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "OMP_NUM_THREADS": threads}

    def make_environment(rank: int) -> dict[str, str]:
        return {k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}

    command, before = [sys.executable, "-m", "dusknet", *argv], os.environ.copy()
    other_ranks = [
        psutil.Popen(command, stdin=subprocess.DEVNULL, env=before | make_environment(rank))
        for rank in range(1, count)
    ]
    os.environ.update(make_environment(0))
    try:
        yield
    finally:
        for name in make_environment(0):
            del os.environ[name]
        os.environ.update(before)
        for straggler in psutil.wait_procs(other_ranks, _SECONDS_TO_EXIT)[1]:
            straggler.kill()
