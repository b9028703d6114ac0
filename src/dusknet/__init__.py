"""Darknet for Python, and far faster."""

from importlib import import_module
from typing import TYPE_CHECKING

from dusknet.errors import DusknetError

if TYPE_CHECKING:
    from dusknet.api.detections import Detection, Detections
    from dusknet.api.model import Classification, Model, load
    from dusknet.api.train import Trainer, train
    from dusknet.model.network import Network

__version__ = "0.1.0"
__all__ = [
    "Classification",
    "Detection",
    "Detections",
    "DusknetError",
    "Model",
    "Network",
    "Trainer",
    "load",
    "train",
]

# Importing torch takes seconds, so these load on first use.
_HOMES = {
    "Classification": "dusknet.api.model",
    "Detection": "dusknet.api.detections",
    "Detections": "dusknet.api.detections",
    "Model": "dusknet.api.model",
    "Network": "dusknet.model.network",
    "Trainer": "dusknet.api.train",
    "load": "dusknet.api.model",
    "train": "dusknet.api.train",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'dusknet' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
