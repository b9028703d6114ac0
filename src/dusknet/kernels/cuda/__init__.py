"""Inference kernels in CUDA C++, compiled at run time by NVRTC, and their Python launchers."""
