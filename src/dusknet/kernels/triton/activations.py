"""The activations that kernels fuse."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def activate(z: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation's value and slope at `z`. The compiler drops whichever goes unused."""
    if NAME == "leaky":
        slope = tl.where(z > 0, 1.0, 0.1)
        value = z * slope
    elif NAME == "relu":
        slope = tl.where(z > 0, 1.0, 0.0)
        value = z * slope
    elif NAME == "logistic":
        value = tl.sigmoid(z)
        slope = value * (1 - value)
    elif NAME == "swish":
        gate = tl.sigmoid(z)
        value = z * gate
        slope = gate + value * (1 - gate)
    elif NAME == "mish":
        # tanh(softplus(z)) = n / (n + 2) for n = e(e + 2): one exponential and one division.
        e = tl.exp2(tl.minimum(z, 20.0) * _LOG2_E)
        n = e * (e + 2)
        root = tl.rsqrt(n + 2)  # one instruction, where a division takes several
        inverse = root * root
        value = z * n * inverse
        slope = (n + 4 * tl.minimum(z, 20.0) * (n - e) * inverse) * inverse
    else:
        value = z
        slope = tl.full(z.shape, 1.0, tl.float32)
    return value, slope
