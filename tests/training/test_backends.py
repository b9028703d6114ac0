"""The device and the backend that a rank chooses, tested on faked machines."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from support.fake_gpus import fake_gpus

from dusknet.training.distributed import group


@pytest.fixture
def backends(monkeypatch):
    """Pretend to be rank 0 of two, and return a list that collects each all-reduce's backend."""
    used = []
    monkeypatch.setattr(group, "is_distributed", lambda: True)
    monkeypatch.setattr(group, "connect", Mock())
    monkeypatch.setattr(group, "Heartbeat", nullcontext)
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "new_group", lambda backend: backend)
    monkeypatch.setattr(dist, "all_reduce", lambda _, group, **__: used.append(group))
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.ones(1))
    return used


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_gpus_use_gloo_where_there_is_no_nccl(backends, monkeypatch, has_nccl, backend):
    fake_gpus(monkeypatch)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    with group.open_process_group(None, [1, 0]) as (process_group, device):
        process_group.start_all_reduce(torch.ones(1))
    assert device == torch.device("cuda", 1) and set(backends) == {backend}


def test_processes_use_the_cpu_if_the_gpus_are_too_old(backends, monkeypatch):
    fake_gpus(monkeypatch, [(6, 1), (6, 1)])
    with group.open_process_group(None, []) as (_, device):
        assert device == torch.device("cpu") and set(backends) == {"gloo"}
