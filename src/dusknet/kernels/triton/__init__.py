"""Triton kernels for training. A change of image size does not recompile them."""
