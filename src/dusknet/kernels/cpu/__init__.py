"""CPU inference kernels, which Numba compiles for the vector instructions of the host."""
