from contextlib import contextmanager


@contextmanager
def launching(*kernels):
    """Fail unless each of the Triton kernels is launched inside the block."""
    launched = set()
    for kernel in kernels:
        kernel.add_pre_run_hook(lambda *_, kernel=kernel, **__: launched.add(id(kernel)))
    try:
        yield
    finally:
        for kernel in kernels:
            kernel.pre_run_hooks.pop()
    assert len(launched) == len(kernels)
