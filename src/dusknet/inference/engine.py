"""The entry point of inference: it compiles a network and caches a `Plan` per input shape."""

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache, partial
from threading import Lock
from typing import Self
from weakref import WeakSet

import torch
from torch import Tensor

from dusknet.devices import get_raw_stream
from dusknet.errors import DusknetError
from dusknet.graph.compile import Target, compile_network
from dusknet.inference.plan import Plan, reset_torch_modes
from dusknet.kernels.cpu.openmp import release_thread_pool
from dusknet.model.network import Network

_SIZES_KEPT, _PLANS_KEPT = 4, 8
_ENGINES: WeakSet["Engine"] = WeakSet()


class Engine:
    """Compiles a private copy of a network for each shape of input that it is given."""

    def __init__(self, net: Network, target: Target, outputs: Sequence[int] = ()) -> None:
        self._set_up(deepcopy(net), target, outputs)

    @classmethod
    def adopt(cls, net: Network, target: Target, outputs: Sequence[int] = ()) -> Self:
        """Make an engine without copying `net`, which the caller must not use again."""
        engine = cls.__new__(cls)
        engine._set_up(net, target, outputs)
        return engine

    def __getstate__(self) -> tuple[bytes, Target, Sequence[int]]:
        """Pickle the engine without its plans, which hold raw memory addresses.

        The network is pickled to bytes here. Otherwise multiprocessing would move its tensors to
        shared memory, while this engine's plans went on reading the old addresses.
        """
        return pickle.dumps(self.net), self.target, self._outputs

    def __setstate__(self, state: tuple[bytes, Target, Sequence[int]]) -> None:
        pickled_net, target, outputs = state
        self._set_up(pickle.loads(pickled_net), target, outputs)

    def _set_up(self, net: Network, target: Target, outputs: Sequence[int]) -> None:
        net.eval().requires_grad_(False).to(target.device)
        self.device, self.dtype = target.device, target.dtype
        self.net, self.target, self._outputs = net, target, outputs
        compile_for = partial(compile_network, net, target, outputs or net.output_layers)
        get_program = lru_cache(_SIZES_KEPT)(compile_for)

        @lru_cache(_PLANS_KEPT)
        def get_plan(shape: tuple[int, ...]) -> Plan:
            with reset_torch_modes(target.device):
                return Plan(get_program(shape[2:]), shape[0])

        self._get_plan = get_plan
        self._lock = Lock()
        on_gpu = self.device.type == "cuda"
        self._stream = torch.cuda.current_stream(self.device) if on_gpu else None
        self._forked_from_gpu = False
        _ENGINES.add(self)

    def __call__(self, x: Tensor) -> list[Tensor]:
        self.net.check_input(x)
        if not len(x):
            return [output[:0] for output in self(x.new_zeros(1, *x.shape[1:]))]
        with self.plan(x.shape) as plan:
            return plan(x.detach())

    def for_still_images(self) -> "Engine":
        """Return an engine whose recurrent layers treat a batch as images, not as time steps."""
        if all(layer.steps == 1 for layer in self.net.recurrent):
            return self
        engine = Engine(self.net, self.target, self._outputs)
        engine.net.set_time_steps(1)
        return engine

    def check_process(self) -> None:
        if self._forked_from_gpu:
            cause = "a model on a GPU cannot run in a forked process; use the spawn start method"
            raise DusknetError(cause)

    @contextmanager
    def plan(self, shape: Sequence[int]) -> Iterator[Plan]:
        """Yield the plan for this input shape, under a lock because all runs share its buffers."""
        self.check_process()
        with self._lock:
            previous = self._stream
            if previous is not None and previous.cuda_stream != get_raw_stream(self.device):
                self._stream = torch.cuda.current_stream(self.device)
                self._stream.wait_stream(previous)
            yield self._get_plan(tuple(shape))


def _recover_from_fork() -> None:
    for engine in list(_ENGINES):
        if engine.device.type != "cpu":
            engine._forked_from_gpu = True
        elif engine._lock.locked():  # The thread that held the lock does not exist in the child.
            engine._set_up(engine.net, engine.target, engine._outputs)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=release_thread_pool, after_in_child=_recover_from_fork)
