"""Kernels of our own and their launchers. They know tensors, and nothing of layers."""
