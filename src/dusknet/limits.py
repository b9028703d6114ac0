"""Bounds on what a file may ask for, far above real use. docs/files.md lists them."""

CFG_BYTES = 4 << 20
LAYERS = 10_000
WEIGHTS = 2**31
"""In a whole network."""
LAYER_OUTPUTS = 2**31
"""For one input."""
CHANNELS = 2**24
ANCHORS = 1_000
IMAGE_PIXELS = 170_000_000
BOXES = 100_000
"""In one image."""
LABEL_BYTES = 16 << 20
