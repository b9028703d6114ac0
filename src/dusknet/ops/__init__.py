"""PyTorch operations that are the reference for the kernels. On a GPU, some call Triton kernels."""
