"""PyTorch operations, against which the kernels are tested. Some call Triton kernels on a GPU."""
