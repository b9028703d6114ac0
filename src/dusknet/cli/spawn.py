"""`-gpus 0,1,2,3`: this process leads, and starts one more for each other GPU."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from dusknet.data.shard import is_distributed

_SECONDS_TO_FOLLOW = 10


@contextmanager
def spawn_other_ranks(count: int, argv: list[str]) -> Iterator[None]:
    """They find each other as under torchrun; and under torchrun, they are there already."""
    if count < 2 or is_distributed():
        yield
        return
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": vacant.getsockname()[1]}
    threads = os.environ.get("OMP_NUM_THREADS", max(1, (os.cpu_count() or 1) // count))
    shared = meeting | {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "OMP_NUM_THREADS": threads}

    def variables(rank: int) -> dict[str, str]:
        return {k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}

    command, before = [sys.executable, "-m", "dusknet", *argv], os.environ.copy()
    followers = [
        psutil.Popen(command, stdin=subprocess.DEVNULL, env=before | variables(rank))
        for rank in range(1, count)
    ]
    os.environ.update(variables(0))
    try:
        yield
    finally:
        for name in variables(0):
            del os.environ[name]
        os.environ.update(before)
        for straggler in psutil.wait_procs(followers, _SECONDS_TO_FOLLOW)[1]:
            straggler.kill()
