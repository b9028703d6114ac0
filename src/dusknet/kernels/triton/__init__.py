"""Triton kernels for training. Image sizes are run-time arguments, so resizing compiles nothing."""
