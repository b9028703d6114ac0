"""`-gpus 0,1,2,3`: this process leads, and starts one more for each other GPU."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_SECONDS_TO_FOLLOW = 10


@contextmanager
def with_followers(count: int, argv: list[str]) -> Iterator[None]:
    """They find each other as under torchrun; and under torchrun, they are there already."""
    if count < 2 or "RANK" in os.environ:
        yield
        return
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": vacant.getsockname()[1]}
    threads = os.environ.get("OMP_NUM_THREADS", max(1, (os.cpu_count() or 1) // count))
    shared = meeting | {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "OMP_NUM_THREADS": threads}

    def variables(rank: int) -> dict[str, str]:
        return {k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}

    command = [sys.executable, "-m", "dusknet", *argv]
    with ExitStack() as stack:
        for rank in range(1, count):
            env = os.environ | variables(rank)
            stack.callback(_see_off, subprocess.Popen(command, stdin=subprocess.DEVNULL, env=env))
        for name in variables(0).keys() - os.environ.keys():
            stack.callback(os.environ.pop, name)
        os.environ.update(variables(0))
        yield


def _see_off(follower: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        follower.wait(_SECONDS_TO_FOLLOW)
    follower.kill()
    follower.wait()
