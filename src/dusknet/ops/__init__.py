"""Tensor operations in PyTorch, which are also the kernels' references. Some dispatch to Triton."""
