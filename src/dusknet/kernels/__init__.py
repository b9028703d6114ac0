"""The CPU, CUDA and Triton kernels, and their launchers. They work on tensors, never on layers."""
