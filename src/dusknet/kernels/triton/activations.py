"""The activations that the training kernels fuse, with their derivatives."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def activate(z: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the activation's value and derivative at `z`. The compiler drops an unused one."""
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
        # With e = exp(z) and n = e * (e + 2), tanh(softplus(z)) is n / (n + 2).
        e = tl.exp2(tl.minimum(z, 20.0) * _LOG2_E)
        n = e * (e + 2)
        root = tl.rsqrt(n + 2)  # rsqrt is one instruction, whereas a division takes several.
        inverse = root * root
        value = z * n * inverse
        slope = (n + 4 * tl.minimum(z, 20.0) * (n - e) * inverse) * inverse
    else:
        value = z
        slope = tl.full(z.shape, 1.0, tl.float32)
    return value, slope
