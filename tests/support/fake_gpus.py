"""Stand-ins for `torch.cuda`'s view of a machine with several GPUs."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch


def fake_gpus(monkeypatch, capabilities=((9, 0), (9, 0)), targets="sm_90"):
    """Returns an object whose `current` is the index of the current device."""
    state = SimpleNamespace(current=0)

    @contextmanager
    def switch_to(device):
        before, state.current = state.current, device.index
        try:
            yield
        finally:
            state.current = before

    def find_index(device):
        index = getattr(device, "index", device)
        return state.current if index is None else index

    def empty(*shape, device=None, **options):
        if device is None or torch.device(device).type != "cuda":
            return real_empty(*shape, device=device, **options)
        return SimpleNamespace(device=torch.device("cuda", find_index(torch.device(device))))

    real_empty = torch.empty
    monkeypatch.setattr(torch, "empty", empty)
    for name, stand_in in {
        "is_available": lambda: True,
        "device_count": lambda: len(capabilities),
        "current_device": lambda: state.current,
        "device": switch_to,
        "get_arch_list": targets.split,
        "get_device_capability": lambda device=None: capabilities[find_index(device)],
        "get_device_name": lambda device=None: f"Card {find_index(device)}",
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return state
