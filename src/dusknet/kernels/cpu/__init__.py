"""Kernels in Numba, for whatever vector instructions the CPU has."""
