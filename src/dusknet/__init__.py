"""Darknet for Python, and far faster."""

import gc
import sys

import lazy_loader

__version__ = "0.1.0"

# Importing torch takes seconds, so the names in __init__.pyi are imported on first use.
_import, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if "torch" in sys.modules or not gc.isenabled():
        return _import(name)
    # The garbage collector would scan PyTorch's objects again and again as they are created, which
    # takes three times as long as scanning them once at the end.
    gc.disable()
    try:
        return _import(name)
    finally:
        if "torch" in sys.modules:
            gc.collect()
        gc.enable()
