"""A Darknet network as a PyTorch module: its layers, settings and weights."""
