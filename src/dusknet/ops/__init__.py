"""Primitives, one a file: the plain PyTorch reference, the backward pass, the choice of kernel."""
