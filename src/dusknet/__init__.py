"""Darknet for Python, and far faster."""

import lazy_loader

__version__ = "0.1.0"

# Importing torch takes seconds, so the names in __init__.pyi are imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
