"""Triton kernels. Image sizes are run-time arguments, so a new size compiles nothing."""
