"""A network prepared for inference."""

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache, partial
from threading import Lock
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
        self._set_up(deepcopy(net).eval().requires_grad_(False).to(target.device), target, outputs)

    def __getstate__(self) -> tuple[bytes, Target, Sequence[int]]:
        """Plans hold raw addresses, so a copy compiles its own.

        The network is pickled here, because multiprocessing's pickler would move its tensors to
        shared memory, away from the addresses that this engine's plans still read.
        """
        return pickle.dumps(self.net), self.target, self._outputs

    def __setstate__(self, state: tuple[bytes, Target, Sequence[int]]) -> None:
        pickled_net, target, outputs = state
        self._set_up(pickle.loads(pickled_net), target, outputs)

    def _set_up(self, net: Network, target: Target, outputs: Sequence[int]) -> None:
        self.device, self.dtype = target.device, target.dtype
        self.net, self.target, self._outputs = net, target, outputs
        compile_for = partial(compile_network, net, target, outputs or net.output_layers)
        program = lru_cache(_SIZES_KEPT)(compile_for)

        @lru_cache(_PLANS_KEPT)
        def plan(shape: tuple[int, ...]) -> Plan:
            with reset_torch_modes(target.device):
                return Plan(program(shape[2:]), shape[0])

        self._plan = plan
        self._lock = Lock()
        on_gpu = self.device.type == "cuda"
        self._stream = torch.cuda.current_stream(self.device) if on_gpu else None
        self._lost_its_gpu = False
        _ENGINES.add(self)

    def __call__(self, x: Tensor) -> list[Tensor]:
        self.net.check_input(x)
        if not len(x):
            return [output[:0] for output in self(x.new_zeros(1, *x.shape[1:]))]
        with self.plan(x.shape) as plan:
            return plan(x.detach())

    def for_still_images(self) -> "Engine":
        """One that takes a batch as so many images, and not as the steps of a sequence."""
        if all(layer.steps == 1 for layer in self.net.recurrent):
            return self
        engine = Engine(self.net, self.target, self._outputs)
        engine.net.set_time_steps(1)
        return engine

    @contextmanager
    def plan(self, shape: Sequence[int]) -> Iterator[Plan]:
        """The plan for inputs of this shape. It has one set of maps, so callers take turns."""
        if self._lost_its_gpu:
            cause = "a model on a GPU cannot run in a forked process; use the spawn start method"
            raise DusknetError(cause)
        with self._lock:
            earlier = self._stream
            if earlier is not None and earlier.cuda_stream != get_raw_stream(self.device):
                self._stream = torch.cuda.current_stream(self.device)
                self._stream.wait_stream(earlier)
            yield self._plan(tuple(shape))


def _recover_from_fork() -> None:
    for engine in list(_ENGINES):
        if engine.device.type != "cpu":
            engine._lost_its_gpu = True
        elif engine._lock.locked():  # by a thread that the child lacks, perhaps in mid-compilation
            engine._set_up(engine.net, engine.target, engine._outputs)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=release_thread_pool, after_in_child=_recover_from_fork)
